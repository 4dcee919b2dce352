"""Many tensors, checked once, in the form that multi-tensor kernels take.

A table that `Batch` passes to a kernel has been checked: its tensors are plain and dense, those of
a row have one layout, and none that is written overlaps another.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from opdock.ops._tensors import NATIVE_DTYPES

T = TypeVar("T")


class Row(NamedTuple):
    """One parameter's tensors. An op that only reads gradients has just `grad`, in both places."""

    param: Tensor
    grad: Tensor
    step: Tensor | None  # the count of steps taken so far, which the kernel advances
    states: Sequence[Tensor]
    place: int  # in its optimizer; seeds stochastic rounding


class StepOptions(NamedTuple):
    """What every optimizer's step shares. Tensors stay on their device, so nothing waits."""

    grad_factor: float | Tensor = 1.0  # unscaling, clipping and `maximize`, in one
    skip: Tensor | None = None  # not zero: change nothing
    stochastic_rounding: bool = False
    rate_factors: Tensor | None = None  # one for each row, on its device; fp64 if that has it

    def should_skip(self) -> bool:
        return self.skip is not None and bool(self.skip)


class TensorTable:
    """Columns of tensors on one device. Iterating gives each `Row`."""

    def __init__(
        self,
        grads: Sequence[Tensor],
        written: Sequence[Tensor],
        places: Sequence[int],
    ) -> None:
        self.grads = grads
        self.written = written  # the columns end to end: parameters, step counts, each state
        self.places = places

    @property
    def device(self) -> torch.device:
        return self.grads[0].device

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "TensorTable":
        columns = zip(*(written_by(row) for row in rows), strict=True)
        written = [tensor for column in columns for tensor in column]
        return cls([row.grad for row in rows], written, [row.place for row in rows])

    def __len__(self) -> int:
        return len(self.grads)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:
        grad, place = self.grads[index], self.places[index]
        if not self.written:
            return Row(grad, grad, None, (), place)
        param, step, *states = self.written[index % len(self) :: len(self)]
        return Row(param, grad, step, states, place)

    def pack(self) -> "TensorTable":
        """Fill the arrays that native kernels read."""
        rows = len(self)
        params = self.written[:rows] or self.grads
        states = self.written[2 * rows : 3 * rows] or params
        self.grad_addresses = array("Q", list(map(Tensor.data_ptr, self.grads)))
        counts = map(Tensor.numel, self.grads)
        kinds = map(kind_of, params, self.grads, states, self.places)
        return self._pack_from(counts, kinds, list(map(Tensor.data_ptr, self.written)))

    def _pack_from(
        self, counts: Iterable[int], kinds: Iterable[int], written_addresses: list[int]
    ) -> "TensorTable":
        """Fill all but `grad_addresses`, from facts that are already known."""
        self.ends = array("q", accumulate(counts))
        self.kinds = array("Q", kinds)
        self.written_addresses = array("Q", written_addresses)
        self.launch_rows: dict[int, array[int]] = {}  # kept for a GPU's launches, by width
        return self


def columns_of(table: TensorTable) -> list[Sequence[Tensor]]:
    """The gradients, then each column that is written."""
    rows, written = len(table.grads), table.written
    return [table.grads, *(written[at : at + rows] for at in range(0, len(written), rows))]


def some_rows(table: TensorTable, indices: Sequence[int]) -> TensorTable:
    """A table of the rows at these indices, which are in order."""
    if len(indices) == len(table.grads):
        return table
    grads, *written = (pick(column, indices) for column in columns_of(table))
    return TensorTable(grads, list(chain(*written)), pick(table.places, indices))


def pick(column: Sequence[T], indices: Sequence[int]) -> Sequence[T]:
    """The entries at these indices, which are in order."""
    return column if len(indices) == len(column) else [column[i] for i in indices]


def written_by(row: Row) -> tuple[Tensor, ...]:
    return () if row.step is None else (row.param, row.step, *row.states)


def kind_of(param: Tensor, grad: Tensor, state: Tensor, place: int) -> int:
    """RowKind in csrc/common/multi_tensor.h."""
    code = NATIVE_DTYPES
    state_code = 0 if state.dtype == torch.uint8 else code[state.dtype]  # codes have their own op
    dtypes = code[param.dtype] | code[grad.dtype] << 8 | state_code << 16
    return dtypes | (place & 0xFFFFFFFF) << 32
