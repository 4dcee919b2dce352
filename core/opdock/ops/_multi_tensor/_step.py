"""What the optimizer ops share: the frame of their references, and their arguments' checks."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock._torch_state import is_capturing
from opdock.errors import OpdockError
from opdock.ops import _rounding, _tensors
from opdock.ops._definition import Definition
from opdock.ops._multi_tensor._batch import Work
from opdock.ops._multi_tensor._precision import moved
from opdock.ops._multi_tensor._shards import local_part
from opdock.ops._multi_tensor._sorting import MixedWork
from opdock.ops._multi_tensor._table import Row, StepOptions, TensorTable

_MOST_REMEMBERED = 4096  # DeepSpeed steps one tensor at a time
_remembered: dict[tuple[Definition, int, int, int, bool], Work] = {}


class Values(NamedTuple):
    """One row as a reference's maths sees it: real, at least fp32, and not to be changed."""

    param: Tensor
    grad: Tensor  # unscaled, clipped and negated already
    states: list[Tensor]
    step: int  # the number of the step being taken


#: (values, learning rate) -> (new parameter, new states)
Maths = Callable[[Values, float | Tensor], tuple[Tensor, list[Tensor]]]


def reference_step(
    table: TensorTable, options: StepOptions, lr: float | Tensor, maths: Maths
) -> None:
    if options.should_skip():
        return
    if isinstance(lr, Tensor):
        lr = (lr if lr.device == table.device else moved(lr, table.device)).reshape(())
    for index, row in enumerate(table):
        rate = lr if options.rate_factors is None else lr * options.rate_factors[index]
        _reference_row(row, options, rate, maths)


def values_of(row: Row, options: StepOptions) -> Values:
    assert row.step is not None
    param, *states = (_as_real(tensor) for tensor in (row.param, *row.states))
    grad = _as_real(row.grad.resolve_conj())
    is_wide = any(tensor.dtype == torch.float64 for tensor in (param, *states))
    precision = torch.float64 if is_wide else torch.float32
    factor = options.grad_factor
    if isinstance(factor, Tensor):
        factor = factor.to(precision).to(param.device).reshape(())
    # A differentiable step must not overwrite the values that autograd saves.
    copy = torch.is_grad_enabled()
    return Values(
        param.to(precision, copy=copy),
        grad.to(precision) * factor,
        [state.to(precision, copy=copy) for state in states],
        1 if _tensors.holds_no_data(row.step) else min(int(row.step.item()) + 1, 1 << 24),
    )


def _reference_row(row: Row, options: StepOptions, lr: float | Tensor, maths: Maths) -> None:
    assert row.step is not None
    param, *states = (_as_real(tensor) for tensor in (row.param, *row.states))
    values = values_of(row, options)
    step = values.step
    new_param, new_states = maths(values, lr)
    if options.stochastic_rounding and _tensors.is_plain(param):
        random = _rounding.noise(param, row.place, step)
        new_param = _rounding.round_stochastically(new_param, random >> 16, param.dtype)
        new_states = [
            _rounding.round_stochastically(new, random & 0xFFFF, old.dtype)
            for new, old in zip(new_states, states, strict=True)
        ]
    for old, new in zip((param, *states), (new_param, *new_states), strict=True):
        old.copy_(new)
    row.step.detach().fill_(step)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def check_rounding(params: Sequence[Tensor]) -> None:
    for param in params:
        if not (_tensors.is_plain(local_part(param)) or _tensors.holds_no_data(param)):
            raise OpdockError(
                f"stochastic_rounding needs plain tensors, not {type(param).__name__}.",
                fix="turn it off for these parameters",
            )


class _NotOneNumberError(TypeError, ValueError, RuntimeError):
    """torch raises one of the last two for several numbers, depending on the option."""


class _NotAPairError(TypeError, IndexError):
    """torch raises the second for a pair that is too short."""


def number(name: str, value: object, below: float = math.inf, least: float = 0.0) -> float:
    """A hyperparameter as a float, whether it came as a number or as a tensor of one."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if hasattr(value, "shape") and math.prod(value.shape) != 1:
        raise _NotOneNumberError(f"{name} must be a number, or a 1-element tensor, not {value!r}")
    result = float(value.detach() if isinstance(value, Tensor) else value)
    if not (least <= result < below or result == below == math.inf):
        wanted = f"at least {least:g}" + (f" and below {below:g}" if below < math.inf else "")
        raise ValueError(f"{name} must be {wanted}, not {result}")
    return result


def check_pair(name: str, pair: Any) -> None:
    if not hasattr(pair, "__len__") or getattr(pair, "ndim", 1) == 0 or len(pair) != 2:
        raise _NotAPairError(f"{name} must be a pair of numbers, not {pair!r}")


def betas(pair: Any) -> tuple[float, float]:
    check_pair("betas", pair)
    return number("betas[0]", pair[0], below=1), number("betas[1]", pair[1], below=1)


def learning_rate(value: object) -> float | Tensor:
    """A tensor stays one if reading it would wait for a device, or cut it off from autograd."""
    if (
        isinstance(value, Tensor)
        and value.numel() == 1
        and (value.requires_grad or not value.is_cpu)
    ):
        return value
    # A schedule that ends at zero can pass it by a rounding error.
    return number("lr", value, least=-math.inf)


def check_capture(rates: Sequence[object], has_new_state: bool = False) -> None:
    """Refuse to record a step into a graph whose replays would silently go wrong."""
    if not is_capturing():
        return
    if not all(isinstance(rate, Tensor) for rate in rates):
        raise OpdockError(
            "a captured step would keep one learning rate for every replay.",
            fix="give lr as a tensor on the GPU, and change it in place",
        )
    if has_new_state:
        raise OpdockError(
            "a captured first step would reset the optimizer's state at every replay.",
            fix="take one step before capturing",
        )


def work_of_lists(grads: Sequence[Tensor], written: Mapping[str, Sequence[Tensor]]) -> Work:
    """Check an op's lists of tensors, for one use. `written` has a table's columns, in order."""
    work = MixedWork(reusable=False)
    work.bind(_table_of(grads, written), _labels(written))
    return work


@contextlib.contextmanager
def remembered_work(
    op: Definition,
    grads: Sequence[Tensor],
    written: Mapping[str, Sequence[Tensor]],
    sparse: bool = False,
    coded_op: Definition | None = None,
) -> Iterator[Work]:
    """The same with its kernels loaded. If the lists come again, they are only compared."""
    table = _table_of(grads, written)
    first = _identity(table.written[0]) if grads else 0
    key = coded_op or op, first, len(grads), len(written), sparse
    work = _remembered.pop(key, None)  # so that no other thread uses it meanwhile
    if work is None or not work.rebind(table):
        work = MixedWork(sparse, coded_op=coded_op)
        work.bind(table, _labels(written))
        work.load(op)
    try:
        yield work
    finally:
        work.release()
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = work


def _identity(param: Tensor) -> int:
    """Its address, since DeepSpeed passes a new `param.data` each time."""
    try:
        return param.data_ptr() if type(param) in _tensors.ORDINARY_TYPES else id(param)
    except RuntimeError:  # sparse, or wrapped
        return 0


def _table_of(grads: Sequence[Tensor], written: Mapping[str, Sequence[Tensor]]) -> TensorTable:
    for name, column in (("grads", grads), *written.items()):
        if not isinstance(column, (list, tuple)):
            raise TypeError(f"{name} must be a list of tensors, not {type(column).__name__}")
        if len(column) != len(grads):
            raise ValueError(f"{name} has {len(column)} tensors, but grads has {len(grads)}")
    return TensorTable(grads, list(chain(*written.values())), range(len(grads)))


def _labels(written: Iterable[str]) -> Callable[[int, int], str]:
    names = [*written, "grads"]
    return lambda row, column: f"{names[column]}[{row}]"
