"""The cache: `v1/BACKEND-PLUGIN/OP/KEY/SHA256.EXT`.

Each file is named for its own digest and arrives by one atomic rename. So a reader needs no
lock and no index, and whatever is cut short or damaged simply fails to match its name.
"""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from opdock import _settings, _signals
from opdock._log import warn_once

LAYOUT = "v1"
WORK_SUFFIX = ".build"


def _default_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "opdock")


def cache_folder() -> Path | None:
    """Where builds are kept, or None if the default folder is missing or not safe to use."""
    if named := _settings.cache_dir():
        return Path(os.path.abspath(os.path.expanduser(named)))
    if (base := os.environ.get("XDG_CACHE_HOME")) and not os.path.isabs(base):
        warn_once(f"XDG_CACHE_HOME={base!r} is passed over, since it is no absolute path")
    folder = _default_folder()
    if not folder.is_absolute():
        warn_once("there is no home folder, so builds are not kept. Set OPDOCK_CACHE_DIR")
        return None
    if reason := _why_untrusted(folder) or _why_untrusted(folder / LAYOUT):
        warn_once(
            f"the cache {folder} is not used, since {reason} and so could plant code in it. "
            "Make it private (chmod -R go-w), or name it in OPDOCK_CACHE_DIR to trust it"
        )
        return None
    return folder


def _why_untrusted(folder: Path) -> str | None:
    try:
        status = folder.stat()
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        return None
    if hasattr(os, "geteuid") and status.st_uid not in (0, os.geteuid()):
        return "another user owns it"
    if os.name == "posix" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write to it"
    return None


def op_folder(cache: Path, backend: str, provider: str, op: str) -> Path:
    return cache / LAYOUT / _safe_name(f"{backend}-{provider}") / _safe_name(op)


def _safe_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:100].lstrip(".")


def make_folder(cache: Path, folder: Path) -> None:
    # A folder that the user names may be shared, so it follows the umask.
    if not _settings.cache_dir() and cache == _default_folder():
        cache.mkdir(0o700, parents=True, exist_ok=True)
        (cache / LAYOUT).mkdir(0o700, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def has_built(folder: Path) -> bool:
    """Whether this op has any finished build. Names with a dot are locks, logs and work folders."""
    with _signals.suppress(OSError), os.scandir(folder) as entries:
        return any("." not in entry.name for entry in entries)
    return False


def write_atomically(path: Path, data: bytes) -> None:
    # Named like a cached file, so that pruning removes one that a killed process left.
    partial = path.with_name(f"{os.urandom(32).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def put(entry: Path, data: bytes, suffix: str) -> None:
    write_atomically(entry / f"{hashlib.sha256(data).hexdigest()}{suffix}", data)


def read_all(entry: Path, suffix: str) -> Iterator[bytes]:
    """The data that was `put` in this entry with this suffix, less any that is damaged."""
    names, data = [], b""
    with _signals.suppress(OSError):
        names = sorted(name for name in os.listdir(entry) if name.endswith(suffix))
    for name in names:
        with _signals.suppress(OSError):
            data = (entry / name).read_bytes()
        if hashlib.sha256(data).hexdigest() + suffix == name:
            yield data


def is_whole(artifact: Path) -> bool:
    with _signals.suppress(OSError):
        return digest_of(artifact) == artifact.name.partition(".")[0]
    return False


def digest_of(file: str | Path) -> str:
    digest = hashlib.sha256()
    with open(file, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
