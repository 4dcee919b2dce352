"""Packs a user's arguments as opdock/kernel.h lays them out, and launches their kernel."""

import struct
from typing import Any

import torch
from torch import Tensor

from opdock.ops import _tensors

_MOST_ARGUMENTS = 400  # a GPU launch holds under 4 KB


class Launcher:
    """The `launch` that an op's `native` function is given."""

    def __init__(self, library: Any, device: torch.device) -> None:
        self._library, self.device = library, device

    def __call__(self, kernel: str, *arguments: Any, size: int, blocks: int | None = None) -> None:
        """Run a kernel over `size` items. On a GPU, `blocks` replaces the default grid."""
        if not isinstance(size, int) or size < 0 or (blocks is not None and not 0 < blocks < 2**31):
            raise ValueError(
                f"{kernel} needs size from 0 and blocks from 1, not {size!r} and {blocks!r}"
            )
        if len(arguments) > _MOST_ARGUMENTS:
            raise ValueError(
                f"{kernel} has {len(arguments)} arguments; the most is {_MOST_ARGUMENTS}"
            )
        words = [self._pack(each, f"argument {i} of {kernel}") for i, each in enumerate(arguments)]
        if size:
            packed = struct.pack("q", size) + b"".join(words)
            self._library.launch(kernel, self.device, size, blocks, packed)

    def _pack(self, value: object, what: str) -> bytes:
        if isinstance(value, Tensor):
            return struct.pack("P", self._address(value, what))
        if isinstance(value, torch.dtype) and value in _tensors.NATIVE_DTYPES:
            value = _tensors.NATIVE_DTYPES[value]
        if isinstance(value, float):
            return struct.pack("d", value)
        if value is None or (isinstance(value, int) and -(2**63) <= value < 2**63):
            return struct.pack("q", value or 0)
        raise TypeError(
            f"{what} must be a tensor, a 64-bit int, a float, a bool, None, or the dtype fp32, "
            f"bf16 or fp16, not {value!r}"
        )

    def _address(self, tensor: Tensor, what: str) -> int:
        if tensor.device != self.device:
            raise ValueError(f"{what} is on {tensor.device}, but the op runs on {self.device}")
        is_ordinary = _tensors.is_plain(tensor) and tensor.layout == torch.strided
        if not (is_ordinary and tensor.is_contiguous()) or tensor.is_neg() or tensor.is_conj():
            raise ValueError(f"{what} must be a plain, contiguous tensor")
        if tensor.numel() and not _tensors.has_memory(tensor, tensor.nbytes):
            raise ValueError(f"{what} has had its storage freed or shrunk; restore it first")
        return tensor.data_ptr()
