"""The `adam_8bit` op: one step of Adam or AdamW on many tensors, with moments of 8 bits.

The step itself uses the new moments before they are rounded. They are then rounded up or down at
random, since a second moment that moves by a thousandth would always round back to where it was.
"""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.ops import _tensors
from opdock.ops._builtin import adam
from opdock.ops._definition import Definition, Kernel
from opdock.ops._dispatch import register, traceable
from opdock.ops._examples import (
    CHECKED,
    Case,
    Draw,
    Rivals,
    grads_of,
    on_drawn_inputs,
    parameters,
    require_close,
    tensor_lists,
)
from opdock.ops._multi_tensor import _codes, _optimizer_op
from opdock.ops._multi_tensor._table import StepOptions, TensorTable

__all__ = ["adam_8bit"]


def _reference(table: TensorTable, step: StepOptions, options: adam.AdamOptions) -> None:
    if step.should_skip():
        return
    for row in table:
        assert row.step is not None
        if _tensors.holds_no_data(row.param):
            continue
        moments = _codes.decode(row.states, row.param.shape)
        adam.OP.reference(TensorTable.of([row._replace(states=moments)]), step, options)
        codes = _codes.encode(moments, row.place, int(row.step.item()))
        for old, new in zip(row.states, codes, strict=True):
            old.copy_(new)


@traceable
def adam_8bit(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    steps: Sequence[Tensor],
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

    A moment of `n` elements starts as uint8 zeros of shape `(ceil(n / 256), 264)`. A parameter
    whose moments are floats is stepped as `adam` would.
    """
    written = {"params": params, "steps": steps, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    options = adam.adam_options(lr, betas, eps, weight_decay, decoupled_weight_decay, False)
    with _optimizer_op.prepared(
        adam.OP, grads, written, options.lr, maximize, stochastic_rounding, coded_op=OP
    ) as (work, step):
        work.run(adam.OP, step, options)


def _trial(kernel: Kernel, draw: Draw) -> list[Tensor]:
    def coded(moments: Sequence[Tensor]) -> list[Tensor]:
        return [each.to(moments[0].device) for each in _codes.encode([x.cpu() for x in moments])]

    rows = [row._replace(states=coded(row.states)) for row in _optimizer_op.trial_table(draw, 2)]
    table = TensorTable.of(rows).pack()
    kernel(table, StepOptions(0.5), adam.AdamOptions(0.5, 0.5, 0.75, 0.25, 0.5, True, False))
    results = list(table.written[: 2 * len(rows)])
    for row in rows:  # in 16 bits, whose tolerance allows a code that is one away
        moments = _codes.decode([each.cpu() for each in row.states], row.param.shape)
        results += [each.bfloat16() for each in moments]
    return results


def _cases(device: torch.device, elements: int) -> Iterator[Case]:
    for title, sizes, dtype in tensor_lists(elements):
        yield Case(title, partial(_check, dtype, device), partial(_rivals, sizes, dtype, device))


def _first_state(params: Sequence[Tensor]) -> list[list[Tensor]]:
    means, squares = ([_codes.zeros_for(param) for param in params] for _ in range(2))
    return [means, squares, [param.new_zeros((), dtype=torch.float32) for param in params]]


def _check(dtype: torch.dtype, device: torch.device) -> None:
    """The second step, against float64 torch from the moments that the first one left."""
    params = parameters([CHECKED, 7], dtype, device)
    means, squares, steps = _first_state(params)
    options: dict[str, Any] = {"lr": 0.25, "eps": 1e-3, "weight_decay": 0.01}

    def moments(index: int) -> list[Tensor]:
        codes = means[index].cpu(), squares[index].cpu()
        return [each.double() for each in _codes.decode(codes, params[index].shape)]

    adam_8bit(params, [x.flip(0) for x in grads_of(params)], means, squares, steps, **options)
    twins = [param.detach().cpu().double() for param in params]
    exact = torch.optim.AdamW(twins, **options)
    for index, (twin, grad) in enumerate(zip(twins, grads_of(params), strict=True)):
        twin.grad, (mean, square) = grad.cpu().double(), moments(index)
        count = steps[index].to("cpu", copy=True)
        exact.state[twin] = {"step": count, "exp_avg": mean, "exp_avg_sq": square}
    adam_8bit(params, grads_of(params), means, squares, steps, **options)
    exact.step()
    for index, (param, twin) in enumerate(zip(params, twins, strict=True)):
        require_close("adam_8bit", param.detach(), twin, dtype)
        (mean, square), state = moments(index), exact.state[twin]
        root = state["exp_avg_sq"].sqrt()
        # bf16's tolerance is a sixteenth, and these codes lie closer together than that.
        for error in ((mean - state["exp_avg"]) / root, square.sqrt() / root - 1):
            require_close("adam_8bit", 1 + error, torch.ones_like(error), torch.bfloat16)


def _rivals(sizes: list[int], dtype: torch.dtype, device: torch.device) -> Rivals:
    params = parameters(sizes, dtype, device)
    ours = partial(adam_8bit, params, grads_of(params), *_first_state(params), weight_decay=0.01)
    theirs = torch.optim.AdamW(parameters(sizes, dtype, device), foreach=True)
    weights, codes = dtype.itemsize * sum(sizes), 2 * sum(sizes)
    return Rivals(ours, theirs.step, 2 * weights + codes, weights + codes)


def _flops(out: Any, params: Sequence[Tensor], *tensors: Any, **options: Any) -> int:
    """Adam's own, so that a model's count does not depend on how its state is kept."""
    assert adam.OP.flops is not None
    return adam.OP.flops(out, params, *tensors, (), **options)


OP = Definition(
    schema="opdock::adam_8bit(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] exp_avg_sqs, Tensor(d!)[] steps, *, float lr, float[] betas, float eps, "
    "float weight_decay, bool decoupled_weight_decay, bool maximize, bool stochastic_rounding) "
    "-> ()",
    function=adam_8bit,
    run_lists=inspect.unwrap(adam_8bit),
    reference=_reference,
    fake=_optimizer_op.no_result,
    native=_optimizer_op.native("opdock_adam_8bit", "4d2i"),
    entry_points=["opdock_adam_8bit"],
    trial=on_drawn_inputs(_trial),
    examples=[_cases],
    flops=_flops,
)
register(OP)
