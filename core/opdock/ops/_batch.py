"""Checks many tensors, and sorts them by how they can be run.

A row goes to the kernel as it is, or through dense copies, or to the reference. Checking in full
costs more than a small kernel does, so a batch can be used again while `rebind` allows.
"""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.ops import _tensors
from opdock.ops._loading import note_fallback
from opdock.ops._op import Kernel
from opdock.ops._table import Row, TensorTable, written_by

KernelFor = Callable[[torch.device], Kernel]
_address = Tensor.data_ptr


class Batch:
    """`table` holds unchecked tensors. `label` names a row's tensor in errors: (row, column)."""

    def __init__(self, table: TensorTable, label: Callable[[int, int], str]) -> None:
        rows = list(table)
        for index, row in enumerate(rows):
            _check_row(row, functools.partial(label, index))
        self._all = table
        self._direct: list[tuple[TensorTable, list[int]]] = []
        self._staged: list[int] = []
        self._by_reference: list[int] = []
        self._sort(rows)
        self._reusable = all(map(_tensors.is_plain, (*table.grads, *table.written)))
        if self._reusable:
            self._fits = _tensors.guard([*table.grads, *table.written])
            self._grad_addresses = list(map(_address, table.grads))
            self._written_addresses = list(map(_address, table.written))
            self._every_index = list(range(len(table.written)))
            self._grad_spans = list(map(_tensors.span, table.grads))

    def _sort(self, rows: Sequence[Row]) -> None:
        overlapping = _overlapping(rows)
        direct = defaultdict(list)
        for index, row in enumerate(rows):
            if index in overlapping or not _kernel_can_take(row):
                self._by_reference.append(index)
            elif row.grad.numel() == 0 or all(_lies_like(t, row.param) for t in _elementwise(row)):
                direct[row.grad.device].append(index)
            else:
                self._staged.append(index)
        for indices in direct.values():
            self._direct.append((TensorTable.of([rows[i] for i in indices]).pack(), indices))

    def rebind(self, grads: list[Tensor], written: list[Tensor]) -> bool:
        """Take these tensors in place of the last ones, if nothing that was checked has changed."""
        if not self._reusable or len(grads) != len(self._grad_addresses):
            return False
        if len(written) != len(self._written_addresses) or not self._fits(*grads, *written):
            return False
        if not _tensors.lie_at(written, self._written_addresses, self._every_index):
            return False
        addresses = list(map(_address, grads))
        if addresses != self._grad_addresses:  # as on every step, once gradients are set to None
            if not all(map(_tensors.has_memory, grads, self._grad_spans)):
                return False
            self._grad_addresses = addresses
            for table, indices in self._direct:
                whole = len(indices) == len(grads)
                table.grad_addresses = array(
                    "Q", addresses if whole else [addresses[i] for i in indices]
                )
        self._hold(grads, written)
        return True

    def release(self) -> None:
        """Let go of the tensors, so that a batch kept for later keeps no gradient alive."""
        self._all.grads = self._all.written = ()
        for table, _ in self._direct:
            table.grads = table.written = ()

    def _hold(self, grads: list[Tensor], written: list[Tensor]) -> None:
        self._all.grads, self._all.written = grads, written
        count = len(grads)
        for table, indices in self._direct:
            if len(indices) == count:
                table.grads, table.written = grads, written
            else:
                table.grads = [grads[i] for i in indices]
                columns = range(0, len(written), count)
                table.written = [written[start + i] for start in columns for i in indices]

    def load(self, kernel_for: KernelFor) -> None:
        """Find the kernels now, so that a failure to build comes before any change."""
        for table, _ in self._direct:
            kernel_for(table.device)
        for index in self._staged:
            kernel_for(self._all.grads[index].device)
        for index in self._by_reference:
            for tensor in _elementwise(self._all[index]):
                if _tensors.changes_behaviour(type(tensor)) and not _tensors.holds_no_data(tensor):
                    kind = type(tensor).__name__
                    note_fallback("an op", OpdockError(f"kernels take plain tensors, not {kind}."))

    def read(self, kernel_for: KernelFor, reference: Kernel) -> list[Any]:
        """Call a kernel that only reads gradients on every row, and list its results."""
        results = [kernel_for(table.device)(table) for table, _ in self._direct]
        for index in self._staged:
            grad = self._all.grads[index]
            table = TensorTable.of([_dense_copy(Row(grad, grad, None, (), 0))]).pack()
            results.append(kernel_for(table.device)(table))
        return results + [reference(TensorTable.of([self._all[i]])) for i in self._by_reference]

    def run(self, kernel_for: KernelFor, reference: Kernel, *options: Any) -> None:
        """Call `kernel(table, *options)` until every row is updated."""
        for table, _ in self._direct:
            kernel_for(table.device)(table, *options)
            torch.autograd.graph.increment_version(table.written)
        for index in self._staged:  # one at a time, so that the copies stay small
            row = self._all[index]
            dense = _dense_copy(row)
            table = TensorTable.of([dense]).pack()
            kernel_for(table.device)(table, *options)
            with torch.no_grad():
                for original, copy in zip(written_by(row), written_by(dense), strict=True):
                    if original is not copy:
                        original.copy_(copy)
            torch.autograd.graph.increment_version(written_by(row))
        for index in self._by_reference:
            reference(TensorTable.of([self._all[index]]), *options)


def _elementwise(row: Row) -> tuple[Tensor, ...]:
    return (row.param, row.grad, *row.states)


def _check_row(row: Row, label: Callable[[int], str]) -> None:
    """Columns count as parameter, step count, states; the gradient is -1."""
    for column, tensor in enumerate(written_by(row)):
        _tensors.check(tensor, label(column), written=True)
    _tensors.check(row.grad, label(-1), written=False)
    if row.step is None:
        return
    if row.step.numel() != 1 or row.step.is_complex():
        raise ValueError(f"{label(1)} must hold one real number, not {tuple(row.step.shape)}")
    for column, tensor in ((-1, row.grad), *enumerate(row.states, 2)):
        for fact in ("shape", "device"):
            if getattr(tensor, fact) != getattr(row.param, fact):
                raise ValueError(
                    f"{label(column)} has {fact} {getattr(tensor, fact)}, "
                    f"but {label(0)} has {getattr(row.param, fact)}; they must match"
                )
        if tensor.is_complex() != row.param.is_complex():
            raise TypeError(f"{label(column)} and {label(0)} must be both real or both complex")


def _kernel_can_take(row: Row) -> bool:
    if not all(
        _tensors.is_plain(t) and t.dtype in _tensors.NATIVE_DTYPES for t in _elementwise(row)
    ):
        return False
    return len({state.dtype for state in row.states}) <= 1 and (
        row.step is None
        or (
            _tensors.is_plain(row.step)
            and (row.step.dtype, row.step.device) == (torch.float32, row.param.device)
            and not row.step.is_neg()
        )
    )


def _lies_like(tensor: Tensor, param: Tensor) -> bool:
    return not tensor.is_neg() and _tensors.is_dense(tensor) and _tensors.same_order(tensor, param)


def _dense_copy(row: Row) -> Row:
    param = row.param
    if not _lies_like(param, param):
        param = torch.empty_like(param, memory_format=torch.contiguous_format).copy_(param.detach())

    def like_param(tensor: Tensor) -> Tensor:
        if tensor is row.param:
            return param
        if _lies_like(tensor, param):
            return tensor
        return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor.detach())

    return Row(param, like_param(row.grad), row.step, list(map(like_param, row.states)), row.place)


def _overlapping(rows: Sequence[Row]) -> set[int]:
    """Rows that may write the same memory. They must run in turn, as they would in torch."""
    found = set()
    device, reach, owner = "", 0, -1
    for place, start, end, index in sorted(_extents(rows)):
        if place == device and start < reach:
            found |= {index, owner}
        if place != device or end > reach:
            device, reach, owner = place, end, index
    return found


def _extents(rows: Sequence[Row]) -> Iterator[tuple[str, int, int, int]]:
    for index, row in enumerate(rows):
        for tensor in written_by(row):
            if _tensors.is_plain(tensor) and tensor.numel():
                start = tensor.data_ptr()
                yield str(tensor.device), start, start + _tensors.span(tensor), index
