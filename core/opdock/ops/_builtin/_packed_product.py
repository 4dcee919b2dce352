"""A packed matrix, and products with it that unpack one tile at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opdock.ops import _products
from opdock.ops._builtin._blocks import Maybe
from opdock.ops._builtin.dequantize import unpack
from opdock.ops._quantized_format import code_bytes, group_count

_BLOCK = 32  # kBlockCodes in csrc/common/packed_matrix.h
# Elements of a tile. The CPU's stays in the cache; a GPU needs more to keep all its cores busy.
_CPU_TILE, _GPU_TILE = 1 << 20, 1 << 25
_LEAST_TILE_ROWS = 512  # with fewer, a dense product spends too long on rearranging its input


def is_direct(columns: int, group_size: int) -> bool:
    """Whether the kernels' quantized_product.h can read a matrix that is not empty."""
    return not (columns % _BLOCK or group_size % _BLOCK)


class Packed(NamedTuple):
    codes: Tensor
    scales: Tensor
    offsets: Maybe
    shape: tuple[int, ...]
    bits: int
    group_size: int

    def tiles(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows, and their values. The matrix is not empty."""
        (rows, columns), size = self.shape, self.group_size
        most = max(_CPU_TILE if self.codes.is_cpu else _GPU_TILE, size) // columns
        count = -(-rows // max(most, _LEAST_TILE_ROWS))
        step = -(-rows // (64 * count)) * 64
        for first in range(0, rows, step):
            last = min(first + step, rows)
            yield slice(first, last), self._rows(first, last, dtype)

    def _rows(self, first: int, last: int, dtype: torch.dtype) -> Tensor:
        codes, scales, offsets, (rows, columns), bits, size = self
        if last - first == rows:
            return unpack(codes, scales, offsets, (rows, columns), dtype, bits, size)
        # Groups may cross rows, so whole groups are unpacked, and the rows are cut from them.
        groups = slice(first * columns // size, group_count(last * columns, size))
        begin, end = groups.start * size, min(groups.stop * size, rows * columns)
        codes = codes[code_bytes(begin, bits) : code_bytes(end, bits)]
        offsets = None if offsets is None else offsets[groups]
        flat = unpack(codes, scales[groups], offsets, (end - begin,), dtype, bits, size)
        return flat[first * columns - begin : last * columns - begin].view(-1, columns)


def by_tiles(x: Tensor, weight: Packed, bias: Maybe) -> Tensor:
    """`x @ weight.T + bias` for a matrix `x`, in its dtype or a wider one."""
    x = x.to(_products.working_dtype(x, weight.shape[0], "forward"))
    bias = None if bias is None else bias.to(x.dtype)
    out = None
    for rows, tile in weight.tiles(x.dtype):
        if len(tile) == weight.shape[0]:
            return _products.multiply(x, tile.t(), bias)
        if out is None:
            out = x.new_empty(len(x), weight.shape[0])
        if bias is not None:
            out[:, rows] = bias[rows]
        _products.multiply_into(out[:, rows], x, tile.t(), adds=bias is not None)
        del tile  # so that the next one gets its memory, which is in the cache
    assert out is not None
    return out


def transposed_by_tiles(grad: Tensor, weight: Packed) -> Tensor:
    """`grad @ weight` for a matrix `grad`, in its dtype or a wider one."""
    grad = grad.to(_products.working_dtype(grad, weight.shape[1], "input's gradient"))
    total = None
    for rows, tile in weight.tiles(grad.dtype):
        if total is None:
            total = _products.multiply(grad[:, rows], tile)
        else:
            total = total.float()  # 16 bits would round the sum at every tile
            _products.multiply_into(total, grad[:, rows], tile, adds=True)
        del tile
    assert total is not None
    return total
