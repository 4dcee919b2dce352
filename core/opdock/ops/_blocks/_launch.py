"""Packs a block's arguments as opdock/blocks/layout.h lays them out, and launches its kernel."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.ops._host import HostLibrary
from opdock.ops._tensors import NATIVE_DTYPES

DTYPES = {**NATIVE_DTYPES, torch.bool: 3}
_SEGMENT = 16384
_GPU_PACK = 8
_MOST_BLOCKS = 4096
_MOST_PARTS = 512


class Kernels:
    """A block's native kernels. A subclass has `__call__` and `backward`, as its references do."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._gpu_block: int = 0 if isinstance(library, HostLibrary) else library.threads

    def launch(
        self,
        name: str,
        like: Tensor,
        numbers: Sequence[float],
        words: Sequence[int],
        matrices: Sequence[Tensor | None],
        parts: int = 0,
        span: int = 0,
    ) -> None:
        """Run over the rows of `like`: the grid, the numbers, the words, then the matrices.

        Outputs must have evenly spaced rows, since any other matrix is copied. `span` is the
        number of columns that a team walks, if that is less than the width.
        """
        size = like.numel()
        if not size:
            return
        width = like.shape[-1]
        rows = size // width
        parts = parts or rows
        copies = []  # kept until the launch
        words = [*words]
        for each in matrices:
            if each is None:
                words += (0, 0, 0)
            elif each.is_contiguous():
                words += (each.data_ptr(), DTYPES[each.dtype], width * each.itemsize)
            else:
                copies.append(each := _unit_stride(each.reshape(-1, width)))
                words += (each.data_ptr(), DTYPES[each.dtype], each.stride(0) * each.itemsize)
        team_bits = blocks = 0
        if self._gpu_block:
            team_bits = self._team_bits(span or width)
            threads = parts * -(-width // _SEGMENT) << team_bits
            blocks = min(-(-threads // self._gpu_block), _MOST_BLOCKS)
        grid = rows, width, parts, -(-rows // parts), team_bits
        packed = struct.pack(f"5q{len(numbers)}d{len(words)}q", *grid, *numbers, *words)
        self._library.launch(name, like.device, size, blocks, packed)

    def column_sums(self, like: Tensor, count: int) -> tuple[int, list[Tensor]]:
        """A number of parts, and matrices for each part's sums down the columns of `like`.

        The parts depend on the shape alone, so the totals do not depend on the number of threads.
        """
        width = like.shape[-1]
        if not (count and like.numel()):
            return 0, [like.new_zeros((1, width), dtype=torch.float32) for _ in range(count)]
        rows = like.numel() // width
        if self._gpu_block:
            least, most = 4, _MOST_PARTS * (self._gpu_block >> self._team_bits(width))
        else:
            least, most = max(min(rows // 16, 32), 8192 // width, 1), _MOST_PARTS
        parts = -(-rows // max(least, -(-rows // most)))
        options: dict[str, Any] = {"dtype": torch.float32, "device": like.device}
        return parts, [torch.empty(parts, width, **options) for _ in range(count)]

    def _team_bits(self, columns: int) -> int:
        """Enough threads to take these columns in one step, or else a whole block."""
        return (min(-(-columns // _GPU_PACK), self._gpu_block) - 1).bit_length()


def totals(sums: Sequence[Tensor]) -> list[Tensor]:
    return [each.sum(0) for each in sums]


def empty(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def nested(
    shape: Sequence[int], *tensors: Tensor | None, swapped: bool = False
) -> tuple[list[int], list[Tensor]]:
    """A `Nest`, then a `Strided` for each tensor, whose rows broadcast to those of `shape`.

    `swapped` exchanges the middle and inner dimensions.
    Also returns the tensors that these point to, which must be kept until the launch.
    """
    leading = (1, 1, *shape)
    middle, inner = (-2, -3) if swapped else (-3, -2)
    words, kept = [leading[middle], leading[inner]], []
    for each in tensors:
        if each is None:
            words += (0, 0, 0, 0, 0)
            continue
        each = _unit_stride(each)
        if len(shape) > 4 and each.dim() > 3:
            each = _unit_stride(each.expand(*shape[:-3], -1, -1, -1).flatten(0, -4))
        kept.append(each)
        apart = _bytes_apart(each.shape, each.stride(), each.itemsize)
        words += (each.data_ptr(), DTYPES[each.dtype], apart[-4], apart[middle], apart[inner])
    return words, kept


@functools.lru_cache(256)
def _bytes_apart(shape: torch.Size, strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    steps = zip(shape, strides, strict=True)
    return 0, 0, 0, *(0 if size == 1 else stride * itemsize for size, stride in steps)


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.size(-1) == 1 else tensor.contiguous()
