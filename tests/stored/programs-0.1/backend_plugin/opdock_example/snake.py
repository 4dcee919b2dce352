"""The snake activation, x + sin(ax)^2 / a, in one pass over memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import opdock

from . import SNAKE


def reference(x: Tensor, alpha: float) -> Tensor:
    return x + torch.sin(alpha * x).square() / alpha


def native(launch: Callable[..., None], x: Tensor, alpha: float) -> Tensor:
    out = torch.empty_like(x)
    launch("snake", x, out, alpha, size=x.numel())
    return out


def examples(device: torch.device) -> Iterator[tuple[Tensor, float]]:
    for size in (7, 100_003):
        yield torch.randn(size, device=device), 0.5


snake = opdock.Op(
    "example::snake(Tensor x, float alpha=1.0) -> Tensor",
    reference=reference,
    native=native,
    # opdock_kernels gives it to this backend. A plain call on CPU tensors goes to the cpu backend.
    sources={"cpu": SNAKE},
    examples=examples,
)
