"""The `lion` op: one step of Lion on many tensors."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops._builtin import _foreach
from opdock.ops._definition import Definition
from opdock.ops._dispatch import register, traceable
from opdock.ops._examples import (
    Contest,
)
from opdock.ops._multi_tensor import _optimizer_op, _step
from opdock.ops._multi_tensor._table import StepOptions, TensorTable

__all__ = ["LionOptions", "lion"]


class LionOptions(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    weight_decay: float


def lion_options(lr: Any, betas: Any, weight_decay: Any) -> LionOptions:
    decay = _step.number("weight_decay", weight_decay)
    return LionOptions(_step.learning_rate(lr), *_step.betas(betas), decay)


def _reference(table: TensorTable, step: StepOptions, options: LionOptions) -> None:
    _, beta1, beta2, decay = options

    def maths(values: _step.Values, lr: float | Tensor) -> tuple[Tensor, list[Tensor]]:
        p, g, (m,), _ = values
        blend = beta1 * m + (1 - beta1) * g
        sign = torch.where(blend.isnan(), blend, blend.sign())  # torch's sign would hide a NaN
        return p * (1 - lr * decay) - lr * sign, [beta2 * m + (1 - beta2) * g]

    _step.reference_step(table, step, options.lr, maths)


@traceable
def lion(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 1e-4,
    betas: Sequence[float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    maximize: bool = False,
    stochastic_rounding: bool = False,
) -> None:
    """Update parameters and moments in place, and add one to each tensor in `steps`."""
    written = {"params": params, "steps": steps, "exp_avgs": exp_avgs}
    options = lion_options(lr, betas, weight_decay)
    with _optimizer_op.prepared(OP, grads, written, options.lr, maximize, stochastic_rounding) as (
        work,
        step,
    ):
        work.run(OP, step, options)


def _flops(out: Any, params: Sequence[Tensor], *tensors: Any, **options: Any) -> int:
    each = 3 + 3 + 3 + bool(options["weight_decay"])  # the blend, the moment, the update
    return each * _optimizer_op.elements(params)


OP = Definition(
    schema="opdock::lion(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] steps, *, float lr, float[] betas, float weight_decay, bool maximize, "
    "bool stochastic_rounding) -> ()",
    function=lion,
    run_lists=inspect.unwrap(lion),
    reference=_reference,
    fake=_optimizer_op.no_result,
    native=_optimizer_op.native("opdock_lion", "3d"),
    entry_points=["opdock_lion"],
    trial=_optimizer_op.trial((LionOptions(0.5, 0.5, 0.75, 0.5), 1)),
    examples=[
        Contest(
            "Lion", _foreach.Lion, (3, 2), {"lr": 0.25, "weight_decay": 0.5, "betas": (0.5, 0.75)}
        )
    ],
    flops=_flops,
)
register(OP)
