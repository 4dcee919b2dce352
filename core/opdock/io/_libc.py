"""Two Linux calls that `os` lacks. Both only make things faster, and do nothing elsewhere."""

import ctypes
import errno
import mmap
import os
import sys

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def reserve(descriptor: int, position: int, size: int) -> None:
    """Allocate a range of a file, or raise if there is no room for it.

    Not `os.posix_fallocate`: where the file system cannot allocate, glibc writes to every block,
    which is slow and can undo another thread's write.
    """
    if _libc is None:
        return
    if _libc.fallocate(descriptor, 0, ctypes.c_int64(position), ctypes.c_int64(size)) != 0:
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))


def prefer_huge_pages(address: int, size: int) -> None:
    if _libc is not None and hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
