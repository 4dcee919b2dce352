"""The `adam` op: one step of Adam or AdamW on many tensors."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops import _library, _step
from opdock.ops._batch import KernelFor
from opdock.ops._op import Declaration, Kernel, is_traced
from opdock.ops._table import StepOptions, TensorTable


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
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, not {betas!r}")
    return AdamOptions(
        _step.learning_rate(lr),
        _step.number("betas[0]", betas[0], below=1),
        _step.number("betas[1]", betas[1], below=1),
        _step.number("eps", eps),
        _step.number("weight_decay", weight_decay),
        bool(decoupled),
        bool(amsgrad),
    )


def _reference(table: TensorTable, step_options: StepOptions, options: AdamOptions) -> None:
    _, beta1, beta2, eps, decay, decoupled, amsgrad = options

    def maths(p: Tensor, g: Tensor, states: list[Tensor], step: int) -> tuple[Tensor, list[Tensor]]:
        lr = options.lr.to(p.device).reshape(()) if isinstance(options.lr, Tensor) else options.lr
        if decay and decoupled:
            p = p * (1 - lr * decay)
        elif decay:
            g = g + decay * p
        m = beta1 * states[0] + (1 - beta1) * g
        v = beta2 * states[1] + (1 - beta2) * g * g
        moments = [m, v, torch.maximum(states[2], v)] if amsgrad else [m, v]
        root = (1 - beta2**step) ** 0.5
        step_size = lr * root / (1 - beta1**step)
        return p - step_size * m / (moments[-1].sqrt() + eps * root), moments

    _step.reference_step(table, step_options, maths)


def _bind(library: Any) -> Kernel:
    run = library.optimizer("opdock_adam")

    def kernel(table: TensorTable, step_options: StepOptions, options: AdamOptions) -> None:
        # Adam::Options in opdock/adam.h, after its rate.
        run(table, step_options, options.lr, struct.pack("4d2i", *options[1:]))

    return kernel


def _call(
    kernel_for: KernelFor,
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
    written = {"params": params, "steps": steps, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    amsgrad = len(max_exp_avg_sqs) > 0
    if amsgrad:
        written["max_exp_avg_sqs"] = max_exp_avg_sqs
    options = adam_options(lr, betas, eps, weight_decay, decoupled_weight_decay, amsgrad)
    batch = _step.batch_of_lists(grads, written)
    if stochastic_rounding:
        _step.check_rounding(params)
    _step.check_capture([options.lr])
    batch.load(kernel_for)
    step_options = StepOptions(-1.0 if maximize else 1.0, None, bool(stochastic_rounding))
    with torch.no_grad():
        batch.run(kernel_for, _reference, step_options, options)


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

    Giving `max_exp_avg_sqs` turns AMSGrad on. Every call checks every tensor in full;
    `opdock.optim.AdamW` remembers its checks, and is faster on many small tensors.
    """
    run = torch.ops.opdock.adam if is_traced() else _eager
    run(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        steps,
        max_exp_avg_sqs,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        maximize=maximize,
        stochastic_rounding=stochastic_rounding,
    )


_eager = _library.register(
    "adam(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
    "Tensor(d!)[] steps, Tensor(e!)[] max_exp_avg_sqs, *, float lr, float[] betas, float eps, "
    "float weight_decay, bool decoupled_weight_decay, bool maximize, "
    "bool stochastic_rounding) -> ()",
    _call,
    fake=lambda *tensors, **options: None,
)

OP = Declaration("adam", _call, adam, _reference, _bind)
