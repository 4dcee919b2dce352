"""Counts the bytes that emulated kernels load from and store to device memory."""

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Traffic:
    read: int = 0
    written: int = 0


_counts: dict[object, tuple[Traffic, int]] = {}


def _note(size: int, read: int, written: int) -> None:
    for traffic, cached in [*_counts.values()]:
        if size > cached:
            traffic.read += read
            traffic.written += written


_LISTENER = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_uint64, ctypes.c_uint64)(_note)


def listener() -> Any:
    """None while nothing counts, since counting slows the emulator."""
    return _LISTENER if _counts else None


@contextlib.contextmanager
def count(cached: int) -> Iterator[Traffic]:
    key, traffic = object(), Traffic()
    _counts[key] = traffic, cached
    try:
        yield traffic
    finally:
        del _counts[key]
