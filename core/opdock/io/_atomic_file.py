"""A temporary file that atomically replaces its target, once all of it is on the disk."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable

from opdock.io._errors import TransferFailure
from opdock.io._file import File, require_regular
from opdock.io._fork import close_descriptor, open_descriptor

_OWN_DESCRIPTORS = "/proc/self/fd"


class AtomicFile(File):
    def __init__(self, path: str, *, needs_name: bool = False) -> None:
        if path.endswith((os.sep, "/")):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        self._target = os.path.realpath(path)  # replace what a link points to, not the link
        self._folder = os.path.dirname(self._target)
        self._name = os.path.join(self._folder, f".opdock-{os.urandom(8).hex()}.tmp")
        self._old: os.stat_result | None = None
        with contextlib.suppress(FileNotFoundError):
            self._old = os.stat(self._target)
            require_regular(self._old)
        mode = 0o666 if self._old is None else 0o600  # no more readable than the old file
        descriptor = None if needs_name else _open_nameless(self._folder, mode)
        self._is_named = descriptor is None
        if descriptor is None:
            descriptor = open_descriptor(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        super().__init__(descriptor)
        self.path = self._name if self._is_named else f"{_OWN_DESCRIPTORS}/{descriptor}"

    def fill_by(self, write: Callable[[str], None]) -> None:
        """For a library that takes a name, and may rename a private file of its own to it."""
        mode = stat.S_IMODE(os.fstat(self.descriptor).st_mode)
        super().close()
        write(self._name)
        super().__init__(open_descriptor(self._name, os.O_WRONLY))
        with contextlib.suppress(OSError):
            os.chmod(self._name, mode)

    def publish(self) -> None:
        if sys.platform == "win32":
            _flush(self.descriptor)
            super().close()  # an open file cannot be renamed
            _replace_on_windows(self._name, self._target)
            self._is_named = False
            return
        if self._old is not None:
            self._copy_owner_and_mode(self._old)
        _flush(self.descriptor)
        folder = open_descriptor(self._folder, os.O_RDONLY)
        try:
            if not self._is_named:
                # Python follows the link only when it is given a folder's descriptor.
                os.link(self.path, os.path.basename(self._name), dst_dir_fd=folder)
                self._is_named = True
            os.replace(self._name, self._target)
            self._is_named = False
            _flush_folder(folder)
        finally:
            close_descriptor(folder)

    def _copy_owner_and_mode(self, old: os.stat_result) -> None:
        # Only root may give a file away, and some file systems keep no owners or modes.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(self.descriptor, owner, group)
        with contextlib.suppress(OSError):
            os.fchmod(self.descriptor, stat.S_IMODE(old.st_mode))

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._is_named:
                with contextlib.suppress(OSError):
                    os.unlink(self._name)


def _open_nameless(folder: str, mode: int) -> int | None:
    """A file that vanishes if the process is killed, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_DESCRIPTORS):
        with contextlib.suppress(OSError):
            return open_descriptor(folder, os.O_WRONLY | os.O_TMPFILE, mode)
    return None


if sys.platform == "win32":

    def _replace_on_windows(source: str, target: str) -> None:
        """Not `os.replace`: a folder cannot be flushed here, so the rename must write through."""
        import ctypes
        import time

        move = ctypes.WinDLL("kernel32", use_last_error=True).MoveFileExW
        replace_existing, write_through = 0x1, 0x8
        give_up = time.monotonic() + 1  # a virus scanner opens each new file for a moment
        while not move(source, target, replace_existing | write_through):
            error = ctypes.WinError(ctypes.get_last_error())
            if not isinstance(error, PermissionError):
                raise error
            if time.monotonic() > give_up:
                raise TransferFailure(
                    "Windows does not replace a file that is open or read-only",
                    "close it in every program, and check its permissions; it is unchanged",
                )
            time.sleep(0.05)


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync stops at the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _flush_folder(descriptor: int) -> None:
    try:
        _flush(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # it has no such operation
            raise TransferFailure(
                f"the file was replaced, but its folder could not be flushed: {error.strerror}",
                "check the disk; after a power cut the old file may be back",
            ) from error
