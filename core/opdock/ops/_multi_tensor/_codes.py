"""Adam's moments in 8 bits each, in torch. csrc/common/coded_moments.h does the same.

docs/optimizers.md gives the format. All zeros stand for moments of zero, and coding decoded moments
again gives the very same values.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opdock.ops import _rounding

FORMAT = 1
BLOCK = 256
ROW_BYTES = BLOCK + 8

_ROOT_STEPS, _MEAN_STEPS, _MEAN_ZERO = 254, 127, 128
_LEAST_ROOT = 0x20000000  # the bits of 2^-63
_WIDEST_STEP = 792624
_HALF = 1 << 15
_NOISE_STRIDE = 0xC13F91E1
_BLOCKS_AT_ONCE = 4096  # so that temporaries stay small


def is_coded(state: object) -> bool:
    return (
        isinstance(state, Tensor) and state.dtype == torch.uint8 and state.shape[1:] == (ROW_BYTES,)
    )


def shape_for(elements: int) -> tuple[int, int]:
    return -(-elements // BLOCK), ROW_BYTES


def zeros_for(param: Tensor) -> Tensor:
    return param.new_zeros(shape_for(param.numel()), dtype=torch.uint8)


def decode(codes: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
    """The first and second moments, in fp32."""
    moments = [codes[0].new_empty(tuple(shape), dtype=torch.float32) for _ in codes]
    for blocks, elements in _pieces(len(codes[0])):
        means, roots = (each[blocks] for each in codes)
        root_codes = roots[:, :BLOCK].int()
        unit = _unit(root_codes, *_words(roots).chunk(2, dim=1))
        step = _words(means).view(torch.float32)[:, :1]
        root = unit.masked_fill(root_codes == 0, 0)
        values = (means[:, :BLOCK].float() - _MEAN_ZERO) * step * unit, root * root
        for moment, value in zip(moments, values, strict=True):
            piece = moment.view(-1)[elements]
            piece.copy_(value.reshape(-1)[: len(piece)])
    return moments


def encode(moments: Sequence[Tensor], place: int = 0, step: int | None = None) -> list[Tensor]:
    """Rounds to the nearest; or, given the number of a step, as the kernels do in that step."""
    codes = [zeros_for(each) for each in moments]
    flat = [each.detach().reshape(-1) for each in moments]
    for blocks, elements in _pieces(len(codes[0])):
        mean, square = (_in_blocks(each[elements]) for each in flat)
        if step is None:
            for_root = for_mean = torch.full_like(mean, _HALF, dtype=torch.int32)
        else:
            for_root, for_mean = _noise(mean, elements.start, place, step)
        root = square.sqrt().abs()
        is_nonfinite_or_huge = ~(root < 2.0**63)
        unit = _encode_roots(root.masked_fill(is_nonfinite_or_huge, 0), for_root, codes[1][blocks])
        _encode_ratios(mean.masked_fill(is_nonfinite_or_huge, 0) / unit, for_mean, codes[0][blocks])
    return codes


def has_possible_scales(codes: Sequence[Tensor]) -> bool:
    """Whether a step or `encode` could have written them."""
    means, roots = map(_words, codes)
    least, step = roots.unbind(1)
    is_possible = (means[:, 0] >= 0) & means.view(torch.float32)[:, 0].isfinite()
    is_possible &= (least == 0) | ((least >= _LEAST_ROOT) & (least < 3 * _LEAST_ROOT))
    return bool((is_possible & (step >= 0) & (step <= _WIDEST_STEP)).all())


def _pieces(blocks: int) -> Iterator[tuple[slice, slice]]:
    for first in range(0, blocks, _BLOCKS_AT_ONCE):
        last = first + _BLOCKS_AT_ONCE
        yield slice(first, last), slice(first * BLOCK, last * BLOCK)


def _in_blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)


def _words(codes: Tensor) -> Tensor:
    return codes[:, BLOCK:].clone(memory_format=torch.contiguous_format).view(torch.int32)


def _unit(root_codes: Tensor, least: Tensor, step: Tensor) -> Tensor:
    return (least + (root_codes - 1) * step).view(torch.float32)


def _noise(like: Tensor, first: int, place: int, step: int) -> tuple[Tensor, Tensor]:
    """16 bits for each root, and 16 for each mean."""
    elements = torch.arange(first, first + like.numel(), device=like.device).view(like.shape)
    turn = (step * 0x9E3779B9 & 0xFFFF0000) | (step * 0x6A09E667 >> 16 & 0xFFFF)
    bits = _rounding.noise_key(place, 0) + turn + elements * _NOISE_STRIDE
    return (bits >> 16 & 0xFFFF).int(), (bits & 0xFFFF).int()


def _rounded(values: Tensor, greatest: Tensor, steps: int, random: Tensor) -> Tensor:
    """The noise keeps clear of the ends of its range, so the greatest value always gets `steps`."""
    positions = values * (torch.full_like(greatest, steps << 16) / greatest)
    return (positions.nan_to_num(0.0).int() + (random & 0xFFFC | 2)) >> 16


def _encode_roots(root: Tensor, random: Tensor, out: Tensor) -> Tensor:
    """Fill `out`, and return the units for the means."""
    level = root.view(torch.int32) - _LEAST_ROOT
    is_zero = level < 0
    high = level.amax(1, keepdim=True).clamp(min=0)
    low = torch.where(is_zero, high, level).amin(1, keepdim=True)
    low = low.maximum(high - _ROOT_STEPS * _WIDEST_STEP)
    least = low + _LEAST_ROOT
    step = (high - low + (random[:, :1] * _ROOT_STEPS >> 16)) // _ROOT_STEPS
    above, span = (level - low).clamp(min=0).float(), (high - low).clamp(min=1).float()
    codes = (_rounded(above, span, _ROOT_STEPS, random) + 1).masked_fill(is_zero, 0)
    out[:, :BLOCK], out[:, BLOCK:] = codes, torch.cat([least, step], 1).view(torch.uint8)
    return _unit(codes, least, step)


def _encode_ratios(ratio: Tensor, random: Tensor, out: Tensor) -> None:
    most = ratio.abs().amax(1, keepdim=True)
    counts = (most >= 2.0**-40) & (most < 2.0**126)
    step = (((most * (1 / _MEAN_STEPS)).view(torch.int32) + 0x80) & ~0xFF) * counts
    most = most.masked_fill(~counts, torch.inf)
    out[:, :BLOCK] = _rounded(ratio, most, _MEAN_STEPS, random) + _MEAN_ZERO
    out[:, BLOCK:] = torch.cat([step, torch.zeros_like(step)], 1).view(torch.uint8)
