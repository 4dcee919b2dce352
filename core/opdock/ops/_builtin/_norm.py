"""What `layer_norm` and `rms_norm` share, which is all but the centring."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.ops._builtin import _checks
from opdock.ops._builtin._blocks import (
    Gradients,
    Maybe,
    column_total,
    empty,
    result,
    totals,
    widened,
)
from opdock.ops._definition import Definition, Gradient, Kernel
from opdock.ops._examples import Draw, over_rows
from opdock.ops._first_use import is_strict
from opdock.ops._launch import Launcher


def norm(name: str, centres: bool, operations: int, **more: Any) -> Definition:
    """`operations` is the forward pass's count for one element."""
    kernel = f"opdock_{name}"

    def normalised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        x = x - x.mean(-1, keepdim=True) if centres else x
        scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
        return x * scale, scale

    def reference(
        x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, eps: float
    ) -> list[Tensor]:
        total = x if residual is None else (x + residual).contiguous()
        out = normalised(widened(total), eps)[0]
        out = out if weight is None else out * weight
        out = result(out if bias is None else out + bias, x.dtype)
        return [out] if residual is None else [out, total]

    def reference_backward(
        grad: Tensor, x: Tensor, weight: Maybe, grad_sum: Maybe, eps: float, sums: int
    ) -> list[Tensor]:
        normal, scale = normalised(widened(x), eps)
        grad = widened(grad)
        weighted = grad if weight is None else grad * weight
        inner = weighted - normal * (weighted * normal).mean(-1, keepdim=True)
        grad_x = scale * (inner - weighted.mean(-1, keepdim=True) if centres else inner)
        grad_x = result(grad_x if grad_sum is None else grad_x + grad_sum, x.dtype)
        return [grad_x, *map(column_total, (grad * normal, grad)[:sums])]

    def native(
        launch: Launcher, x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, eps: float
    ) -> list[Tensor]:
        out, total = empty(x), None
        if residual is not None:
            total = torch.empty_like(out, dtype=torch.promote_types(x.dtype, residual.dtype))
        launch.rows(kernel, eps, x, weight, bias, residual, out, total, like=x)
        return [out] if total is None else [out, total]

    def native_backward(
        launch: Launcher,
        grad: Tensor,
        x: Tensor,
        weight: Maybe,
        grad_sum: Maybe,
        eps: float,
        sums: int,
    ) -> list[Tensor]:
        grad_x = empty(x)
        parts, partial = launch.column_sums(x, sums)
        matrices = (grad, x, weight, grad_sum, grad_x, *partial, None, None)[:7]
        launch.rows(f"{kernel}_backward", eps, *matrices, like=x, parts=parts)
        return [grad_x, *totals(partial)]

    def samples(draw: Draw, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
        x, other, weight = draw(3, width), draw(3, width), draw(width)
        bias, sums = (draw(width), 2) if centres else (None, 1)
        return (x, weight, bias, other, 0.01), (other, x, weight, None, 0.01, sums)

    def plain_samples(draw: Draw, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
        x, grad, weight = draw(3, width), draw(3, width), None if is_strict() else draw(width)
        return (x, weight, None, None, 0.5), (grad, x, weight, draw(3, width), 0.5, 0)

    def flops(each: int) -> Kernel:
        """In both passes, the fourth argument is a tensor to add, or None."""
        return lambda out, *args: (each + (args[3] is not None)) * args[0].numel()

    return Definition(
        # Gives the normalised rows and, if there is a residual, the sum that they came from.
        schema=f"opdock::{name}(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, "
        "float eps) -> Tensor[]",
        check=_check,
        reference=reference,
        native=native,
        any_strides=True,
        trial=over_rows(samples, plain_samples),
        flops=flops(operations),
        gradient=Gradient(_save, _gradients),
        backward=Definition(
            # Gives the gradient of x, then as many of the weight's and the bias's as `sums` says.
            schema=f"opdock::{name}_backward(Tensor grad, Tensor x, Tensor? weight, "
            "Tensor? grad_sum, float eps, int sums) -> Tensor[]",
            check=_check_backward,
            reference=reference_backward,
            native=native_backward,
            any_strides=True,
            flops=flops(2 * operations),
        ),
        **more,
    )


def _check(x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, eps: float) -> None:
    _checks.number(eps, "eps", least=0.0)
    shape = _checks.rows(x, "x")
    columns = (shape[-1],)
    _checks.shaped(weight, "weight", x, columns)
    _checks.shaped(bias, "bias", x, columns)
    _checks.shaped(residual, "residual", x, shape)


def _check_backward(
    grad: Tensor, x: Tensor, weight: Maybe, grad_sum: Maybe, eps: float, sums: int
) -> None:
    _check(x, weight, None, grad_sum, eps)
    _checks.shaped(grad, "the gradient", x, x.shape)
    if sums not in (0, 1, 2):
        raise ValueError(f"sums must be 0, 1 or 2, not {sums}")


def _save(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    x, weight, _, residual, ctx.eps = arguments
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if residual is None else results[1], weight)


def _gradients(backward: Kernel, ctx: Any, grad: Sequence[Maybe]) -> Gradients:
    grad_sum = grad[1] if len(grad) > 1 else None
    needed = ctx.needs_input_grad
    found: list[Maybe] = [grad_sum]
    if grad[0] is not None:
        sums = 2 if needed[2] else 1 if needed[1] else 0
        found = backward(grad[0], *ctx.saved_tensors, grad_sum, ctx.eps, sums)
    grad_x, grad_weight, grad_bias = (*found, None, None)[:3]
    return (
        grad_x,
        grad_weight if needed[1] else None,
        grad_bias,
        grad_x if needed[3] else None,
        None,
    )
