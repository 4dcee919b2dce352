"""Checks of a block's arguments. They read no data, and `torch.compile` can trace them."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from opdock.ops._tensors import check_strided

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LARGEST = torch.finfo(torch.float32).max


def rows(x: Tensor, name: str) -> torch.Size:
    """Check the tensor that a block works on, and return its shape."""
    _floats(x, name)
    shape = x.shape
    if not shape:
        raise ValueError(f"{name} must have at least one dimension, but is 0-d")
    return shape


def on_same_device(tensor: Tensor, name: str, x: Tensor, may_be_bool: bool = False) -> None:
    _floats(tensor, name, may_be_bool)
    if not (tensor.is_cpu and x.is_cpu) and tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {x.device}; move it")


def shaped(tensor: Tensor | None, name: str, x: Tensor, shape: Sequence[int]) -> None:
    if tensor is not None:
        on_same_device(tensor, name, x)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {tuple(shape)} for an input of shape {tuple(x.shape)}, "
                f"not {tuple(tensor.shape)}"
            )


def broadcasts(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    own = tensor.shape
    fits = len(own) <= len(shape)
    for back in range(1, len(own) + 1):
        fits = fits and (own[-back] == 1 or own[-back] == shape[-back])
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(own)}, which does not broadcast to {tuple(shape)}; "
            "give it a dimension of size 1 wherever it repeats"
        )


def number(value: float, name: str, least: float = -_LARGEST) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        value = float(value)
    if not least <= value <= _LARGEST:
        sign = "" if least else " and not negative"
        raise ValueError(f"{name} must be finite in fp32{sign}, not {value}")
    return value


def flag(value: bool, name: str) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _floats(tensor: Tensor, name: str, may_be_bool: bool = False) -> None:
    check_strided(tensor, name)
    if tensor.dtype not in _FLOATS and not (may_be_bool and tensor.dtype == torch.bool):
        kinds = f"{'bool, ' if may_be_bool else ''}fp32, bf16, fp16 or fp64"
        raise TypeError(f"{name} must hold {kinds}, not {tensor.dtype}; convert it")
