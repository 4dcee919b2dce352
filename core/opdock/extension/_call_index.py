"""Maps a call's arguments to its cached binary, so that a warm load skips planning.

Each record lists the variables, compilers, files and devices that the plan depended on. If one has
changed, the call is planned again. Records are in the cache's `extension-calls` folder.
"""

import hashlib
import importlib.machinery
import json
import os
import platform
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import opdock
from opdock import _signals
from opdock._log import warn_once
from opdock.build import _cache, _dependencies, _inputs
from opdock.extension._arguments import TORCH_FOLDER, Extension
from opdock.extension._dlopen import Binary


def torch_identity() -> str:
    library = _inputs.identity(os.path.join(TORCH_FOLDER, "lib/libtorch_cpu.so"))
    # A release is known by its size, since each install has a new mtime. A git build needs both.
    is_release = "git" not in torch.__version__
    build = torch.version.git_version, torch.version.cuda, torch.version.hip
    return f"torch {torch.__version__} {build} {library and library[: 1 if is_release else 2]}"


def python_identity() -> str:
    return importlib.machinery.EXTENSION_SUFFIXES[0]


def present_targets(backend: str) -> list[str]:
    from opdock import registry

    detection = registry.backend(backend).detection
    return sorted({device.arch for device in detection.devices}) if detection else []


class CallIndex:
    """The records of one call of `load_extension`."""

    def __init__(self, cache: Path, extension: Extension, content: str) -> None:
        self.cache = cache
        self._folders = _dependencies.own_folders(extension.own_files(), extension.own_folders())
        installed = opdock.__version__, torch_identity(), TORCH_FOLDER, sys.prefix
        facts = vars(extension), content, installed, python_identity(), platform.machine()
        key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
        self._entry = _cache.op_folder(cache, "extension", "calls", extension.name) / key

    def look_up(self) -> Binary | None:
        for text in _cache.read_all(self._entry, ".json"):
            with _signals.suppress(ValueError, LookupError, TypeError, AttributeError):
                facts = json.loads(text)
                entry = _cache.op_folder(self.cache, "extension", "binaries", facts["name"])
                entry /= Path(facts["key"]).name
                # A compiler that was removed has taken its headers with it.
                is_gone = not all(map(os.path.exists, facts["tools"]))
                found = _is_current(facts) and _dependencies.find(entry, self._folders, is_gone)
                if found:
                    for warning in facts["warnings"]:
                        warn_once(warning)
                    return Binary(found[0], facts["compiler"], facts["preload"])
        return None

    def record(
        self,
        binary: Binary,
        variables: Iterable[str],
        tools: Iterable[str],
        files: Iterable[str],
        devices: dict[str, list[str]],
        warnings: list[str],
    ) -> None:
        """`devices` holds the targets that each backend saw, if the build followed them."""
        facts = {
            "name": binary.path.parents[1].name,
            "key": binary.path.parent.name,
            "compiler": binary.compiler,
            "preload": binary.preload,
            "variables": {name: os.environ.get(name) for name in variables},
            "tools": {path: _tool_identities(path) for path in tools},
            "files": {path: str(_inputs.identity(path)) for path in files},
            "devices": devices,
            "warnings": warnings,
        }
        with _signals.suppress(OSError):  # a cache that is read-only or full costs only time
            _cache.make_folder(self.cache, self._entry)
            _cache.put(self._entry, json.dumps(facts, sort_keys=True).encode(), ".json")


def _tool_identities(tool: str) -> list[str | None]:
    """The size and mtime of this file, and of the program of the same name on PATH."""
    paths = tool, shutil.which(os.path.basename(tool))
    return [str(found) if path and (found := _inputs.identity(path)) else None for path in paths]


def _is_current(facts: dict[str, Any]) -> bool:
    return (
        all(os.environ.get(name) == value for name, value in facts["variables"].items())
        and all(str(_inputs.identity(path)) == was for path, was in facts["files"].items())
        # A compiler may be missing, as in the last stage of an image, but must not have changed.
        and all(
            now in (was, None)
            for path, seen in facts["tools"].items()
            for now, was in zip(_tool_identities(path), seen, strict=True)
        )
        and all(present_targets(name) == seen for name, seen in facts["devices"].items())
    )
