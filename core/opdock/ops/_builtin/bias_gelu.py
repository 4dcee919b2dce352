"""The `bias_gelu` op."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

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
from opdock.ops._dispatch import register
from opdock.ops._examples import Draw, Form, over_rows
from opdock.ops._launch import Launcher

__all__ = ["bias_gelu"]

_KERNELS = {"none": "opdock_bias_gelu", "tanh": "opdock_bias_gelu_tanh"}


def bias_gelu(
    x: Tensor, bias: Tensor | None = None, *, approximate: Literal["none", "tanh"] = "none"
) -> Tensor:
    """Return `gelu(x + bias)`, where `bias` has the size of the last dimension."""
    return _run(x, bias, approximate)  # type: ignore[no-any-return]


def _check(x: Tensor, bias: Tensor | None, approximate: str) -> None:
    _checks.shaped(bias, "bias", x, (_checks.rows(x, "x")[-1],))
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")


def _check_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, approximate: str, sums: bool
) -> None:
    _check(x, bias, approximate)
    _checks.shaped(grad, "the gradient", x, x.shape)


def _reference(x: Tensor, bias: Tensor | None, approximate: str) -> Tensor:
    inner = _biased(x, bias)
    out = functional.gelu(inner, approximate=approximate)
    # With AVX-512, torch's exact gelu of infinity is NaN.
    return result(torch.where(inner == math.inf, inner, out), x.dtype)


def _in_torch(x: Tensor, bias: Tensor | None, approximate: str) -> Tensor:
    return result(functional.gelu(_biased(x, bias), approximate=approximate), x.dtype)


def _reference_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, approximate: str, sums: bool
) -> list[Tensor]:
    inner = _biased(x, bias)
    grad = torch.ops.aten.gelu_backward(grad.to(inner.dtype), inner, approximate=approximate)
    return [result(grad, x.dtype), *([column_total(grad)] if sums else [])]


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return widened(x) if bias is None else widened(x) + bias


def _native(launch: Launcher, x: Tensor, bias: Maybe, approximate: str) -> Tensor:
    out = empty(x)
    launch.rows(_KERNELS[approximate], x, bias, out, like=x)
    return out


def _native_backward(
    launch: Launcher, grad: Tensor, x: Tensor, bias: Maybe, approximate: str, sums: bool
) -> list[Tensor]:
    grad_x = empty(x)
    parts, partial = launch.column_sums(x, sums)
    matrices = (grad, x, bias, grad_x, partial[0] if sums else None)
    launch.rows(f"{_KERNELS[approximate]}_backward", *matrices, like=x, parts=parts)
    return [grad_x, *totals(partial)]


def _save(ctx: Any, arguments: Sequence[Any], out: Tensor) -> None:
    x, bias, ctx.approximate = arguments
    ctx.save_for_backward(x, bias)


def _gradients(backward: Kernel, ctx: Any, grad: Tensor) -> Gradients:
    found = backward(grad, *ctx.saved_tensors, ctx.approximate, ctx.needs_input_grad[1])
    return (*found, None, None)[:3]


def _samples(draw: Draw, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
    x, bias = draw(3, width), draw(width)
    return (x, bias, "none"), (draw(3, width), x, bias, "tanh", True)


def _arguments(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    return [draw(rows, width), draw(width)], []


_FORMS = (
    Form("", bias_gelu, lambda x, bias: functional.gelu(x + bias), _arguments),
    Form(
        "tanh",
        lambda x, bias: bias_gelu(x, bias, approximate="tanh"),
        lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
        _arguments,
    ),
)


OP = Definition(
    schema="opdock::bias_gelu(Tensor x, Tensor? bias, str approximate) -> Tensor",
    function=bias_gelu,
    check=_check,
    reference=_reference,
    native=_native,
    any_strides=True,
    small=1 << 15,
    in_torch=_in_torch,
    trial=over_rows(_samples),
    examples=_FORMS,
    flops=lambda out, x, bias, _: (1 + (bias is not None)) * x.numel(),
    gradient=Gradient(_save, _gradients),
    backward=Definition(
        # Gives the gradient of x, and with `sums` that of the bias.
        schema="opdock::bias_gelu_backward(Tensor grad, Tensor x, Tensor? bias, str approximate, "
        "bool sums) -> Tensor[]",
        check=_check_backward,
        reference=_reference_backward,
        native=_native_backward,
        any_strides=True,
        flops=lambda out, grad, x, bias, _, sums: (1 + (bias is not None) + sums) * x.numel(),
    ),
)
_run = register(OP).run
