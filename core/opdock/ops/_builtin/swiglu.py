"""The `swiglu` op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opdock.ops._builtin import _checks
from opdock.ops._builtin._blocks import Gradients, Maybe, empty, result, widened
from opdock.ops._definition import Definition, Gradient, Kernel
from opdock.ops._dispatch import register
from opdock.ops._examples import Draw, Form, over_rows
from opdock.ops._launch import Launcher

__all__ = ["swiglu"]


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """Return `silu(gate) * up`. With no `up`, they are the halves of `gate`'s last dimension."""
    return _run(gate, up)  # type: ignore[no-any-return]


def _check(gate: Tensor, up: Tensor | None) -> None:
    shape = _checks.rows(gate, "gate")
    _checks.shaped(up, "up", gate, shape)
    if up is None and shape[-1] % 2:
        raise ValueError(
            f"with no `up`, the last dimension of gate is split in half, but it is {shape[-1]}"
        )


def _check_backward(grad: Tensor, gate: Tensor, up: Tensor | None) -> None:
    _check(gate, up)
    *leading, width = gate.shape
    _checks.shaped(grad, "the gradient", gate, (*leading, width // 2 if up is None else width))


def _reference(gate: Tensor, up: Tensor | None) -> Tensor:
    gate, up = _halves(gate, up)
    return result(functional.silu(widened(gate)) * up, gate.dtype)


def _reference_backward(grad: Tensor, gate: Tensor, up: Tensor | None) -> list[Tensor]:
    first, second = map(widened, _halves(gate, up))
    opening = first.sigmoid()
    grad_gate = grad * (opening * (1 + first * (1 - opening))) * second
    grad_up = grad * (first * opening)
    if up is None:
        return [result(torch.cat((grad_gate, grad_up), -1), gate.dtype)]
    return [result(grad_gate, gate.dtype), result(grad_up, up.dtype)]


def _halves(gate: Tensor, up: Tensor | None = None) -> Sequence[Tensor]:
    return gate.chunk(2, -1) if up is None else (gate, up)


def _native(launch: Launcher, gate: Tensor, up: Maybe) -> Tensor:
    gate, up = _halves(gate, up)
    out = empty(gate)
    launch.rows("opdock_swiglu", gate, up, out, like=out)
    return out


def _native_backward(launch: Launcher, grad: Tensor, gate: Tensor, up: Maybe) -> list[Tensor]:
    found = [empty(gate)] if up is None else [empty(gate), empty(up)]
    launch.rows("opdock_swiglu_backward", grad, *_halves(gate, up), *_halves(*found), like=grad)
    return found


def _save(ctx: Any, arguments: Sequence[Any], out: Tensor) -> None:
    ctx.save_for_backward(*arguments)


def _gradients(backward: Kernel, ctx: Any, grad: Tensor) -> Gradients:
    return (*backward(grad, *ctx.saved_tensors), None)[:2]


def _samples(draw: Draw, width: int) -> tuple[Sequence[Any], Sequence[Any]]:
    gate, up = draw(3, width), draw(3, width)
    return (gate, up), (draw(3, width), gate, up)


def _torchs(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


_FORMS = (
    Form("", swiglu, _torchs, lambda draw, m, n: ((draw(m, n), draw(m, n)), ()), reads=5, writes=3),
    Form(
        "halves",
        swiglu,
        lambda both: _torchs(*both.chunk(2, -1)),
        lambda draw, m, n: ((draw(m, 2 * n),), ()),
        reads=2.5,
        writes=1.5,
    ),
)


OP = Definition(
    schema="opdock::swiglu(Tensor gate, Tensor? up) -> Tensor",
    function=swiglu,
    check=_check,
    reference=_reference,
    native=_native,
    any_strides=True,
    small=1 << 17,
    trial=over_rows(_samples),
    examples=_FORMS,
    flops=lambda out, *_: 2 * out.numel(),
    gradient=Gradient(_save, _gradients),
    backward=Definition(
        # Gives a gradient for each tensor that the forward op had.
        schema="opdock::swiglu_backward(Tensor grad, Tensor gate, Tensor? up) -> Tensor[]",
        check=_check_backward,
        reference=_reference_backward,
        native=_native_backward,
        any_strides=True,
        flops=lambda out, grad, *_: 4 * grad.numel(),
    ),
)
_run = register(OP).run
