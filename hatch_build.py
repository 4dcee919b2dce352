"""Writes opdock's extras, so that installing a plugin never asks an index for it."""

import os
import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Extras(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        _check_symlinks(root)
        pinned = os.environ.get("OPDOCK_RELEASE") == "1" or not (root / "plugins").is_dir()
        version, origin = _version(root), _origin(root)

        def requirement(plugin: str) -> str:
            if pinned:
                return f"opdock-{plugin}=={version}"
            if origin:
                return f"opdock-{plugin} @ git+{origin}#subdirectory=plugins/{plugin}"
            return f"opdock-{plugin} @ {(root / 'plugins' / plugin).as_uri()}"

        plugins, others = self.config["plugin-extras"], self.config["other-extras"]
        metadata["optional-dependencies"] = {
            extra: [*map(requirement, plugins.get(extra, ())), *others.get(extra, ())]
            for extra in {**plugins, **others}
        }


def _version(root: Path) -> str:
    source = (root / "core/opdock/__init__.py").read_text(encoding="utf-8")
    return source.partition('__version__ = "')[2].partition('"')[0]


def _origin(root: Path) -> str | None:
    """The URL and commit of a clone that pip made. It deletes that, so no metadata may name it."""
    is_pips = any(part.startswith(("pip-install-", "pip-req-build-")) for part in root.parts)
    if not (is_pips and (root / ".git").exists()):
        return None
    url, commit = (
        subprocess.run(["git", *words], cwd=root, text=True, capture_output=True).stdout.strip()
        for words in (["config", "remote.origin.url"], ["rev-parse", "HEAD"])
    )
    parts = urlsplit(url)
    if not parts.scheme or parts.password or (parts.username and parts.scheme != "ssh"):
        return None  # a login must stay out of the metadata
    if parts.scheme == "file":  # pip has unquoted it, and older ones need a host
        url = (
            f"file://localhost{quote(url.removeprefix('file://').removeprefix('localhost'), '/:')}"
        )
    return f"{url}@{commit}"


def _check_symlinks(root: Path) -> None:
    """Without symlink support git writes a link as a text file, and the kernels would vanish."""
    if not (root / "core/opdock/include").is_dir():
        raise RuntimeError(
            "core/opdock/include must be a symbolic link to csrc/include, but it is not. "
            "Clone again with `git clone -c core.symlinks=true`, or install from built wheels."
        )
