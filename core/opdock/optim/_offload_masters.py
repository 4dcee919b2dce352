"""Keeps master weights true to their parameters, which a program may change between steps.

A change through `.data` leaves no trace in torch, and fetching every weight would double a step's
traffic. So the device sums each parameter's bits, and only one whose sums have changed is fetched.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20  # elements, so that temporaries stay small


class Checksum(NamedTuple):
    master_version: int
    strides: tuple[int, ...]
    sums: bytes


def checksums(params: Sequence[Tensor], masters: Sequence[Tensor]) -> list[Checksum]:
    """For parameters on one device. The host waits for its current stream."""
    parts = [_sums(param) for param in params]
    joined = torch.cat([each for sums in parts for each in sums]).cpu().long()
    on_host = joined.split([sum(map(len, sums)) for sums in parts])
    return [
        Checksum(master._version, param.stride(), _as_bytes(sums))
        for param, master, sums in zip(params, masters, on_host, strict=True)
    ]


def _as_bytes(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _sums(param: Tensor) -> tuple[Tensor, ...]:
    """Of the rows and columns of a square. A change is missed only if it cancels in every one."""
    bits = _bits(param)
    width = math.isqrt(len(bits)) | 1  # odd, or negating every element would cancel
    rows = len(bits) // width
    square = bits[: rows * width].view(rows, width)
    # These wrap around. A wider dtype would make a GPU copy the parameter.
    return square.sum(0, dtype=bits.dtype), square.sum(1, dtype=bits.dtype), bits[rows * width :]


def _in_memory_order(tensor: Tensor) -> Tensor:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).reshape(-1)


def _bits(tensor: Tensor) -> Tensor:
    flat = _in_memory_order(tensor.detach().resolve_conj().resolve_neg())
    real = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    return real.view(_INTEGERS[real.itemsize])


def refresh(master: Tensor, param: Tensor, buffer: Tensor) -> None:
    """Take the parameter's values, but keep the finer digits of each that has not changed.

    `buffer` has the parameter's dtype and the master's layout.
    """
    if master.dtype == param.dtype:
        master.copy_(param)
        return
    buffer.copy_(param)
    chunks = (_in_memory_order(each).split(_CHUNK) for each in (master, buffer))
    for fine, weights in zip(*chunks, strict=True):
        integer = _INTEGERS[weights.itemsize]
        is_same = fine.to(weights.dtype).view(integer) == weights.view(integer)
        fine.copy_(torch.where(is_same, fine, weights))
