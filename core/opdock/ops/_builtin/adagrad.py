"""The `adagrad` op: one step of Adagrad on many tensors."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops._definition import Definition
from opdock.ops._dispatch import register, traceable
from opdock.ops._examples import (
    Contest,
)
from opdock.ops._multi_tensor import _optimizer_op, _step
from opdock.ops._multi_tensor._table import StepOptions, TensorTable

__all__ = ["AdagradOptions", "adagrad"]


class AdagradOptions(NamedTuple):
    lr: float | Tensor
    lr_decay: float
    eps: float
    weight_decay: float


def adagrad_options(lr: Any, lr_decay: Any, eps: Any, weight_decay: Any) -> AdagradOptions:
    return AdagradOptions(
        _step.learning_rate(lr),
        _step.number("lr_decay", lr_decay),
        _step.number("eps", eps),
        _step.number("weight_decay", weight_decay),
    )


def _reference(table: TensorTable, step: StepOptions, options: AdagradOptions) -> None:
    def maths(values: _step.Values, lr: float | Tensor) -> tuple[Tensor, list[Tensor]]:
        p, g, (total,), t = values
        if options.weight_decay:
            g = g + options.weight_decay * p
        total = total + g * g
        rate = lr / (1 + (t - 1) * options.lr_decay)
        return p - rate * g / (total.sqrt() + options.eps), [total]

    _step.reference_step(table, step, options.lr, maths)


@traceable
def adagrad(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    state_sums: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    eps: float = 1e-10,
    maximize: bool = False,
    stochastic_rounding: bool = False,
) -> None:
    """Update parameters and sums of squares in place, and add one to each tensor in `steps`.

    With no `weight_decay`, gradients may be sparse.
    """
    written = {"params": params, "steps": steps, "state_sums": state_sums}
    options = adagrad_options(lr, lr_decay, eps, weight_decay)
    with _optimizer_op.prepared(
        OP,
        grads,
        written,
        options.lr,
        maximize,
        stochastic_rounding,
        sparse=not options.weight_decay,
    ) as (work, step):
        work.run(OP, step, options)


def _flops(out: Any, params: Sequence[Tensor], *tensors: Any, **options: Any) -> int:
    each = 2 + 5 + 2 * bool(options["weight_decay"])  # the sum of squares, the update
    return each * _optimizer_op.elements(params)


OP = Definition(
    schema="opdock::adagrad(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] state_sums, "
    "Tensor(c!)[] steps, *, float lr, float lr_decay, float weight_decay, float eps, "
    "bool maximize, bool stochastic_rounding) -> ()",
    function=adagrad,
    run_lists=inspect.unwrap(adagrad),
    reference=_reference,
    fake=_optimizer_op.no_result,
    native=_optimizer_op.native("opdock_adagrad", "3d"),
    entry_points=["opdock_adagrad"],
    trial=_optimizer_op.trial((AdagradOptions(0.5, 0.25, 0.25, 0.5), 1)),
    examples=[
        Contest(
            "Adagrad",
            torch.optim.Adagrad,
            (3, 2),
            {"lr": 0.25, "eps": 0.1, "weight_decay": 0.5, "initial_accumulator_value": 0.5},
        )
    ],
    flops=_flops,
)
register(OP)
