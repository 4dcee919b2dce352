"""Writes opdock's extras, so that installing a plugin never asks an index for it."""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Extras(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        _check_symlinks(root)
        pinned = os.environ.get("OPDOCK_RELEASE") == "1" or not (root / "plugins").is_dir()
        version = _version(root)

        def requirement(plugin: str) -> str:
            if pinned:
                return f"opdock-{plugin}=={version}"
            return f"opdock-{plugin} @ {(root / 'plugins' / plugin).as_uri()}"

        plugins, others = self.config["plugin-extras"], self.config["other-extras"]
        metadata["optional-dependencies"] = {
            extra: [*map(requirement, plugins.get(extra, ())), *others.get(extra, ())]
            for extra in {**plugins, **others}
        }


def _version(root: Path) -> str:
    source = (root / "core/opdock/__init__.py").read_text(encoding="utf-8")
    return source.partition('__version__ = "')[2].partition('"')[0]


def _check_symlinks(root: Path) -> None:
    """Without symlink support git writes a link as a text file, and the kernels would vanish."""
    if not (root / "core/opdock/include").is_dir():
        raise RuntimeError(
            "core/opdock/include must be a symbolic link to csrc/include, but it is not. "
            "Clone again with `git clone -c core.symlinks=true`, or install from built wheels."
        )
