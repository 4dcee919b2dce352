"""Packs a user's arguments as opdock/kernel.h lays them out, and launches their kernel."""

import ctypes
import functools
import struct
from typing import Any

import torch
from torch import Tensor

from opdock.errors import BuildError
from opdock.ops import _tensors
from opdock.ops._host import HostLibrary

_MOST_ARGUMENTS = 400  # a GPU launch holds under 4 KB
_MOST_BLOCKS = 2**24 - 1  # HIP counts a grid's threads in 32 bits
# By the letters of `struct`. None is "n", and fits any member.
_KINDS = {"P": "a tensor", "d": "a float", "q": "an int"}


class Launcher:
    """The `launch` that an op's `native` function is given."""

    def __init__(self, library: Any, device: torch.device) -> None:
        self._library, self.device = library, device

    def __call__(self, kernel: str, *arguments: Any, size: int, blocks: int | None = None) -> None:
        """Run a kernel over `size` items. On a GPU, `blocks` replaces the default grid."""
        is_grid = blocks is None or (isinstance(blocks, int) and 0 < blocks <= _MOST_BLOCKS)
        if not (isinstance(size, int) and 0 <= size < 2**63 and is_grid):
            raise ValueError(
                f"{kernel} needs size from 0 and blocks from 1 to {_MOST_BLOCKS}, "
                f"not {size!r} and {blocks!r}"
            )
        if len(arguments) > _MOST_ARGUMENTS:
            raise ValueError(
                f"{kernel} has {len(arguments)} arguments; the most is {_MOST_ARGUMENTS}"
            )
        kinds, words = "", []
        for place, argument in enumerate(arguments):
            try:
                kind, word = self._word(argument)
            except (TypeError, ValueError) as error:
                raise type(error)(f"argument {place} of {kernel} {error}") from None
            kinds += kind
            words.append(word)
        if isinstance(self._library, HostLibrary):
            _check_layout(self._library, kernel, kinds)
        if size:
            packed = struct.pack(f"q{kinds}", size, *words)
            self._library.launch(kernel, self.device, size, blocks, packed)

    def _word(self, value: object) -> tuple[str, float]:
        if isinstance(value, Tensor):
            return "P", self._address(value)
        if isinstance(value, float):
            return "d", value
        if value is None:
            return "n", 0
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return "q", value
        if isinstance(value, torch.dtype) and value in _tensors.NATIVE_DTYPES:
            return "q", _tensors.NATIVE_DTYPES[value]
        raise TypeError(
            "must be a tensor, a 64-bit int, a float, a bool, None, or the dtype fp32, "
            f"bf16 or fp16, not {value!r}"
        )

    def _address(self, tensor: Tensor) -> int:
        if tensor.device != self.device:
            raise ValueError(f"is on {tensor.device}, but the op runs on {self.device}")
        is_ordinary = _tensors.is_plain(tensor) and tensor.layout == torch.strided
        if not (is_ordinary and tensor.is_contiguous()) or tensor.is_neg() or tensor.is_conj():
            raise ValueError("must be a plain, contiguous tensor")
        if tensor.numel() and not _tensors.has_memory(tensor, tensor.nbytes):
            raise ValueError("has had its storage freed or shrunk; restore it first")
        return tensor.data_ptr()


@functools.cache
def _check_layout(library: Any, kernel: str, given: str) -> None:
    """A CPU kernel made by OPDOCK_FOR_EACH can say what its struct holds. No other can."""
    answer = ctypes.create_string_buffer(_MOST_ARGUMENTS + 1)
    try:
        library.launch(f"{kernel}_layout", None, 1, None, answer)
    except BuildError:
        return
    members = answer.value.decode()
    if len(members) != len(given):
        raise TypeError(f"{kernel} takes {len(members)} arguments, not {len(given)}")
    for place, (member, kind) in enumerate(zip(members, given, strict=True)):
        if kind not in (member, "n"):
            raise TypeError(
                f"argument {place} of {kernel} must be {_KINDS[member]}, as its struct says, "
                f"not {_KINDS[kind]}"
            )
