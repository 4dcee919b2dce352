"""The `lamb` op: one step of Lamb on many tensors.

Its kernel is called twice. With no `rate_factors` it changes nothing, and returns each row's sums
of the squares of the parameter and of its direction. Then it is given the trust ratios.
"""

import inspect
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops._builtin import _foreach
from opdock.ops._builtin.grad_norm import sum_of_squares
from opdock.ops._definition import Definition, Kernel
from opdock.ops._dispatch import register, traceable
from opdock.ops._examples import (
    Contest,
    Draw,
    on_drawn_inputs,
)
from opdock.ops._launch import Launcher
from opdock.ops._multi_tensor import _optimizer_op, _step
from opdock.ops._multi_tensor._batch import Work
from opdock.ops._multi_tensor._precision import widest_float
from opdock.ops._multi_tensor._table import StepOptions, TensorTable

__all__ = ["LambOptions", "lamb"]


class LambOptions(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool
    eps_inside_sqrt: bool
    trust_limits: tuple[float, float]  # applied between the kernel's two calls


def lamb_options(
    lr: Any, betas: Any, eps: Any, weight_decay: Any, corrected: bool, inside: bool, limits: Any
) -> LambOptions:
    _step.check_pair("trust_limits", limits)
    least = _step.number("trust_limits[0]", limits[0])
    return LambOptions(
        _step.learning_rate(lr),
        *_step.betas(betas),
        _step.number("eps", eps),
        _step.number("weight_decay", weight_decay),
        bool(corrected),
        bool(inside),
        (least, _step.number("trust_limits[1]", limits[1], least=least)),
    )


def _direction(values: _step.Values, options: LambOptions) -> tuple[Tensor, list[Tensor]]:
    p, g, (m, v), step = values
    _, beta1, beta2, eps, decay, corrected, inside, _ = options
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    mean, square = (m / (1 - beta1**step), v / (1 - beta2**step)) if corrected else (m, v)
    return mean / ((square + eps).sqrt() if inside else square.sqrt() + eps) + decay * p, [m, v]


def _reference(table: TensorTable, step: StepOptions, options: LambOptions) -> Tensor | None:
    def maths(values: _step.Values, lr: float | Tensor) -> tuple[Tensor, list[Tensor]]:
        direction, moments = _direction(values, options)
        return values.param - lr * direction, moments

    if step.rate_factors is not None:
        _step.reference_step(table, step, options.lr, maths)
        return None
    rows = (_step.values_of(row, step) for row in table)
    pairs = ((each.param, _direction(each, options)[0]) for each in rows)
    return torch.stack([sum_of_squares(tensor) for pair in pairs for tensor in pair]).view(-1, 2)


def _native(launch: Launcher, table: TensorTable, step: StepOptions, options: LambOptions) -> Any:
    tables, packed = _optimizer_op.tables(launch), struct.pack("4d2i", *options[1:-1])
    if step.rate_factors is None:
        return tables.measure(launch.library, "opdock_lamb", table, step, packed)
    return tables.update(launch.library, "opdock_lamb", table, step, options.lr, packed)


def step_with_trust(work: Work, step: StepOptions, options: LambOptions) -> Tensor:
    """Take the step, and return each row's trust ratio."""
    squares = work.measure(OP, step, options)
    limited = torch.div(*squares.unbind(1)).sqrt().clamp(*options.trust_limits)
    ratios = torch.where(squares.all(1), limited, 1.0)
    work.run(OP, step._replace(rate_factors=ratios), options)
    return ratios


@traceable
def lamb(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    bias_correction: bool = True,
    eps_inside_sqrt: bool = False,
    trust_limits: Sequence[float] = (0.0, math.inf),
    maximize: bool = False,
    stochastic_rounding: bool = False,
) -> Tensor:
    """Update parameters and moments in place, and add one to each tensor in `steps`.

    Returns each parameter's trust ratio, as one fp32 tensor.
    """
    written = {"params": params, "steps": steps, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    options = lamb_options(
        lr, betas, eps, weight_decay, bias_correction, eps_inside_sqrt, trust_limits
    )
    with _optimizer_op.prepared(OP, grads, written, options.lr, maximize, stochastic_rounding) as (
        work,
        step,
    ):
        return step_with_trust(work, step, options).float()


def _fake(params: Sequence[Tensor], *_: Any) -> Tensor:
    device = next((param.device for param in params if not param.is_cpu), "cpu")
    return torch.empty(len(params), dtype=torch.float32, device=device)


def _trial(kernel: Kernel, draw: Draw) -> tuple[Tensor, Sequence[Tensor]]:
    table = _optimizer_op.trial_table(draw, states=2)
    options = LambOptions(0.5, 0.5, 0.75, 0.25, 0.5, True, False, (0.0, math.inf))
    squares = kernel(table, StepOptions(0.5), options)
    rates = draw(2, dtype=torch.float32, positive=True).to(widest_float(table.device))
    kernel(table, StepOptions(0.5, rate_factors=rates), options)
    return squares, table.written


def _flops(out: Any, params: Sequence[Tensor], *tensors: Any, **options: Any) -> int:
    # The two moments, the direction, the two norms, the update.
    each = 3 + 4 + 4 + 4 + 2 + 2 * bool(options["weight_decay"])
    return each * _optimizer_op.elements(params)


OP = Definition(
    schema="opdock::lamb(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] exp_avg_sqs, Tensor(d!)[] steps, *, float lr, float[] betas, float eps, "
    "float weight_decay, bool bias_correction, bool eps_inside_sqrt, "
    "float[] trust_limits, bool maximize, bool stochastic_rounding) -> Tensor",
    function=lamb,
    run_lists=inspect.unwrap(lamb),
    reference=_reference,
    fake=_fake,
    native=_native,
    entry_points=["opdock_lamb", "opdock_lamb_measure"],
    trial=on_drawn_inputs(_trial),
    # No element can be written until the norms are known, so three tensors are read again.
    examples=[Contest("Lamb", _foreach.Lamb, (7, 3), {"lr": 0.25, "eps": 0.1})],
    flops=_flops,
)
register(OP)
