"""Stochastic rounding in plain torch, with the same noise as opdock/rounding.h."""

from typing import TypeVar

import torch
from torch import Tensor

from opdock.ops._tensors import is_dense

Bits = TypeVar("Bits", int, Tensor)
_WORD = 0xFFFFFFFF
_LEAST_NORMAL_FP16 = 2.0**-14


def _times(x: Bits, factor: int) -> Bits:
    """Multiply modulo 2^32, by halves, so that int64 cannot overflow."""
    return (x * (factor & 0xFFFF) + ((x * (factor >> 16) & 0xFFFF) << 16)) & _WORD


def mix(x: Bits) -> Bits:
    x = _times(x ^ (x >> 16), 0x85EBCA6B)
    x = _times(x ^ (x >> 13), 0xC2B2AE35)
    return x ^ (x >> 16)


def noise_key(place: int, step: int) -> int:
    return mix((mix((place + 1) & _WORD) + step) & _WORD)


def keyed_noise(key: int | Tensor, elements: Tensor) -> Tensor:
    return mix((_times(elements & _WORD, 0x9E3779B1) + key) & _WORD)


def noise(like: Tensor, place: int, step: int) -> Tensor:
    """32 random bits for each element, counted in the order of memory."""
    bits = keyed_noise(noise_key(place, step), torch.arange(like.numel(), device=like.device))
    return bits.as_strided(like.shape, like.stride()) if is_dense(like) else bits.view(like.shape)


def round_stochastically(x: Tensor, random: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to a neighbour that `dtype` holds exactly. `random` is uniform below 2^16."""
    if dtype not in (torch.bfloat16, torch.float16):
        return x
    x, random = x.float(), random.int()
    if dtype == torch.bfloat16:
        rounded = ((x.view(torch.int32) + random) & -(1 << 16)).view(torch.float32)
    else:
        lift = (x.abs() < _LEAST_NORMAL_FP16).float() * _LEAST_NORMAL_FP16
        bits = ((x.abs() + lift).view(torch.int32) + (random >> 3)) & -(1 << 13)
        rounded = (bits.view(torch.float32) - lift).copysign(x)
    return torch.where(x.isnan(), x, rounded)
