"""`torch.nn.functional.linear` on the fastest products, in eager mode.

Its tensors are plain, on one device, and of one dtype unless autocast is on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opdock.ops import _autograd, _products, _tensors


def may_gain(x: Any) -> bool:
    """A quick test, for callers that would rather not gather the other arguments."""
    is_rows = type(x) in _tensors.ORDINARY_TYPES and x.is_cpu and x.dim() > 1 and not x.is_nested
    return is_rows and x.numel() >= _products.LEAST_ROWS * x.size(-1) > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """No dispatch mode changes its route, so a checkpoint's two passes save the same tensors."""
    if not may_gain(x) or x.numel() * weight.size(0) < _products.LEAST_MACS:
        return functional.linear(x, weight, bias)
    if _products.is_all_torch(_autograd.autocast_dtype(x) or x.dtype):
        return functional.linear(x, weight, bias)
    return _apply(x, weight, bias, None, ())


def linear_of(
    make: Callable[..., Tensor], sources: Sequence[Tensor], weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The layer's input is `make(*sources)`, which the backward pass makes again."""
    x = make(*sources)
    if not (weight.requires_grad and x.requires_grad and x.numel()):
        return linear(x, weight, bias)
    return _apply(x, weight, bias, make, sources)


def _apply(
    x: Tensor, weight: Tensor, bias: Tensor | None, make: Any, sources: Sequence[Tensor]
) -> Tensor:
    x, weight, bias = _autograd.as_autocast_would(x, weight, bias)
    rows = _Linear.apply(x.reshape(-1, x.size(-1)), weight, bias, make, *sources)
    # As in torch, the result is no view: writing to one would drop the hooks that FSDP puts on it.
    result: Tensor = torch.ops.aten._unsafe_view.default(rows, (*x.shape[:-1], weight.size(0)))
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, make: Any, *sources: Tensor
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(weight if needs_x else None, *(sources or [x] * needs_weight))
        ctx.make, ctx.is_transposed = make, not weight.is_contiguous()
        with torch._C._DisableAutocast():
            return _products.multiply(x, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        needs_plain_torch = torch.is_grad_enabled() or not _tensors.is_plain(grad)
        multiply: Any = torch.mm if needs_plain_torch else _products.multiply
        grad, grad_weight = grad.contiguous(), None
        with torch._C._DisableAutocast():
            if saved:
                x = ctx.make(*saved).to(grad.dtype).view(len(grad), -1) if ctx.make else saved[0]
                # In the weight's own layout, which autograd then need not copy to.
                grad_weight = (
                    multiply(x.t(), grad).t() if ctx.is_transposed else multiply(grad.t(), x)
                )
                del x
            grad_x = None if weight is None else multiply(grad, weight)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, *[None] * (len(ctx.needs_input_grad) - 3)
