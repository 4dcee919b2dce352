"""The `scaled_masked_softmax` op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.ops._builtin import _checks
from opdock.ops._builtin._blocks import (
    Gradients,
    Maybe,
    empty,
    result,
    widened,
)
from opdock.ops._definition import Definition, Gradient, Kernel
from opdock.ops._dispatch import register
from opdock.ops._examples import Draw, Form, over_rows
from opdock.ops._launch import Launcher

__all__ = ["scaled_masked_softmax"]

_SCALE = 0.125  # in the examples


def scaled_masked_softmax(
    x: Tensor, mask: Tensor | None = None, scale: float = 1.0, *, causal: bool = False
) -> Tensor:
    """Return the softmax of `x * scale` over the last dimension. A fully masked row gives zeros.

    Args:
        mask: broadcasts to `x`. A bool mask is True where a key is left out, as for `masked_fill`.
            A floating-point mask is added after the scaling.
        causal: also leave out the keys after each query. The last query sees the last key.
    """
    return _run(x, mask, _checks.number(scale, "scale"), causal)  # type: ignore[no-any-return]


def _check(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> None:
    shape = _checks.rows(x, "x")
    if mask is not None:
        _checks.on_same_device(mask, "mask", x, may_be_bool=True)
        _checks.broadcasts(mask, "mask", shape)
    if _checks.flag(causal, "causal") and len(shape) < 2:
        raise ValueError(f"causal needs x of shape (..., queries, keys), not {tuple(shape)}")


def _check_backward(grad: Tensor, out: Tensor, scale: float) -> None:
    _checks.shaped(grad, "the gradient", out, _checks.rows(out, "the result"))


def _reference(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = widened(x) * scale
    if mask is not None:
        is_bool = mask.dtype == torch.bool
        scores = scores.masked_fill(mask, -math.inf) if is_bool else scores + mask
    if causal:
        queries, keys = x.shape[-2:]
        # Not `triu`, whose diagonal would make torch 2.6 compile again for every length.
        last_seen = torch.arange(keys - queries, keys, device=x.device)
        later = torch.arange(keys, device=x.device) > last_seen.unsqueeze(-1)
        scores = scores.masked_fill(later, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    return result(scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0), x.dtype)


def _reference_backward(grad: Tensor, out: Tensor, scale: float) -> list[Tensor]:
    grad = widened(grad)
    return [result((grad - (grad * out).sum(-1, keepdim=True)) * out * scale, out.dtype)]


def _native(launch: Launcher, x: Tensor, mask: Maybe, scale: float, causal: bool) -> Tensor:
    out = empty(x)
    if mask is not None and mask.shape[-1:] != x.shape[-1:]:
        mask = mask.expand(*mask.shape[:-1], x.shape[-1])
    kernel = "opdock_scaled_masked_softmax"
    launch.rows(kernel, scale, causal, mask, x, out, like=x, members="dqNSMM")
    return out


def _native_backward(launch: Launcher, grad: Tensor, out: Tensor, scale: float) -> list[Tensor]:
    grad_x = empty(out)
    launch.rows("opdock_scaled_masked_softmax_backward", scale, grad, out, grad_x, like=out)
    return [grad_x]


def _flops(out: Tensor, x: Tensor, mask: Maybe, *_: Any) -> int:
    """Scale, maximum, subtract, exponential, sum and divide; and add, for such a mask."""
    return (6 + (mask is not None and mask.is_floating_point())) * x.numel()


def _save(ctx: Any, arguments: Sequence[Any], out: Tensor) -> None:
    _, mask, ctx.scale, _ = arguments
    ctx.mask_shape = None if mask is None else mask.shape
    ctx.save_for_backward(out)


def _gradients(backward: Kernel, ctx: Any, grad: Tensor) -> Gradients:
    tensors = grad, *ctx.saved_tensors
    if not ctx.needs_input_grad[1]:
        return backward(*tensors, ctx.scale)[0], None, None, None
    (unscaled,) = backward(*tensors, 1.0)
    return unscaled * ctx.scale, widened(unscaled).sum_to_size(ctx.mask_shape), None, None


def _samples(draw: Draw, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
    x = draw(3, width)
    return (x, draw(1, width), 0.5, True), (x, draw(3, width, positive=True), 0.5)


def _torchs(x: Tensor, mask: Tensor) -> Tensor:
    return (x * _SCALE).masked_fill_(mask, -torch.inf).softmax(-1)


def _padded(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    """Two sequences of four heads, with a sixth of their keys left out."""
    return [draw(2, 4, rows // 8, width)], [draw(2, 1, 1, width) > 1]


def _causal(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    queries = min(rows, width)
    x = draw(rows // queries, queries, width)
    return [x], [x.new_ones((queries, width), dtype=torch.bool).triu(width - queries + 1)]


_FORMS = (
    Form("", lambda x, mask: scaled_masked_softmax(x, mask, _SCALE), _torchs, _padded),
    Form(
        "causal",
        lambda x, _: scaled_masked_softmax(x, scale=_SCALE, causal=True),
        _torchs,
        _causal,
        reads=1.5,
    ),
)


OP = Definition(
    schema="opdock::scaled_masked_softmax(Tensor x, Tensor? mask, float scale, bool causal) "
    "-> Tensor",
    function=scaled_masked_softmax,
    check=_check,
    reference=_reference,
    native=_native,
    any_strides=True,
    trial=over_rows(_samples),
    examples=_FORMS,
    flops=_flops,
    gradient=Gradient(_save, _gradients),
    backward=Definition(
        schema="opdock::scaled_masked_softmax_backward(Tensor grad, Tensor out, float scale) "
        "-> Tensor[]",
        check=_check_backward,
        reference=_reference_backward,
        native=_native_backward,
        any_strides=True,
        flops=lambda out, grad, *_: 5 * grad.numel(),
    ),
)
_run = register(OP).run
