"""`torch.nn.functional.linear` on the fastest products, for plain tensors in eager mode."""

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
    x, weight, bias = _autograd.as_autocast_would(x, weight, bias)
    if any(
        each.dtype != x.dtype or not each.is_cpu for each in _tensors.tensors_in([weight, bias])
    ):
        return functional.linear(x, weight, bias)  # for its error
    rows: Tensor = _Linear.apply(x.reshape(-1, x.size(-1)), weight, bias)
    # As in torch, the result is no view: writing to one would drop the hooks that FSDP puts on it.
    return torch.ops.aten._unsafe_view.default(rows, (*x.shape[:-1], weight.size(0)))  # type: ignore[no-any-return]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.is_transposed = not weight.is_contiguous()
        with torch._C._DisableAutocast():
            return _products.multiply(x, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        is_followed = torch.is_grad_enabled() or not _tensors.is_plain(grad)
        multiply: Any = torch.mm if is_followed else _products.multiply
        grad, grad_weight = grad.contiguous(), None
        with torch._C._DisableAutocast():
            if x is not None:  # in the weight's own layout, which autograd then need not copy to
                transposed = ctx.is_transposed
                grad_weight = multiply(x.t(), grad).t() if transposed else multiply(grad.t(), x)
            grad_x = None if weight is None else multiply(grad, weight)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None
