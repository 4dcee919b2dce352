"""Host memory that direct I/O accepts."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from opdock.io._libc import prefer_huge_pages

#: Whole pages, so that a cached write and a direct one never share a page.
ALIGNMENT = max(4096, mmap.PAGESIZE)
_HUGE_PAGE = 2 << 20
# One type for every size: ctypes would otherwise make a class for each.
_Bytes = ctypes.c_char * (sys.maxsize // 2)
_per_thread = threading.local()


def aligned_empty(
    size: int | Sequence[int], *, dtype: torch.dtype | None = None, pin_memory: bool = False
) -> Tensor:
    """Like `torch.empty` on the CPU, but starting on a page, so that direct I/O needs no copy."""
    like = torch.empty(size if isinstance(size, Sequence) else (size,), dtype=dtype, device="meta")
    storage = _aligned_storage(like.nbytes, pin_memory)
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(
        storage, 0, like.shape, like.stride()
    )


def _aligned_storage(size: int, pinned: bool) -> torch.UntypedStorage:
    def allocate(count: int) -> torch.UntypedStorage:
        tensor = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return tensor.untyped_storage()

    # torch rounds pinned sizes up to a power of two, so needless padding could double one.
    if pinned and (exact := allocate(size)).data_ptr() % ALIGNMENT == 0:
        return exact
    # Huge pages are quicker to lock, and let the kernel send the disk longer requests.
    huge = size >= _HUGE_PAGE and not pinned
    boundary = _HUGE_PAGE if huge else ALIGNMENT
    padded = allocate(size + boundary)
    start = -padded.data_ptr() % boundary
    if huge:
        prefer_huge_pages(padded.data_ptr() + start, size)
    aligned: torch.UntypedStorage = padded[start : start + size]
    return aligned


def thread_buffer(size: int, *, pinned: bool = False) -> Tensor:
    """At least this many aligned bytes, which this thread reuses until it ends."""
    name = "pinned" if pinned else "pageable"
    buffer: Tensor | None = getattr(_per_thread, name, None)
    if buffer is None or buffer.nbytes < size:
        with torch.inference_mode(False):  # it outlives the mode that its first user is in
            buffer = aligned_empty(size, dtype=torch.uint8, pin_memory=pinned)
        setattr(_per_thread, name, buffer)
    return buffer


def view_of(address: int, size: int) -> memoryview:
    """The caller keeps the memory alive."""
    return memoryview(_Bytes.from_address(address))[:size]
