"""DeepSpeed's hyperparameters, as the options of our ops."""

import math
import struct
from typing import Any

from opdock.integrations.deepspeed._stepper import Update
from opdock.ops._builtin.adagrad import adagrad_options
from opdock.ops._builtin.adam import adam_options
from opdock.ops._builtin.lamb import lamb_options
from opdock.ops._builtin.lion import lion_options


def _as_float32(*values: Any) -> tuple[float, ...]:
    """DeepSpeed's kernels take floats. That moves 1 - 0.999 by a part in 10^5, and so the state."""
    layout = f"{len(values)}f"
    return struct.unpack(layout, struct.pack(layout, *values))


def _steps_taken(step: int) -> int:
    if not step >= 1:
        raise ValueError(f"step counts from 1, but is {step}; add one before the update")
    return int(step) - 1


def adam(
    decoupled: bool,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    bias_correction: bool,
    grad_scale: float = 1.0,
) -> Update:
    options = adam_options(float(lr), _as_float32(beta1, beta2), eps, decay, decoupled, False)
    if bias_correction:
        return Update(options, _steps_taken(step), float(grad_scale))
    # Our kernel always corrects, so it takes a first step, with numbers that undo the correction.
    root = math.sqrt(1 - options.beta2)
    gain = root / (1 - options.beta1)
    undone = options._replace(
        lr=options.lr / gain,
        eps=options.eps / root,
        weight_decay=options.weight_decay * (gain if decoupled else 1),
    )
    return Update(undone, 0, float(grad_scale))


def adagrad(step: int, lr: float, eps: float, decay: float) -> Update:
    return Update(adagrad_options(float(lr), 0, eps, decay))


def lion(step: int, lr: float, beta1: float, beta2: float, decay: float) -> Update:
    return Update(lion_options(float(lr), _as_float32(beta1, beta2), decay))


def lamb(
    lr: float,
    beta1: float,
    beta2: float,
    most_trust: float,
    least_trust: float,
    eps: float,
    grad_scale: float,
    step: int,
    eps_mode: int,
    bias_correction: int,
    decay: float,
) -> Update:
    limits = (least_trust, most_trust)
    options = lamb_options(
        float(lr), _as_float32(beta1, beta2), eps, decay, False, eps_mode == 0, limits
    )
    taken = _steps_taken(step)
    if bias_correction:  # DeepSpeed corrects the rate, and takes its norms of uncorrected moments
        gain = math.sqrt(1 - options.beta2**step) / (1 - options.beta1**step)
        options = options._replace(lr=options.lr * gain)
    if grad_scale == 0:
        raise ValueError("scale must not be 0, since gradients are divided by it")
    return Update(options, taken, 1 / float(grad_scale))
