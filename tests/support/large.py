"""Tensors larger than memory."""

import ctypes
import mmap
import os

import torch

_WINDOW = 16 << 20
_MAP_FIXED = 0x10


def aliased_tensor(count, dtype):
    """Zeros. All whole windows of 16 MiB are one memory, and the remainder has its own."""
    region = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor = torch.frombuffer(region, dtype=dtype)
    remap = ctypes.CDLL(None).mmap
    remap.restype = ctypes.c_void_p
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    window = os.memfd_create("window")
    os.ftruncate(window, _WINDOW)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
    for offset in range(0, len(region) - _WINDOW + 1, _WINDOW):
        address = tensor.data_ptr() + offset
        assert remap(address, _WINDOW, access, flags, window, 0) == address
    os.close(window)
    return tensor
