"""The `linear_cross_entropy` op.

For a sum or a mean, the forward pass also works out the gradients while it has the logits. So the
backward pass only scales them, and no product is computed twice.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from opdock.ops import _autograd, _tensors
from opdock.ops._builtin import _checks
from opdock.ops._builtin._blocks import Gradients, Maybe, widened
from opdock.ops._builtin._chunked_loss import (
    LossArguments,
    in_chunks,
    whole_gradients,
    whole_losses,
)
from opdock.ops._definition import Definition, Gradient, Kernel
from opdock.ops._dispatch import is_traced, register
from opdock.ops._examples import Draw, Form, over_rows
from opdock.ops._launch import Launcher

__all__ = ["linear_cross_entropy"]

_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor labels, Tensor? bias, int ignore_index, "
    "float label_smoothing, float softcap, int wanted"
)
_DTYPES = frozenset({*_tensors.NATIVE_DTYPES, torch.int64})
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_SOFTMAX = 5  # operations for each logit


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Return `cross_entropy(linear(hidden, weight, bias), labels)`, never holding all the logits.

    Args:
        hidden: of shape `(..., features)`.
        weight: of shape `(classes, features)`.
        labels: class numbers, of shape `(...)`. They are not shifted.
        softcap: the logits become `softcap * tanh(logits / softcap)`.

    The result is fp32, or fp64 for fp64 tensors.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, (int, torch.SymInt)):
        raise TypeError(f"ignore_index must be an int, not {type(ignore_index).__name__}")
    smoothing = _checks.number(label_smoothing, "label_smoothing", least=0.0)
    cap = 0.0 if softcap is None else _checks.number(softcap, "softcap", least=0.0)
    if softcap is not None and cap < 1e-30:
        raise ValueError(f"softcap must be above 0, or None, not {softcap}")
    for name, tensor in (("hidden", hidden), ("weight", weight), ("labels", labels)):
        _tensors.check_strided(tensor, name)
    hidden, weight = _autograd.as_autocast_would(hidden, weight)
    labels = labels.long() if labels.dtype in _INTEGERS else labels

    wanted = 0
    # fp16 gradients fit their dtype only once a GradScaler's factor is known.
    if reduction != "none" and torch.is_grad_enabled() and hidden.dtype != torch.float16:
        wanted = _bits([getattr(each, "requires_grad", False) for each in (hidden, weight, bias)])
    found: Tensor = _run(hidden, weight, labels, bias, ignore_index, smoothing, cap, wanted)[0]
    if reduction != "mean":
        return found.sum() if reduction == "sum" else found
    count = (labels != ignore_index).sum()
    # As in torch, a mean of no rows is NaN, and its gradients are 0.
    return found.sum() / count.clamp(min=1) + torch.where(count == 0, math.nan, 0.0).to(found.dtype)


def _bits(flags: Sequence[bool]) -> int:
    return sum([1 << place for place, flag in enumerate(flags) if flag])


def _check(*arguments: Any) -> None:
    hidden, weight, labels, bias, _, smoothing, softcap, wanted = arguments
    *leading, width = _checks.rows(hidden, "hidden")
    _checks.on_same_device(weight, "weight", hidden)
    if weight.dim() != 2 or weight.size(1) != width or weight.size(0) == 0:
        raise ValueError(
            f"weight must have shape (classes, {width}) for hidden of shape "
            f"{tuple(hidden.shape)}, with at least one class, not {tuple(weight.shape)}"
        )
    if weight.dtype != hidden.dtype:
        raise TypeError(
            f"hidden holds {hidden.dtype}, but weight holds {weight.dtype}; "
            "convert one, or use autocast"
        )
    _checks.shaped(bias, "bias", hidden, (weight.size(0),))
    if labels.dtype != torch.int64:
        raise TypeError(f"labels must hold class numbers, as integers, not {labels.dtype}")
    if labels.device != hidden.device:
        raise ValueError(f"labels is on {labels.device}, but hidden is on {hidden.device}; move it")
    if list(labels.shape) != leading:
        raise ValueError(
            f"labels must have shape {tuple(leading)} for hidden of shape {tuple(hidden.shape)}, "
            f"not {tuple(labels.shape)}"
        )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}")
    _checks.number(softcap, "softcap", least=0.0)
    if not 0 <= wanted < (4 if bias is None else 8):
        raise ValueError(f"wanted must be a sum of 1, 2 and, with a bias, 4; not {wanted}")


def _check_backward(grad: Tensor, *arguments: Any) -> None:
    _check(*arguments)
    _checks.shaped(grad, "the gradient", arguments[0], arguments[2].shape)


def _needs_plain_torch(*arguments: Any) -> bool:
    """Whether something must see each of torch's ops, and so can have no writes in place."""
    tensors = _tensors.tensors_in(arguments)
    return (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        or _autograd.is_transforming(tensors)
        or not all(map(_tensors.is_plain, tensors))
    )


def _reference(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Maybe,
    ignore_index: int,
    label_smoothing: float,
    softcap: float,
    wanted: int,
) -> list[Tensor]:
    loss = LossArguments(
        hidden, weight, labels, bias, ignore_index, label_smoothing, softcap, wanted
    )
    if _needs_plain_torch(*loss):
        return [whole_losses(loss).sum() if wanted else whole_losses(loss)]
    return _native(None, *loss)


def _reference_backward(
    grad: Tensor,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Maybe,
    ignore_index: int,
    label_smoothing: float,
    softcap: float,
    wanted: int,
) -> list[Tensor]:
    loss = LossArguments(
        hidden, weight, labels, bias, ignore_index, label_smoothing, softcap, wanted
    )
    if _needs_plain_torch(grad, *loss):
        return whole_gradients(loss, grad)
    return _native_backward(None, grad, *loss)


def _native(launch: Launcher | None, *arguments: Any) -> list[Tensor]:
    losses, *gradients = in_chunks(LossArguments(*arguments), None, launch)
    return [losses.sum(), *gradients] if gradients else [losses]


def _native_backward(launch: Launcher | None, grad: Tensor, *arguments: Any) -> list[Tensor]:
    return in_chunks(LossArguments(*arguments), grad, launch)[1:]


def _fake(*arguments: Any) -> list[Tensor]:
    loss = LossArguments(*arguments)
    losses = loss.hidden.new_empty(() if loss.wanted else loss.labels.shape, dtype=loss.wide)
    return [losses, *_fake_backward(None, *loss)]


def _fake_backward(grad: Maybe, *arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in LossArguments(*arguments).varied]


def _save(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    ctx.options = arguments[4:7]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*results[1:])
    ctx.save_for_backward(*arguments[:4], *results[1:])


def _gradients(backward: Kernel, ctx: Any, grads: Sequence[Maybe]) -> Gradients:
    (grad, *_), (hidden, weight, labels, bias, *ready) = grads, ctx.saved_tensors
    if grad is None:
        return (None,) * 8
    needed = [ctx.needs_input_grad[place] is True for place in (0, 1, 3)]
    if len(ready) != sum(needed) or torch.is_grad_enabled():
        rows = grad.expand(labels.shape)
        ready = backward(rows, hidden, weight, labels, bias, *ctx.options, _bits(needed))
    elif is_traced() or _autograd.keeps_graph() or _needs_plain_torch(grad):
        ready = [each * grad for each in ready]
    else:  # the weight's is among a model's largest tensors
        ready = [each.mul_(grad) for each in ready]
    found = iter(ready)
    grad_hidden, grad_weight, grad_bias = (next(found) if each else None for each in needed)
    return grad_hidden, grad_weight, None, grad_bias, None, None, None, None


def _logits(arguments: Sequence[Any]) -> int:
    """Ignored rows count too, since a formula reads no data."""
    return int(arguments[2].numel() * arguments[1].size(0))


def _macs(arguments: Sequence[Any]) -> int:
    return (
        _logits(arguments)
        * int(arguments[1].size(1))
        * (1 + sum(LossArguments(*arguments).wants[:2]))
    )


def _labels(draw: Draw, rows: int, classes: int) -> Tensor:
    labels = torch.arange(rows, device=draw(1).device) * 601 % classes
    return labels.index_fill(0, labels.new_tensor([1]), -100)


def _samples(draw: Draw, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
    tensors = draw(5, 8), draw(width, 8), _labels(draw, 5, width), draw(width)
    grad = draw(5, dtype=torch.float32)
    return (*tensors, -100, 0.0, 0.0, 0), (grad, *tensors, -100, 0.1, 5.0, 7)


def _torchs(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(widened(hidden @ weight.t()), labels)


def _arguments(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    """`width` is the number of classes. Few features keep the products from hiding the kernel."""
    return [draw(rows, 16), draw(width, 16) / 4], [_labels(draw, rows, width)]


OP = Definition(
    # Gives each row's loss if `wanted` is 0. Otherwise their sum, and its wanted gradients.
    schema=f"opdock::linear_cross_entropy({_ARGUMENTS}) -> Tensor[]",
    function=linear_cross_entropy,
    check=_check,
    reference=_reference,
    native=_native,
    fake=_fake,
    dtypes=_DTYPES,
    any_strides=True,
    trial=over_rows(_samples),
    examples=(Form("", linear_cross_entropy, _torchs, _arguments),),
    flops=lambda out, *arguments: _SOFTMAX * _logits(arguments),
    macs=lambda out, *arguments: _macs(arguments),
    gradient=Gradient(_save, _gradients),
    backward=Definition(
        schema=f"opdock::linear_cross_entropy_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
        check=_check_backward,
        reference=_reference_backward,
        native=_native_backward,
        fake=_fake_backward,
        dtypes=_DTYPES,
        any_strides=True,
        flops=lambda out, grad, *arguments: _SOFTMAX * _logits(arguments),
        macs=lambda out, grad, *arguments: _macs(arguments),
    ),
)
_run = register(OP).run
