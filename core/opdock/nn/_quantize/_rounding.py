"""How a weight is rounded. The codes are symmetric, which also makes the fastest products."""

import torch
from torch import Tensor

from opdock import ops
from opdock.ops._quantized import Quantized

# Weights that are rounded at once. The CPU's stay in its cache.
_CPU_RUN, _DEVICE_RUN = 1 << 18, 1 << 24
_LEAST_SCALE = 2.0**-126


def rounded(matrix: Tensor, bits: int, group_size: int) -> Quantized:
    """The matrix is finite, and `group_size` divides its rows."""
    if bits == 8 or matrix.is_meta:
        return ops.quantize(matrix, bits, group_size)
    rows, width = matrix.shape
    codes = matrix.new_empty((rows, width // 2), dtype=torch.uint8)
    scales = matrix.new_empty((rows, width // group_size), dtype=torch.float32)
    step = max((_CPU_RUN if matrix.is_cpu else _DEVICE_RUN) // width, 1)
    for run, its_codes, its_scales in zip(
        *(x.split(step) for x in (matrix, codes, scales)), strict=True
    ):
        _to_4_bits(run.reshape(-1, group_size).float(), its_codes.view(-1), its_scales.view(-1))
    return Quantized(
        codes=codes.view(-1),
        scales=scales.view(-1),
        offsets=None,
        shape=(rows, width),
        dtype=matrix.dtype,
        bits=4,
        group_size=group_size,
    )


def _to_4_bits(groups: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Each group's largest magnitude gets the code -8, by a scale of either sign.

    `ops.quantize` leaves that code unused, which at 4 bits costs a language model dearly.
    """
    low, high = groups.amin(1), groups.amax(1)
    steps = torch.where(high > -low, high, low) / -8
    scales.copy_(torch.where(steps.abs() < _LEAST_SCALE, _LEAST_SCALE, steps))
    halves = (groups / scales[:, None]).round_().clamp_(-8, 7).to(torch.int8).view(torch.uint8)
    pairs = halves.reshape(-1, 2)
    torch.bitwise_or(pairs[:, 0] & 15, pairs[:, 1] << 4, out=codes)
