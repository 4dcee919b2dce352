"""Bundles: folders of prebuilt artifacts, which load with no compiler.

`manifest.json` lists each artifact with the revision or digest of its sources, and what it needs
to run. Files lie beside it and are named for their digests, so a bundle can be moved or merged.
"""

import importlib.util
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opdock import _signals, registry
from opdock._log import warn_once
from opdock._text import describe_exception, listing
from opdock.build import _cache, _platforms, _revisions
from opdock.errors import BuildError
from opdock.hookspecs import Device

MANIFEST = "manifest.json"
FORMAT = 1
MANIFEST_LIMIT = 4 << 20
_KIND = "opdock bundle"
_LET_USERS_READ = "let this user read the bundle, as with `chmod -R a+rX`"
_FILE_NAME = re.compile(r"[0-9a-f]{64}(\.[a-z0-9]+)?")


class Item(NamedTuple):
    op: str
    backend: str
    target: str
    sources: str  # "revision N", or else their digest
    toolchain: str
    needs_runtime: Sequence[int]
    file: str
    inputs: Sequence[tuple[str, str]] = ()  # the name and digest of files that `sources` misses


def read_manifest(folder: Path) -> list[Item]:
    def refuse(cause: str, fix: str = "build it again with `opdock build --out`") -> BuildError:
        return BuildError(f"the bundle {folder} cannot be used.", found=cause, fix=fix)

    try:
        with open(folder / MANIFEST, "rb") as file:
            text = file.read(MANIFEST_LIMIT + 1)
        if len(text) > MANIFEST_LIMIT:
            raise refuse(f"{MANIFEST} is larger than {MANIFEST_LIMIT >> 20} MiB")
        manifest = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        _signals.reraise_if_from_handler(error)
        cause = f"{MANIFEST} cannot be read: {error}"
        if isinstance(error, PermissionError):
            raise refuse(cause, _LET_USERS_READ) from error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            fix = "correct OPDOCK_PREBUILT_PATH, or reinstall the package that should hold it"
            raise refuse(cause, fix) from error
        raise refuse(cause) from error
    match manifest:
        case {"kind": kind, "format": int(version)} if kind == _KIND and version > FORMAT:
            raise refuse(
                f"it has format {version}, and this opdock reads {FORMAT}", "upgrade opdock"
            )
        case {"kind": kind, "format": version, "artifacts": list(entries)} if (
            kind == _KIND and version == FORMAT
        ):
            entries = [each if isinstance(each, dict) else {} for each in entries]
            for number, entry in enumerate(entries):
                if name := _malformed_field(entry):
                    where = ", or lies outside the folder" if name == "file" else ""
                    raise refuse(f"{name!r} of artifact {number} is malformed{where}")
            unknown = manifest.keys() - {"kind", "format", "artifacts"}
            if unknown := unknown.union(*(entry.keys() - Item._fields for entry in entries)):
                names = listing(map(repr, sorted(unknown)))
                warn_once(f"unknown fields of {folder / MANIFEST} are passed over: {names}")
            return [_item(entry) for entry in entries]
        case {"kind": kind} if kind == _KIND:
            raise refuse(f"{MANIFEST} has no valid format or list of artifacts")
    raise refuse(f"{MANIFEST} is not an opdock bundle's", "name another folder")


def _malformed_field(entry: dict[str, Any]) -> str | None:
    needs, inputs = entry.get("needs_runtime"), entry.get("inputs", [])
    is_valid = {name: isinstance(entry.get(name), str) for name in Item._fields} | {
        "file": isinstance(entry.get("file"), str) and _FILE_NAME.fullmatch(entry["file"]),
        "needs_runtime": isinstance(needs, list) and all(type(part) is int for part in needs),
        "inputs": isinstance(inputs, list) and all(map(_is_pair_of_texts, inputs)),
    }
    return next((name for name in Item._fields if not is_valid[name]), None)


def _is_pair_of_texts(value: object) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _item(entry: dict[str, Any]) -> Item:
    item = Item(**{name: entry[name] for name in Item._fields if name in entry})
    return item._replace(needs_runtime=tuple(item.needs_runtime))


def find(
    backend: str, op: str, wanted: str, own_folders: Sequence[str], device: Device
) -> tuple[Path, Item] | None:
    """The best fit in the first bundle that has one. If some have the op and none fits, say why."""
    runs, here = list(device.targets or [device.arch]), _platforms.current()
    misses = []
    for folder, items in _bundles():
        ours = [item for item in items if (item.backend, item.op) == (backend, op)]
        if not ours:
            name = _normalized(backend + op)
            if typo := next((i for i in items if _normalized(i.backend + i.op) == name), None):
                misses.append(f"{folder} names {typo.op!r} for {typo.backend!r}, which is misspelt")
        platforms = {item.file: _platforms.of_library(folder / item.file) for item in ours}
        ours = [item for item in ours if platforms[item.file] in (None, here)]
        if platforms and not ours:
            held = listing(sorted(set(filter(None, platforms.values()))))
            misses.append(f"{folder} is for {held}, and this machine is {here}")
        fitting = sorted((i for i in ours if i.target in runs), key=lambda i: runs.index(i.target))
        if ours and not fitting:
            held = listing(item.target for item in ours)
            misses.append(f"{folder} holds {held}, and {device.name} runs {listing(runs[:6])}")
        for item in fitting:
            flaw = device.misfit(item.needs_runtime) or _flaw(folder, item, wanted, own_folders)
            if flaw is None:
                return folder / item.file, item
            misses.append(f"{item.target} in {folder}: {flaw}")
    if misses:
        name = op.rpartition(":")[2]
        command = f"opdock build {name} --backend {backend} --arch {device.arch} --out DIR"
        summary = f"no prebuilt {op} fits, so it is passed over"
        warn_once(f"{summary} ({'; '.join(misses)}). To make one, run: {command}")
    return None


def _normalized(name: str) -> str:
    """Without case, spaces and punctuation, where typos are likeliest."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name))).lower()


def _flaw(folder: Path, item: Item, wanted: str, own_folders: Sequence[str]) -> str | None:
    if (held := _revisions.from_manifest(item.sources)) != wanted:
        if _revisions.is_revision(held) and _revisions.is_revision(wanted):
            return f"it is {held}, and {wanted} is installed"
        return "it was built from other sources, as by another version of its package"
    for name, digest in item.inputs:
        # One that is absent is no obstacle: this machine may have only what it needs to run.
        copies = list(filter(os.path.isfile, (each + name for each in own_folders)))
        if copies and not any(_has_digest(path, digest) for path in copies):
            return f"{copies[0]} has changed since it was built"
    return _file_flaw(folder / item.file)


def _file_flaw(path: Path) -> str | None:
    if _cache.is_whole(path):
        return None
    if os.path.exists(path) and not os.access(path, os.R_OK):
        return f"its file may not be read, so {_LET_USERS_READ}"
    return "its file is missing or damaged"


def survey(problems: list[str]) -> list[dict[str, Any]]:
    """For a report: what each bundle holds, in the order in which they are searched."""
    found = []
    for folder in _folders():
        try:
            items = read_manifest(folder)
        except BuildError as error:
            problems.append(str(error))
            continue
        flaws = Counter(filter(None, (_file_flaw(folder / item.file) for item in items)))
        problems += [f"{n} kernel(s) of the bundle {folder}: {flaw}" for flaw, n in flaws.items()]
        counts = Counter(f"{item.backend} {item.target}" for item in items)
        found.append({"folder": str(folder), "kernels": dict(counts)})
    return found


def _has_digest(path: str, digest: str) -> bool:
    with _signals.suppress(OSError):
        return _cache.digest_of(path) == digest
    return False


def _folders() -> Iterator[Path]:
    for named in filter(None, os.environ.get("OPDOCK_PREBUILT_PATH", "").split(os.pathsep)):
        yield Path(os.path.abspath(os.path.expanduser(named)))
    for entry in registry.entries("opdock.bundles"):
        try:
            yield from _folders_of(entry.target)
        except Exception as error:  # a stub in sys.modules, or a faulty import hook
            _signals.reraise_if_from_handler(error)
            warn_once(
                f"the bundle {entry.name} of {entry.provider} is passed over "
                f"({describe_exception(error)}). Its entry point must name a folder in a package, "
                "as in mylib.prebuilt"
            )


def _folders_of(target: str) -> list[Path]:
    package, *inside = target.split(".")
    spec = importlib.util.find_spec(package)  # found, and not imported
    if not (spec and spec.submodule_search_locations):
        raise ModuleNotFoundError(f"there is no package named {package!r}")
    return [Path(folder, *inside) for folder in spec.submodule_search_locations]


def _bundles() -> Iterator[tuple[Path, list[Item]]]:
    for folder in _folders():
        try:
            yield folder, read_manifest(folder)
        except BuildError as error:
            warn_once(str(error))


def held_in(folder: Path) -> list[Item]:
    """What a folder holds before it is written to. Raises if its manifest is not ours."""
    return read_manifest(folder) if (folder / MANIFEST).exists() else []


def write(folder: Path, built: Sequence[tuple[Item, Path]]) -> None:
    """Add to the bundle, replacing what it held for the same op, backend, target and platform."""
    from opdock.build._build_lock import wait_for_lock
    from opdock.build._progress import Progress

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with Progress("the bundle") as progress, wait_for_lock(folder, progress):
            before = held_in(folder)
            items = {_key(item, folder / item.file): item for item in before}
            for item, path in built:
                items.pop((*item[:3], ""), None)  # a damaged file names no platform
                items[_key(item, path)] = item
            entries = [_entry(items[key]) for key in sorted(items)]
            manifest = {"kind": _KIND, "format": FORMAT, "artifacts": entries}
            text = json.dumps(manifest, indent=2).encode() + b"\n"
            if len(text) > MANIFEST_LIMIT:
                raise BuildError(
                    f"the bundle {folder} cannot be written.",
                    found=f"{MANIFEST} would be larger than {MANIFEST_LIMIT >> 20} MiB",
                    fix="use a second folder",
                )
            for item, path in built:
                if not _cache.is_whole(folder / item.file):  # Windows replaces no loaded library
                    _cache.write_atomically(folder / item.file, path.read_bytes())
            _cache.write_atomically(folder / MANIFEST, text)
            for name in {item.file for item in before} - {item.file for item in items.values()}:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        raise BuildError(
            f"the bundle {folder} cannot be written.",
            found=str(error),
            fix="name a writable folder with free space",
        ) from error


def _key(item: Item, file: Path) -> tuple[str, ...]:
    return *item[:3], _platforms.of_library(file) or ""


def _entry(item: Item) -> dict[str, Any]:
    return {name: value for name, value in item._asdict().items() if value or name != "inputs"}
