"""Checks many tensors, and sorts them by how they can be run.

A row goes to the kernel as it is, or through dense copies, or to the reference. Checking in full
costs more than a small kernel does, so a batch remembers each row by its place. It can then run any
set of those rows again, for as long as their tensors match what was checked.
"""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from opdock.ops import _tensors
from opdock.ops._definition import Definition, Kernel
from opdock.ops._loading import kernel_for, note_fallback
from opdock.ops._multi_tensor import _rows
from opdock.ops._multi_tensor._precision import moved
from opdock.ops._multi_tensor._table import (
    Row,
    StepOptions,
    TensorTable,
    columns_of,
    kind_of,
    pick,
    some_rows,
    written_by,
)

_STAGED, _REFERENCE = "staged", "reference"


class Work(Protocol):
    """Checked rows. `Batch` takes dense tensors; other kinds of tensor are reduced to it."""

    def bind(self, table: TensorTable, label: _rows.Label) -> None:
        """Check these rows, and take them in place of the last ones."""

    def rebind(self, table: TensorTable) -> bool:
        """Take these rows, if each was bound before and nothing that was checked has changed."""

    def release(self) -> None:
        """Let go of the tensors, so that work kept for later keeps no gradient alive."""

    def load(self, op: Definition) -> None:
        """Find the kernels now, so that a failure to build comes before any change."""

    def squares(self, op: Definition) -> list[Tensor]:
        """Numbers that add up to the sum of the gradients' squares, from the `grad_norm` op."""

    def measure(self, op: Definition, *options: Any) -> Tensor:
        """Call a kernel that changes nothing and gives sums for each row, in their order."""

    def run(self, op: Definition, step: StepOptions, options: Any) -> None:
        """Call `kernel(table, step, options)` until every row is updated."""


def kernel_of(op: Definition, device: torch.device) -> Kernel:
    """With gradients on, the step is to be differentiated, as only the reference can be."""
    return op.reference if torch.is_grad_enabled() else kernel_for(op, device)


class _Checked(NamedTuple):
    """What checking one row found. It holds no tensor."""

    guard: Any
    route: str  # _STAGED, _REFERENCE, or the device whose kernel takes the row as it is
    elements: int
    kind: int
    grad_span: int
    addresses: list[int]  # of what is written
    extents: list[_rows.Extent]


def _describe(row: Row, reusable: bool) -> _Checked:
    route, kind, count = _REFERENCE, 0, row.grad.numel()
    if _rows.kernel_can_take(row):
        is_direct = count == 0 or _rows.needs_no_copy(row)
        route = str(row.grad.device) if is_direct else _STAGED
        kind = kind_of(row.param, row.grad, (*row.states, row.param)[0], row.place)
    tensors = row.grad, *written_by(row)
    guard, span, addresses = None, 0, [0] * len(tensors)
    if route != _REFERENCE or all(map(_tensors.is_plain, tensors)):
        guard = _tensors.guard(tensors) if reusable else None
        span, addresses = _tensors.span(row.grad), list(map(Tensor.data_ptr, tensors))
    return _Checked(guard, route, count, kind, span, addresses[1:], _rows.extents(row))


def _sort(routes: Sequence[str], overlapping: set[int]) -> dict[str, Sequence[int]]:
    if not overlapping and len(set(routes)) == 1:
        return {routes[0]: range(len(routes))}
    indices = defaultdict(list)
    for index, route in enumerate(routes):
        indices[_REFERENCE if index in overlapping else route].append(index)
    return dict(indices)


class Batch:
    """`Work` for dense tensors. It is never given an empty table.

    With a `coded_op`, its rows have 8-bit state, and that op steps them whichever one is named.
    """

    def __init__(self, reusable: bool = True, coded_op: Definition | None = None) -> None:
        self._makes_guards, self._coded_op = reusable, coded_op
        self._checked: dict[int, _Checked] = {}  # by place
        self._last_grad_address: dict[int, int] = {}
        self._may_overlap = False
        self._whole_places: Sequence[int] | None = None
        self._whole_guard: Any = None
        self._all = TensorTable((), (), ())
        self._places: Sequence[int] | None = None  # those that the tables are fully packed for
        self._grad_addresses: Sequence[int | None] = ()
        self._direct: list[tuple[TensorTable, Sequence[int]]] = []

    def bind(self, table: TensorTable, label: _rows.Label) -> None:
        self._places = self._whole_places = None
        rows = [
            self._unchanged(row) or self._check(row, functools.partial(label, index))
            for index, row in enumerate(table)
        ]
        self._checked.update(zip(table.places, rows, strict=True))
        self._may_overlap = bool(_rows.overlapping(row.extents for row in self._checked.values()))
        self._select(table.places)
        addresses = [grad.data_ptr() if _tensors.is_plain(grad) else 0 for grad in table.grads]
        self._note_grads(table.places, addresses)
        self._hold(table)

    def _check(self, row: Row, label: Callable[[int], str]) -> _Checked:
        (_rows.check_coded_row if self._coded_op else _rows.check_row)(row, label)
        return _describe(row, self._makes_guards)

    def _unchanged(self, row: Row) -> _Checked | None:
        known, written = self._checked.get(row.place), written_by(row)
        if known is None or known.guard is None or not known.guard.check(row.grad, *written):
            return None
        has_moved = list(map(Tensor.data_ptr, written)) != known.addresses
        return None if has_moved or not _tensors.has_memory(row.grad, known.grad_span) else known

    def rebind(self, table: TensorTable) -> bool:
        # On many small tensors this is a third of the step, so the loops stay in C.
        if table.places != self._places:
            try:
                self._select(table.places)
            except KeyError:
                return False
        if not self._has_guards or len(table.written) != len(self._written_addresses):
            return False
        if not self._guards_pass(table):
            return False
        if list(map(Tensor.data_ptr, table.written)) != self._written_addresses:
            return False
        addresses = list(map(Tensor.data_ptr, table.grads))
        are_new = addresses != self._grad_addresses  # at every step, if gradients are set to None
        if are_new and not all(map(_tensors.has_memory, table.grads, self._grad_spans)):
            return False
        if are_new or self._places is None:
            self._note_grads(table.places, addresses)
        self._hold(table)
        return True

    def _guards_pass(self, table: TensorTable) -> bool:
        """A guard for each row serves any set. One for them all is quicker, if a set repeats."""
        tensors = *table.grads, *table.written
        if table.places == self._whole_places and self._whole_guard.check(*tensors):
            return True
        if not all(map(type(self._guards[0]).check, self._guards, *columns_of(table))):
            return False
        if self._whole_places is None and table.places == self._places:
            self._whole_guard, self._whole_places = _tensors.guard(tensors), table.places
        return True

    def _select(self, places: Sequence[int]) -> None:
        """Sort and pack the rows at these places, from what is remembered of them."""
        self._places = None
        rows = map(self._checked.__getitem__, places)
        guards, routes, counts, kinds, spans, addresses, extents = zip(*rows, strict=True)
        columns = list(zip(*addresses, strict=True))
        self._guards, self._grad_spans = guards, spans
        self._has_guards = None not in guards
        self._grad_addresses = list(map(self._last_grad_address.get, places))
        self._written_addresses = list(chain(*columns))

        by_route = _sort(routes, _rows.overlapping(extents) if self._may_overlap else set())
        self._staged = by_route.pop(_STAGED, [])
        self._by_reference = by_route.pop(_REFERENCE, [])
        self._direct = []
        for indices in by_route.values():
            written = self._written_addresses
            if len(indices) < len(places):
                written = list(chain(*(pick(column, indices) for column in columns)))
            table = TensorTable((), (), pick(places, indices))
            table._pack_from(pick(counts, indices), pick(kinds, indices), written)
            self._direct.append((table, indices))

    def _note_grads(self, places: Sequence[int], addresses: list[int]) -> None:
        self._places = None  # in case this is interrupted
        self._last_grad_address.update(zip(places, addresses, strict=True))
        for table, indices in self._direct:
            table.grad_addresses = array("Q", pick(addresses, indices))
        self._grad_addresses, self._places = addresses, places

    def _hold(self, table: TensorTable) -> None:
        self._all = table
        for packed, indices in self._direct:
            part = some_rows(table, indices)
            packed.grads, packed.written = part.grads, part.written

    def release(self) -> None:
        self._all = TensorTable((), (), ())
        for table, _ in self._direct:
            table.grads = table.written = ()

    def load(self, op: Definition) -> None:
        op = self._coded_op or op
        for table, _ in self._direct:
            kernel_of(op, table.device)
        for index in self._staged:
            kernel_of(op, self._all.grads[index].device)
        for index in self._by_reference:
            if cause := _rows.avoidable_fallback(self._all[index]):
                note_fallback("an op", cause)

    def squares(self, op: Definition) -> list[Tensor]:
        results = [kernel_of(op, table.device)(table) for table, _ in self._direct]
        for index in self._staged:
            grad = self._all.grads[index]
            table = TensorTable.of([_rows.dense_copy(Row(grad, grad, None, (), 0))]).pack()
            results.append(kernel_of(op, table.device)(table))
        return results + [op.reference(TensorTable.of([self._all[i]])) for i in self._by_reference]

    def measure(self, op: Definition, *options: Any) -> Tensor:
        parts = [
            (rows, kernel_of(op, table.device)(table, *options)) for table, rows in self._direct
        ]
        for index in self._staged:
            table = TensorTable.of([_rows.dense_copy(self._all[index])]).pack()
            parts.append(([index], kernel_of(op, table.device)(table, *options)))
        for index in self._by_reference:
            parts.append(([index], op.reference(TensorTable.of([self._all[index]]), *options)))
        return in_row_order(parts)

    def run(self, op: Definition, step: StepOptions, options: Any) -> None:
        op = self._coded_op or op
        for table, indices in self._direct:
            kernel_of(op, table.device)(
                table, _rows.options_for(step, indices, table.device), options
            )
            torch.autograd.graph.increment_version(table.written)
        for index in self._staged:  # one at a time, so that the copies stay small
            row = self._all[index]
            dense = _rows.dense_copy(row)
            table = TensorTable.of([dense]).pack()
            kernel_of(op, table.device)(
                table, _rows.options_for(step, [index], table.device), options
            )
            with torch.no_grad():
                for original, copy in zip(written_by(row), written_by(dense), strict=True):
                    if original is not copy:
                        original.copy_(copy)
            torch.autograd.graph.increment_version(written_by(row))
        for index in self._by_reference:
            table = TensorTable.of([self._all[index]])
            op.reference(table, _rows.options_for(step, [index], table.device), options)


def in_row_order(parts: Sequence[tuple[Sequence[int], Tensor]]) -> Tensor:
    """Join results for some rows each: not on the CPU if there is another device, so none waits."""
    if len(parts) <= 1:
        return parts[0][1] if parts else torch.zeros(0, 2, dtype=torch.float64, device="cpu")
    device = min((sums for _, sums in parts), key=lambda each: each.is_cpu).device
    joined = torch.cat([moved(sums, device) for _, sums in parts])
    order = [index for indices, _ in parts for index in indices]
    return _rows.take(joined, sorted(range(len(order)), key=order.__getitem__))
