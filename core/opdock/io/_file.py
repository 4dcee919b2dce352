"""Moves every byte of a range between an address and a file, or raises.

Direct I/O takes only whole pages at aligned addresses. Memory with the same offset in a page
as the file's is used in place, and other memory goes through the thread's buffer.
"""

import contextlib
import ctypes
import errno
import os
import stat
import threading

from opdock.io._buffers import ALIGNMENT, thread_buffer, view_of
from opdock.io._errors import TransferFailure
from opdock.io._fork import close_descriptor, no_fork, open_descriptor

# EINVAL: the file system refuses after all. EFAULT: a driver's memory, which cannot be locked.
_DIRECT_REFUSED = (errno.EINVAL, errno.EOPNOTSUPP, errno.EFAULT)
_NONBLOCK = getattr(os, "O_NONBLOCK", 0)


class File:
    """Owns `descriptor`. Any number of threads may read or write ranges at once."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._direct_descriptor = -1
        self._is_direct = self._is_closed = False
        self._position_lock = threading.Lock()

    @classmethod
    def open(cls, path: str, flags: int) -> "File":
        try:
            return cls(open_descriptor(path, flags | _NONBLOCK))  # or a pipe would hang here
        except PermissionError:
            with contextlib.suppress(FileNotFoundError):
                require_regular(os.stat(path))  # Windows denies access to any folder
            raise

    def size(self) -> int:
        status = os.fstat(self.descriptor)
        require_regular(status)
        return status.st_size

    def try_direct(self, path: str, access: int) -> None:
        if not hasattr(os, "O_DIRECT"):
            return
        with contextlib.suppress(OSError):
            self._direct_descriptor = open_descriptor(path, access | os.O_DIRECT | os.O_NONBLOCK)
            # The name may have gone to another file since it was first opened.
            self._is_direct = os.path.sameopenfile(self.descriptor, self._direct_descriptor)

    def close(self) -> None:
        """Can raise: a network file system reports some failed writes only now."""
        try:
            if self._direct_descriptor >= 0:
                close_descriptor(self._direct_descriptor)
        finally:
            if not self._is_closed:
                self._is_closed = True
                close_descriptor(self.descriptor)

    def read(self, address: int, size: int, position: int) -> None:
        if self._is_direct:
            try:
                return self._read_direct(address, size, position)
            except OSError as error:
                self._give_up_direct(error)
        return self._read(self.descriptor, address, size, position, needed=size)

    def write(self, address: int, size: int, position: int) -> None:
        if self._is_direct:
            try:
                return self._write_direct(address, size, position)
            except OSError as error:
                self._give_up_direct(error)
        return self._write(self.descriptor, address, size, position)

    def _give_up_direct(self, error: OSError) -> None:
        if error.errno not in _DIRECT_REFUSED:
            raise error
        self._is_direct = False

    def _read_direct(self, address: int, size: int, position: int) -> None:
        head, body, tail = _split(size, position)
        if not body or (address + head) % ALIGNMENT:
            self._read_through_buffer(address, size, position)
            return
        with no_fork():
            self._read(self._direct_descriptor, address + head, body, position + head, needed=body)
        # Not through the cache, whose read-ahead would race with direct writes nearby.
        for start, count in ((0, head), (head + body, tail)):
            if count:
                self._read_through_buffer(address + start, count, position + start)

    def _read_through_buffer(self, address: int, size: int, position: int) -> None:
        lead = position % ALIGNMENT
        needed = lead + size
        pages = needed + -needed % ALIGNMENT
        buffer = thread_buffer(pages).data_ptr()
        with no_fork():
            self._read(self._direct_descriptor, buffer, pages, position - lead, needed=needed)
        ctypes.memmove(address, buffer + lead, size)

    def _write_direct(self, address: int, size: int, position: int) -> None:
        head, body, tail = _split(size, position)
        source = address + head
        if body and source % ALIGNMENT:
            source = thread_buffer(body).data_ptr()
            ctypes.memmove(source, address + head, body)
        self._write(self._direct_descriptor, source, body, position + head)
        # The cache merges part of a page with its neighbours, which others may be writing.
        for start, count in ((0, head), (head + body, tail)):
            self._write(self.descriptor, address + start, count, position + start)

    def _read(self, descriptor: int, address: int, size: int, position: int, needed: int) -> None:
        done = 0
        while done < needed:
            count = self._read_at(descriptor, view_of(address + done, size - done), position + done)
            if count == 0:
                raise TransferFailure(
                    "the file became shorter while it was being read",
                    "let its writer finish first, or have it use write_atomic",
                )
            done += count

    def _write(self, descriptor: int, address: int, size: int, position: int) -> None:
        done = 0
        while done < size:
            data = view_of(address + done, size - done)
            count = self._write_at(descriptor, data, position + done)
            if count == 0:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            done += count

    def _read_at(self, descriptor: int, buffer: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(descriptor, [buffer], position)
        # Windows runs the calls on one open file in turn anyway, so the lock costs nothing.
        with self._position_lock, open(descriptor, "rb", 0, closefd=False) as file:
            file.seek(position)
            return file.readinto(buffer) or 0

    def _write_at(self, descriptor: int, data: memoryview, position: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(descriptor, data, position)
        with self._position_lock:
            os.lseek(descriptor, position, os.SEEK_SET)
            return os.write(descriptor, data)


def require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENXIO
        raise OSError(code, os.strerror(code))


def _split(size: int, position: int) -> tuple[int, int, int]:
    """The bytes before the first whole page of the file, in whole pages, and after them."""
    head = min(size, -position % ALIGNMENT)
    tail = (size - head) % ALIGNMENT
    return head, size - head - tail, tail
