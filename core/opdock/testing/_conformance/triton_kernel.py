"""The least Triton kernel. Triton reads a kernel's source, so it has a file of its own."""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, target, size: tl.constexpr):
    places = tl.arange(0, size)
    tl.store(target + places, 2 * tl.load(source + places))


def doubled(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    _double[(1,)](x, result, x.numel())
    return result
