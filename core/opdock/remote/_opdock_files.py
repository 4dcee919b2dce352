"""The installed opdock, as files to send: no index has it, and the versions should match."""

import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import importlib_metadata

from opdock.registry import find_entries


class OpdockFiles(NamedTuple):
    files: dict[str, Path | str]  # a path under site-packages, and its source or its text
    requirements: list[str]  # compiled packages, which the other machine must have


def opdock_files() -> OpdockFiles:
    """opdock, its backend plugins, and what they require that is pure Python."""
    packages = {"opdock": {"opdock"}}
    for entry in find_entries("opdock"):
        packages.setdefault(entry.distribution, set()).add(re.split("[.:]", entry.target)[0])
    code = OpdockFiles({}, [])
    wanted, seen = list(packages), set()
    while wanted:
        requirement, _, marker = wanted.pop(0).partition(";")
        name = re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
        # Other machines run Linux, and this one has what it needs.
        if name in seen or "extra" in marker or re.search(r"sys_platform *!= *.linux", marker):
            continue
        seen.add(name)
        try:
            distribution = importlib_metadata.distribution(name)
        except importlib_metadata.PackageNotFoundError:
            if not marker:  # else it is meant for other platforms
                code.requirements.append(requirement.strip())
            continue
        if name in packages:
            for package in packages[name]:
                code.files.update(_package_files(package))
        elif "-none-any" in (distribution.read_text("WHEEL") or "") and name != "torch":
            code.files.update(_recorded_files(distribution))
        else:
            code.requirements.append(requirement.strip())
            continue
        code.files.update(_metadata(name, distribution))
        wanted += distribution.requires or ()
    return code


def _package_files(package: str) -> Iterator[tuple[str, Path]]:
    """Ask the import system, since an editable install records none of its files."""
    spec = importlib.util.find_spec(package)
    if spec is None:  # a broken plugin; the report there will say so
        return
    if spec.origin and spec.submodule_search_locations is None:
        yield Path(spec.origin).name, Path(spec.origin)
    for root in spec.submodule_search_locations or ():
        for parent, folders, names in os.walk(root, followlinks=True):
            folders[:] = [each for each in folders if each != "__pycache__" and each[0] != "."]
            for path in (Path(parent, name) for name in names if name[0] != "."):
                if path.is_file():
                    yield f"{package}/{path.relative_to(root).as_posix()}", path


def _recorded_files(distribution: Any) -> Iterator[tuple[str, Path]]:
    for file in distribution.files or ():
        if not file.parts[0].endswith(("..", ".dist-info")) and file.suffix != ".pyc":
            yield str(file), Path(str(file.locate()))


def _metadata(name: str, distribution: Any) -> Iterator[tuple[str, str]]:
    folder = f"{name.replace('-', '_')}-{distribution.version}.dist-info"
    yield (
        f"{folder}/METADATA",
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {distribution.version}\n",
    )
    yield f"{folder}/entry_points.txt", distribution.read_text("entry_points.txt") or ""
