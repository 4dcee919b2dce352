"""The `rotary_embedding` op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.ops._builtin import _checks
from opdock.ops._builtin._blocks import (
    Gradients,
    empty,
    result,
    widened,
)
from opdock.ops._definition import Definition, Gradient, Kernel
from opdock.ops._dispatch import register
from opdock.ops._examples import Draw, Form, over_rows
from opdock.ops._launch import Launcher

__all__ = ["rotary_embedding"]

_HEAD = 128  # in the examples


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turn pairs of elements in the last dimension of `x`, each pair by its own angle.

    Args:
        cos, sin: of shape `(..., pairs)`, where the leading dimensions broadcast to those of `x`.
            Elements past the first `2 * pairs` are copied.
        interleaved: pair element 2i with 2i + 1, as GPT-J does. By default i goes with
            i + pairs, as in GPT-NeoX and Llama.
    """
    return _run(x, cos, sin, interleaved)  # type: ignore[no-any-return]


def _check(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    *leading, width = _checks.rows(x, "x")
    shape = _checks.rows(cos, "cos")
    _checks.on_same_device(cos, "cos", x)
    _checks.on_same_device(sin, "sin", x)
    _checks.shaped(sin, "sin", x, shape)
    if 2 * shape[-1] > width:
        raise ValueError(
            f"cos has {shape[-1]} angles, but rows of {width} have only {width // 2} pairs; "
            "if it holds each angle twice, pass one copy; Hugging Face's tables also need an "
            "axis for the heads, as in cos[:, None, :, : cos.size(-1) // 2]"
        )
    _checks.broadcasts(cos, "cos", (*leading, shape[-1]))
    _checks.flag(interleaved, "interleaved")


def _reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs, cos, sin = cos.shape[-1], widened(cos), widened(sin)
    a, b, rest = _pairs(x, pairs, interleaved)
    turned = torch.stack((a * cos - b * sin, b * cos + a * sin), -1 if interleaved else -2)
    return result(torch.cat((turned.reshape(*x.shape[:-1], 2 * pairs), rest), -1), x.dtype)


def _reference_backward(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> list[Tensor]:
    return [_reference(grad, cos, -sin, interleaved)]


def _pairs(x: Tensor, count: int, interleaved: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each pair, the second, and the elements that are in no pair."""
    x, end = widened(x), 2 * count
    if interleaved:
        return x[..., 0:end:2], x[..., 1:end:2], x[..., end:]
    return x[..., :count], x[..., count:end], x[..., end:]


def _native(
    launch: Launcher, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: float = 1.0
) -> Tensor:
    out, pairs = empty(x), cos.shape[-1]
    # Attention's heads and positions are usually transposed. Reading in order matters most.
    swapped = x.dim() > 2 and x.stride(-2) > x.stride(-3)
    kernel, arguments = (
        "opdock_rotary_embedding",
        (direction, interleaved, pairs, x, cos, sin, out, out),
    )
    launch.rows(kernel, *arguments, like=out, span=pairs, swapped=swapped, members="dqqNSSSSM")
    return out


def _native_backward(launch: Launcher, *arguments: Any) -> list[Tensor]:
    return [_native(launch, *arguments, -1.0)]  # type: ignore[call-arg]


def _flops(out: Any, x: Tensor, cos: Tensor, *_: Any) -> int:
    return 6 * cos.size(-1) * math.prod(x.shape[:-1])


def _save(ctx: Any, arguments: Sequence[Any], out: Tensor) -> None:
    x, cos, sin, ctx.interleaved = arguments
    ctx.save_for_backward(cos, sin, x if cos.requires_grad or sin.requires_grad else None)


def _gradients(backward: Kernel, ctx: Any, grad: Tensor) -> Gradients:
    cos, sin, x = ctx.saved_tensors
    (grad_x,) = backward(grad, cos, sin, ctx.interleaved)
    if x is None:
        return grad_x, None, None, None
    (a, b, _), (u, v, _) = (_pairs(each, cos.shape[-1], ctx.interleaved) for each in (x, grad))
    grad_cos, grad_sin = u * a + v * b, v * a - u * b
    return grad_x, grad_cos.sum_to_size(cos.shape), grad_sin.sum_to_size(sin.shape), None


def _samples(draw: Draw, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
    x, cos, sin = draw(2, 3, width), draw(3, width // 2), draw(3, width // 2)
    return (x, cos, sin, False), (x, cos, sin, True)


def _in_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def _interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def _arguments(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    """Heads come before positions, as a transposed view, which is how attention has them."""
    angles = draw(rows, _HEAD // 2)
    return [draw(1, rows, width // _HEAD, _HEAD).transpose(1, 2)], [angles.cos(), angles.sin()]


_FORMS = (
    Form("", rotary_embedding, _in_halves, _arguments, reads=2),
    Form(
        "interleaved",
        lambda x, cos, sin: rotary_embedding(x, cos, sin, interleaved=True),
        _interleaved,
        _arguments,
        reads=2,
    ),
)


OP = Definition(
    schema="opdock::rotary_embedding(Tensor x, Tensor cos, Tensor sin, bool interleaved) -> Tensor",
    function=rotary_embedding,
    check=_check,
    reference=_reference,
    native=_native,
    any_strides=True,
    trial=over_rows(_samples),
    examples=_FORMS,
    flops=_flops,
    gradient=Gradient(_save, _gradients),
    backward=Definition(
        schema="opdock::rotary_embedding_backward(Tensor grad, Tensor cos, Tensor sin, "
        "bool interleaved) -> Tensor[]",
        check=_check,
        reference=_reference_backward,
        native=_native_backward,
        any_strides=True,
        flops=_flops,
    ),
)
_run = register(OP).run
