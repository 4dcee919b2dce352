"""Lists and removes cache entries. It touches only opdock's files, and is safe during builds."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opdock import _signals
from opdock.build import _dependencies, _failures
from opdock.build._build_lock import try_lock
from opdock.build._cache import LAYOUT, WORK_SUFFIX

_ENTRY_FILE = re.compile(r"([0-9a-f]{32})(|\.lock|\.log|\.failed|\.\w+\.build)")
_ARTIFACT = re.compile(r"[0-9a-f]{64}(\.\w+)?")
# A lock may be local to a node, so a young work folder may be another node's build.
_WORK_IS_DEAD_AFTER = 3600


class CacheEntry(NamedTuple):
    """All that one build left: its artifacts, dependency lists, lock, log and unfinished work."""

    folder: Path  # the op's
    key: str
    artifacts: list[Path]
    leftovers: list[Path]
    size: int
    last_used: float  # a load writes nothing, so this is the file system's access time


def _children(folder: Path) -> list[Path]:
    """A folder's contents, less symbolic links, which could lead out of the cache."""
    with _signals.suppress(OSError):
        return sorted(each for each in folder.iterdir() if not each.is_symlink())
    return []


def entries(cache: Path) -> Iterator[CacheEntry]:
    for folder in (op for plugin in _children(cache / LAYOUT) for op in _children(plugin)):
        by_key = defaultdict(list)
        for path in _children(folder):
            if match := _ENTRY_FILE.fullmatch(path.name):
                by_key[match[1]].append(path)
        for key, paths in by_key.items():
            held = _children(folder / key) if folder / key in paths else []
            held = [each for each in held if _ARTIFACT.fullmatch(each.name)]
            artifacts = [each for each in held if each.suffix != _dependencies.SUFFIX]
            leftovers = [each for each in (*held, *paths) if each.suffix and each not in artifacts]
            files = [*artifacts, *leftovers, *(f for each in leftovers for f in _children(each))]
            with _signals.suppress(OSError):  # another process has just removed one
                size = sum(each.stat().st_size for each in files)
                # A load reads an earlier toolchain's error too, to report it.
                read = artifacts or [each for each in paths if each.suffix == _failures.SUFFIX]
                times = [max(s.st_atime, s.st_mtime) for s in map(os.stat, read)]
                last_used = max(times or [each.stat().st_mtime for each in paths])
                yield CacheEntry(folder, key, artifacts, leftovers, size, last_used)


def stale(found: list[CacheEntry], unused_for: float, keep_bytes: int | None) -> list[CacheEntry]:
    """Entries unused for `unused_for` seconds, and the least recently used beyond `keep_bytes`."""
    chosen, kept, now = [], 0, time.time()
    for entry in sorted(found, key=lambda each: -each.last_used):
        kept += entry.size
        if now - entry.last_used >= unused_for or (keep_bytes is not None and kept > keep_bytes):
            chosen.append(entry)
    return chosen


def remove(entry: CacheEntry) -> bool:
    """Return False if it is in use. Raises OSError if the cache cannot be written."""
    lock = entry.folder / f"{entry.key}.lock"
    with contextlib.suppress(FileNotFoundError), try_lock(lock) as is_ours:
        work = [each for each in entry.leftovers if each.suffix == WORK_SUFFIX and each.exists()]
        if not is_ours or any(
            time.time() - each.stat().st_mtime < _WORK_IS_DEAD_AFTER for each in work
        ):
            return False
        for path in (*entry.artifacts, *entry.leftovers, lock):
            if path in work:
                shutil.rmtree(path)
            elif not _unlink(path) and path != lock:
                return False
    if sys.platform == "win32":  # where it could not go while it was held
        _unlink(lock)
    for folder in (entry.folder / entry.key, entry.folder, entry.folder.parent):
        with _signals.suppress(OSError):
            folder.rmdir()  # only if it is empty
    return True


def _unlink(path: Path) -> bool:
    """False if Windows keeps the file because a process has it open, or has loaded it."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if sys.platform == "win32":
            return False
        raise
    return True
