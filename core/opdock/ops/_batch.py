"""Checks many tensors, and sorts them by how they can be run.

A row goes to the kernel as it is, or through dense copies, or to the reference. Checking in full
costs more than a small kernel does, so a batch can be used again while `rebind` allows.
"""

import functools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from opdock.ops import _rows, _tensors
from opdock.ops._loading import note_fallback
from opdock.ops._op import Kernel, KernelFor
from opdock.ops._table import Row, StepOptions, TensorTable, some_rows, written_by

_address = Tensor.data_ptr


class Work(Protocol):
    """Checked rows. `Batch` takes dense tensors; other kinds of tensor are reduced to it."""

    def rebind(self, grads: list[Tensor], written: list[Tensor]) -> bool:
        """Take these tensors in place of the last ones, if nothing that was checked has changed."""

    def release(self) -> None:
        """Let go of the tensors, so that work kept for later keeps no gradient alive."""

    def load(self, kernel_for: KernelFor) -> None:
        """Find the kernels now, so that a failure to build comes before any change."""

    def squares(self, kernel_for: KernelFor, reference: Kernel) -> list[Tensor]:
        """Numbers that add up to the sum of the gradients' squares, from the `grad_norm` op."""

    def measure(self, kernel_for: KernelFor, reference: Kernel, *options: Any) -> Tensor:
        """Call a kernel that changes nothing and gives sums for each row, in their order."""

    def run(
        self, kernel_for: KernelFor, reference: Kernel, step: StepOptions, options: Any
    ) -> None:
        """Call `kernel(table, step, options)` until every row is updated."""


class Batch:
    """`table` holds unchecked tensors."""

    def __init__(self, table: TensorTable, label: _rows.Label) -> None:
        rows = list(table)
        for index, row in enumerate(rows):
            _rows.check_row(row, functools.partial(label, index))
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
        overlapping = _rows.overlapping(rows)
        direct = defaultdict(list)
        for index, row in enumerate(rows):
            if index in overlapping or not _rows.kernel_can_take(row):
                self._by_reference.append(index)
            elif row.grad.numel() == 0 or all(
                _rows.lies_like(t, row.param) for t in _rows.elementwise(row)
            ):
                direct[row.grad.device].append(index)
            else:
                self._staged.append(index)
        for indices in direct.values():
            self._direct.append((TensorTable.of([rows[i] for i in indices]).pack(), indices))

    def rebind(self, grads: list[Tensor], written: list[Tensor]) -> bool:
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
        self._all.grads = self._all.written = ()
        for table, _ in self._direct:
            table.grads = table.written = ()

    def _hold(self, grads: list[Tensor], written: list[Tensor]) -> None:
        self._all.grads, self._all.written = grads, written
        for table, indices in self._direct:
            table.grads, table.written = some_rows(grads, written, indices)

    def load(self, kernel_for: KernelFor) -> None:
        for table, _ in self._direct:
            kernel_for(table.device)
        for index in self._staged:
            kernel_for(self._all.grads[index].device)
        for index in self._by_reference:
            if cause := _rows.avoidable_fallback(self._all[index]):
                note_fallback("an op", cause)

    def squares(self, kernel_for: KernelFor, reference: Kernel) -> list[Tensor]:
        results = [kernel_for(table.device)(table) for table, _ in self._direct]
        for index in self._staged:
            grad = self._all.grads[index]
            table = TensorTable.of([_rows.dense_copy(Row(grad, grad, None, (), 0))]).pack()
            results.append(kernel_for(table.device)(table))
        return results + [reference(TensorTable.of([self._all[i]])) for i in self._by_reference]

    def measure(self, kernel_for: KernelFor, reference: Kernel, *options: Any) -> Tensor:
        parts = [(rows, kernel_for(table.device)(table, *options)) for table, rows in self._direct]
        for index in self._staged:
            table = TensorTable.of([_rows.dense_copy(self._all[index])]).pack()
            parts.append(([index], kernel_for(table.device)(table, *options)))
        for index in self._by_reference:
            parts.append(([index], reference(TensorTable.of([self._all[index]]), *options)))
        return in_row_order(parts)

    def run(
        self, kernel_for: KernelFor, reference: Kernel, step: StepOptions, options: Any
    ) -> None:
        for table, indices in self._direct:
            kernel_for(table.device)(table, _rows.options_for(step, indices, table.device), options)
            torch.autograd.graph.increment_version(table.written)
        for index in self._staged:  # one at a time, so that the copies stay small
            row = self._all[index]
            dense = _rows.dense_copy(row)
            table = TensorTable.of([dense]).pack()
            kernel_for(table.device)(table, _rows.options_for(step, [index], table.device), options)
            with torch.no_grad():
                for original, copy in zip(written_by(row), written_by(dense), strict=True):
                    if original is not copy:
                        original.copy_(copy)
            torch.autograd.graph.increment_version(written_by(row))
        for index in self._by_reference:
            table = TensorTable.of([self._all[index]])
            reference(table, _rows.options_for(step, [index], table.device), options)


def in_row_order(parts: Sequence[tuple[Sequence[int], Tensor]]) -> Tensor:
    """Join results for some rows each: not on the CPU if there is another device, so none waits."""
    if len(parts) <= 1:
        return parts[0][1] if parts else torch.zeros(0, 2, dtype=torch.float64, device="cpu")
    device = min((sums for _, sums in parts), key=lambda each: each.is_cpu).device
    joined = torch.cat([sums.to(device) for _, sums in parts])
    order = [index for indices, _ in parts for index in indices]
    return _rows.take(joined, sorted(range(len(order)), key=order.__getitem__))
