"""What the definitions of the optimizer ops share."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.ops._definition import Definition, Kernel, Trial
from opdock.ops._examples import WIDTH, Draw, on_drawn_inputs
from opdock.ops._first_use import is_strict
from opdock.ops._launch import Launcher
from opdock.ops._libraries import HostLibrary
from opdock.ops._multi_tensor import _device, _host, _step
from opdock.ops._multi_tensor._batch import Work
from opdock.ops._multi_tensor._table import Row, StepOptions, TensorTable


def tables(launch: Launcher) -> Any:
    """The module whose `update`, `measure` and `sum_of_squares` suit this launcher's library."""
    return _host if isinstance(launch.library, HostLibrary) else _device


def native(kernel: str, layout: str) -> Callable[..., None]:
    """`layout` packs the options that follow the rate, as the kernel's `Options` holds them."""

    def update(launch: Launcher, table: TensorTable, step: StepOptions, options: Any) -> None:
        packed = struct.pack(layout, *options[1:])
        tables(launch).update(launch.library, kernel, table, step, options.lr, packed)

    return update


def no_result(*tensors: Any) -> None:
    pass


def elements(params: Sequence[Tensor]) -> int:
    return sum(param.numel() for param in params)


def trial(*variants: tuple[Any, int]) -> Trial:
    """A step of two rows. Each variant is options, large enough to show in 16 bits, and a count of
    states. A strict check tries them all, and a step that is skipped.
    """

    def run(kernel: Kernel, draw: Draw) -> Sequence[Tensor]:
        written: list[Tensor] = []
        for options, states in variants:
            table = trial_table(draw, states)
            kernel(table, StepOptions(0.5), options)
            written += table.written
            if not is_strict():
                return written
        one = written[0].new_ones((), dtype=torch.float32)
        table = trial_table(draw, states)
        kernel(table, StepOptions(one, skip=one), options)
        return [*written, *table.written]

    return on_drawn_inputs(run)


def trial_table(draw: Draw, states: int) -> TensorTable:
    def row(place: int, size: int) -> Row:
        param, grad, moments = (
            draw(size),
            draw(size),
            [draw(size, positive=True) for _ in range(states)],
        )
        return Row(param, grad, param.new_full((), 3, dtype=torch.float32), moments, place)

    return TensorTable.of([row(0, WIDTH), row(1, 5)]).pack()


@contextlib.contextmanager
def prepared(
    op: Definition,
    grads: Sequence[Tensor],
    written: Mapping[str, Sequence[Tensor]],
    lr: float | Tensor,
    maximize: bool,
    stochastic_rounding: bool,
    sparse: bool = False,
    coded_op: Definition | None = None,
) -> Iterator[tuple[Work, StepOptions]]:
    """Do all that can fail, before anything changes."""
    with torch.no_grad(), _step.remembered_work(op, grads, written, sparse, coded_op) as work:
        if stochastic_rounding:
            _step.check_rounding(written["params"])
        _step.check_capture([lr])
        yield work, StepOptions(-1.0 if maximize else 1.0, None, bool(stochastic_rounding))
