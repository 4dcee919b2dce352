"""The `quantized_linear` op: a linear layer whose weight stays packed."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opdock.ops import _autograd, _tensors
from opdock.ops import _quantized_format as _format
from opdock.ops._builtin import _checks, _quantizer
from opdock.ops._builtin._blocks import Gradients, Maybe, column_total, result, widened
from opdock.ops._builtin._packed_product import Packed, by_tiles, is_direct, transposed_by_tiles
from opdock.ops._definition import Definition, Gradient, Kernel
from opdock.ops._dispatch import register
from opdock.ops._examples import (
    Case,
    Draw,
    Rivals,
    both_passes,
    differentiated,
    name_of,
    require_close,
    values,
)
from opdock.ops._launch import Launcher
from opdock.ops._quantized import Quantized

__all__ = ["quantized_linear"]

_WEIGHT = (
    "Tensor codes, Tensor scales, Tensor? offsets, SymInt[] shape, int bits, SymInt group_size"
)
_DTYPES = frozenset({*_tensors.NATIVE_DTYPES, torch.uint8})
# With more rows than these, unpacking costs less than a dense product gains.
_MOST_CPU_ROWS, _MOST_GPU_ROWS = 16, 8
_STACK_FLOATS = 8192  # kStackFloats in csrc/cpu/quantized_linear.cpp
_TEAM = 32  # kTeam in csrc/gpu/quantized_product.h
_CHECKED_COLUMNS = 1120  # longer than a team's step, and groups of 64 cross such rows


def quantized_linear(x: Tensor, quantized: Quantized, bias: Tensor | None = None) -> Tensor:
    """Return `linear(x, dequantize(quantized), bias)`, without unpacking all of a large weight.

    Args:
        x: of shape `(..., in)`. The result has its dtype, or autocast's.
        quantized: of shape `(out, in)`. It gets no gradient; `x` and `bias` do.
        bias: of shape `(out,)`, in any floating-point dtype.
    """
    q = quantized
    if not isinstance(q, Quantized):
        raise TypeError(
            f"quantized_linear takes the Quantized that quantize returns, not {type(q).__name__}; "
            "quantize the weight first, or use torch's linear"
        )
    if q.version != _format.VERSION:
        _format.check_version(q.version)
    if isinstance(x, Tensor) and (not x.is_cpu or torch.is_autocast_enabled("cpu")):
        (x,) = _autograd.as_autocast_would(x)
    return _run(x, q.codes, q.scales, q.offsets, q.shape, q.bits, q.group_size, bias)  # type: ignore[no-any-return]


def _check_product(x: Tensor, name: str, axis: int, weight: Sequence[Any]) -> None:
    """`x` is multiplied along that axis of the weight."""
    codes, scales, offsets, shape, bits, group_size = weight
    width = _checks.rows(x, name)[-1]
    _format.check_parts(codes, scales, offsets, shape, torch.float32, bits, group_size)
    if len(shape) != 2:
        raise ValueError(
            f"the quantized weight must have shape (out, in), not {tuple(shape)}; "
            "reshape it before quantizing"
        )
    if width != shape[axis]:
        raise ValueError(
            f"{name} must have shape (..., {shape[axis]}) for a weight of shape {tuple(shape)}, "
            f"not {tuple(x.shape)}; a weight is quantized as (out, in)"
        )
    if codes.device != x.device:
        raise ValueError(
            f"the quantized weight is on {codes.device}, but {name} is on {x.device}; "
            "move it with its to()"
        )


def _check(x: Tensor, *arguments: Any) -> None:
    *weight, bias = arguments
    _check_product(x, "x", 1, weight)
    _checks.shaped(bias, "bias", x, (weight[3][0],))


def _check_backward(grad: Tensor, *weight: Any) -> None:
    _check_product(grad, "the gradient", 0, weight)


def _unpacked(weight: Sequence[Any], dtype: torch.dtype) -> Tensor:
    codes, scales, offsets, shape, bits, size = weight
    if not codes.numel():
        return torch.empty(shape, dtype=dtype, device=codes.device)
    offsets = None if offsets is None else offsets.detach()
    return _quantizer.dequantize(codes, scales.detach(), offsets, shape, dtype, bits, size)


def _reference(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Maybe,
    shape: tuple[int, ...],
    bits: int,
    group_size: int,
    bias: Maybe,
) -> Tensor:
    wide = widened(x)
    weight = _unpacked((codes, scales, offsets, shape, bits, group_size), wide.dtype)
    bias = None if bias is None else bias.to(wide.dtype)
    return result(functional.linear(wide, weight, bias), x.dtype)


def _reference_backward(
    grad: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Maybe,
    shape: tuple[int, ...],
    bits: int,
    group_size: int,
) -> Tensor:
    wide = widened(grad)
    weight = _unpacked((codes, scales, offsets, shape, bits, group_size), wide.dtype)
    return result(wide @ weight, grad.dtype)


def _native(
    launch: Launcher,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Maybe,
    shape: tuple[int, ...],
    bits: int,
    group_size: int,
    bias: Maybe,
) -> Any:
    (rows, columns), count = shape, x.numel()
    if not (count and rows):
        return NotImplemented
    inputs, scratch = count // columns, None
    if is_cpu := x.is_cpu:
        is_few = inputs <= _MOST_CPU_ROWS
    else:
        is_few = inputs <= _MOST_GPU_ROWS and not (x.data_ptr() | codes.data_ptr()) % 16
    if not (is_few and is_direct(columns, group_size)):
        weight = Packed(codes, scales, offsets, shape, bits, group_size)
        return _shaped_as(x, by_tiles(x.view(inputs, columns), weight, bias))
    if is_cpu and count > _STACK_FLOATS:
        scratch = x.new_empty(count, dtype=torch.float32)
    out, dtype = x.new_empty((*x.shape[:-1], rows)), x.dtype
    launch(
        "opdock_quantized_linear",
        *(x, codes, scales, offsets, bias, out, scratch, inputs, rows, columns, bits, group_size),
        *(dtype, dtype if bias is None else bias.dtype),
        size=rows * (columns if is_cpu else _TEAM),
    )
    return out


def _native_backward(launch: Launcher, grad: Tensor, *arguments: Any) -> Any:
    weight = Packed(*arguments)
    if not (grad.numel() and weight.codes.numel()):
        return _reference_backward(grad, *weight)
    return _shaped_as(grad, transposed_by_tiles(grad.view(-1, weight.shape[0]), weight))


def _shaped_as(x: Tensor, rows: Tensor) -> Any:
    """As in torch, the result is no view: autograd would forbid writing to one."""
    shape = *x.shape[:-1], rows.size(1)
    return torch.ops.aten._unsafe_view.default(result(rows, x.dtype), shape)


def _fake(axis: int, x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], arguments[3][axis]))


def _save(ctx: Any, arguments: Sequence[Any], out: Tensor) -> None:
    _, codes, scales, offsets, shape, bits, group_size, bias = arguments
    ctx.layout, ctx.bias_dtype = (tuple(shape), bits, group_size), getattr(bias, "dtype", None)
    ctx.save_for_backward(codes, scales, offsets)


def _gradients(backward: Kernel, ctx: Any, grad: Tensor) -> Gradients:
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = backward(grad, *ctx.saved_tensors, *ctx.layout)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[7]:
        grad_bias = column_total(widened(grad)).to(ctx.bias_dtype)
    return grad_x, None, None, None, None, None, None, grad_bias


def _macs(out: Tensor, x: Tensor, *_: Any) -> int:
    return int(out.numel() * x.size(-1))


def _packed(weight: Tensor, bits: int, symmetric: bool) -> Packed:
    """By the reference, on the CPU, so that every device gets the same codes."""
    parts = _quantizer.quantize(weight.cpu(), bits, 64, symmetric, None)
    codes, scales, offsets = (each.to(weight.device) for each in parts)
    return Packed(codes, scales, None if symmetric else offsets, tuple(weight.shape), bits, 64)


def _samples(draw: Draw) -> tuple[Sequence[Any], Sequence[Any]]:
    """Each dtype gets another kind of weight."""
    x, dense = draw(5, _CHECKED_COLUMNS), draw(11, _CHECKED_COLUMNS)
    weight = _packed(dense, 8 if x.dtype == torch.float32 else 4, x.dtype != torch.bfloat16)
    return (x, *weight, draw(11)), (draw(5, 11), *weight)


def _cases(device: torch.device, elements: int) -> Iterator[Case]:
    """One row is bound by memory, and a hundred by the dense product."""
    side = max(math.isqrt(elements // 4) // 64, 1) * 64
    for inputs, dtype, bits, symmetric in (
        (1, torch.float32, 8, True),
        (1, torch.bfloat16, 4, False),
        (7, torch.float16, 4, True),
        (100, torch.float32, 8, False),
    ):
        title = f"{inputs} x {side} x {side} {name_of(dtype)}, {bits} bits"
        setting = inputs, dtype, bits, symmetric, device
        yield Case(
            title + ("" if symmetric else ", asymmetric"),
            partial(_check_case, *setting),
            partial(_rivals, side, *setting),
        )


def _check_case(
    inputs: int, dtype: torch.dtype, bits: int, symmetric: bool, device: torch.device
) -> None:
    x, bias = values((inputs, _CHECKED_COLUMNS), dtype, device, 0), values((77,), dtype, device, 1)
    dense = values((77, _CHECKED_COLUMNS), dtype, device, 2)
    weight = _packed(dense, bits, symmetric)
    exact = _unpacked(_packed(dense.cpu(), bits, symmetric), torch.float64)
    ours = differentiated(lambda x, bias: _run(x, *weight, bias), (x, bias))
    wanted = differentiated(
        lambda x, bias: functional.linear(x, exact, bias), (x.cpu().double(), bias.cpu().double())
    )
    for found, right in zip(_tensors.tensors_in(ours), _tensors.tensors_in(wanted), strict=True):
        size = 8 * float(right.detach().abs().max())  # sums cancel
        require_close(OP.name, found.detach().cpu().double() / size, right.detach() / size, dtype)


def _rivals(
    side: int, inputs: int, dtype: torch.dtype, bits: int, symmetric: bool, device: torch.device
) -> Rivals:
    x, dense = values((inputs, side), dtype, device, 0), values((side, side), dtype, device, 1)
    weight = _packed(dense, bits, symmetric)
    read = x.nbytes + sum(each.nbytes for each in _tensors.tensors_in(weight))
    return Rivals(
        partial(_run, x, *weight, None), partial(functional.linear, x, dense), read, x.nbytes
    )


OP = Definition(
    schema=f"opdock::quantized_linear(Tensor x, {_WEIGHT}, Tensor? bias) -> Tensor",
    function=quantized_linear,
    check=_check,
    reference=_reference,
    native=_native,
    fake=partial(_fake, 0),
    dtypes=_DTYPES,
    trial=both_passes(_samples),
    examples=[_cases],
    flops=lambda *_: 0,  # as for torch, a bias that is part of the product adds nothing
    macs=_macs,
    gradient=Gradient(_save, _gradients),
    backward=Definition(
        # Gives the gradient of x.
        schema=f"opdock::quantized_linear_backward(Tensor grad, {_WEIGHT}) -> Tensor",
        check=_check_backward,
        reference=_reference_backward,
        native=_native_backward,
        fake=partial(_fake, 1),
        dtypes=_DTYPES,
        flops=lambda *_: 0,
        macs=_macs,
    ),
)
_run = register(OP).run
