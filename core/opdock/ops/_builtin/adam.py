"""The `adam` op: one step of Adam or AdamW on many tensors."""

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

__all__ = ["AdamOptions", "adam"]


class AdamOptions(NamedTuple):
    lr: float | Tensor  # a tensor is read where it lies, when the kernel runs
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool
    amsgrad: bool


def adam_options(
    lr: Any, betas: Any, eps: Any, weight_decay: Any, decoupled: bool, amsgrad: bool
) -> AdamOptions:
    return AdamOptions(
        _step.learning_rate(lr),
        *_step.betas(betas),
        _step.number("eps", eps),
        _step.number("weight_decay", weight_decay),
        bool(decoupled),
        bool(amsgrad),
    )


def _reference(table: TensorTable, step: StepOptions, options: AdamOptions) -> None:
    _, beta1, beta2, eps, decay, decoupled, amsgrad = options

    def maths(values: _step.Values, lr: float | Tensor) -> tuple[Tensor, list[Tensor]]:
        p, g, states, t = values
        if decay and decoupled:
            p = p * (1 - lr * decay)
        elif decay:
            g = g + decay * p
        m = beta1 * states[0] + (1 - beta1) * g
        v = beta2 * states[1] + (1 - beta2) * g * g
        moments = [m, v, torch.maximum(states[2], v)] if amsgrad else [m, v]
        root = (1 - beta2**t) ** 0.5
        step_size = lr * root / (1 - beta1**t)
        return p - step_size * m / (moments[-1].sqrt() + eps * root), moments

    _step.reference_step(table, step, options.lr, maths)


@traceable
def adam(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor] = (),
    *,
    lr: float | Tensor = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = True,
    maximize: bool = False,
    stochastic_rounding: bool = False,
) -> None:
    """Update parameters and moments in place, and add one to each tensor in `steps`.

    Giving `max_exp_avg_sqs` turns AMSGrad on.
    """
    written = {"params": params, "steps": steps, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    amsgrad = len(max_exp_avg_sqs) > 0
    if amsgrad:
        written["max_exp_avg_sqs"] = max_exp_avg_sqs
    options = adam_options(lr, betas, eps, weight_decay, decoupled_weight_decay, amsgrad)
    with _optimizer_op.prepared(OP, grads, written, options.lr, maximize, stochastic_rounding) as (
        work,
        step,
    ):
        work.run(OP, step, options)


def _flops(out: Any, params: Sequence[Tensor], *tensors: Any, **options: Any) -> int:
    each = 3 + 4 + 5 + bool(tensors[4])  # the two moments, the update, and AMSGrad's maximum
    if options["weight_decay"]:
        each += 1 if options["decoupled_weight_decay"] else 2
    return each * _optimizer_op.elements(params)


OP = Definition(
    schema="opdock::adam(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] exp_avg_sqs, Tensor(d!)[] steps, Tensor(e!)[] max_exp_avg_sqs, *, "
    "float lr, float[] betas, float eps, float weight_decay, bool decoupled_weight_decay, "
    "bool maximize, bool stochastic_rounding) -> ()",
    function=adam,
    run_lists=inspect.unwrap(adam),
    reference=_reference,
    fake=_optimizer_op.no_result,
    native=_optimizer_op.native("opdock_adam", "4d2i"),
    entry_points=["opdock_adam"],
    trial=_optimizer_op.trial(
        (AdamOptions(0.5, 0.5, 0.75, 0.25, 0.5, True, False), 2),
        (AdamOptions(0.5, 0.5, 0.75, 0.25, 0.5, False, True), 3),
    ),
    examples=[
        Contest("AdamW", torch.optim.AdamW, (4, 3), {"lr": 0.25, "eps": 1e-3}, also_clipped=True)
    ],
    flops=_flops,
)
register(OP)
