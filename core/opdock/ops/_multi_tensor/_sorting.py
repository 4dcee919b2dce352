"""Sorts rows by their kind of tensor (dense, sharded or sparse), and treats them as one again."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opdock.ops._definition import Definition
from opdock.ops._multi_tensor import _shards, _sparse
from opdock.ops._multi_tensor._batch import Batch, Work, in_row_order
from opdock.ops._multi_tensor._rows import Label, elementwise, has_codes, options_for
from opdock.ops._multi_tensor._table import StepOptions, TensorTable, some_rows

#: What makes a kind's work, how its rows are sharded, and their op if their state is codes.
_Kind = tuple[Callable[..., Work], object, Definition | None]


class MixedWork:
    """`Work` for rows of any kind.

    `sparse` allows sparse gradients. Work that is not `reusable` is quicker to bind. A
    `coded_op` allows 8-bit state, and steps the rows that have it.
    """

    def __init__(
        self, sparse: bool = False, reusable: bool = True, coded_op: Definition | None = None
    ) -> None:
        self._coded_op = coded_op
        self._sparse, self._dense = sparse, functools.partial(Batch, reusable)
        self._by_kind: dict[_Kind, Work] = {}
        self._by_place: dict[int, Work] = {}
        self._places: Sequence[int] = ()
        # In the order of their first rows, so that every rank's collectives are too.
        self._parts: list[tuple[Sequence[int], Work]] = []

    def bind(self, table: TensorTable, label: Label) -> None:
        for index, row in enumerate(table):
            coded_op = self._coded_op if has_codes(row) else None
            kind: _Kind = self._dense, None, coded_op
            if _shards.is_sharded(row.param):
                kind = _shards.Shards, _shards.spread_of(row.param), coded_op
            elif any(map(_shards.is_sharded, elementwise(row))):
                raise TypeError(
                    f"{label(index, 0)} is a plain tensor, but its gradient or state is a DTensor"
                )
            elif self._sparse and _sparse.is_sparse(row.grad):
                kind = _sparse.SparseRows, None, None
            if kind not in self._by_kind:
                self._by_kind[kind] = kind[0](coded_op) if coded_op else kind[0]()
            self._by_place[row.place] = self._by_kind[kind]
        self._split(table.places)
        for rows, work in self._parts:
            work.bind(some_rows(table, rows), functools.partial(_relabel, label, rows))

    def rebind(self, table: TensorTable) -> bool:
        if table.places != self._places:
            try:
                self._split(table.places)
            except KeyError:
                return False
        return all(work.rebind(some_rows(table, rows)) for rows, work in self._parts)

    def _split(self, places: Sequence[int]) -> None:
        if places and len(self._by_kind) == 1:
            self._parts = [(range(len(places)), work) for work in self._by_kind.values()]
        else:
            rows = defaultdict(list)
            for index, place in enumerate(places):
                rows[self._by_place[place]].append(index)
            self._parts = [(indices, work) for work, indices in rows.items()]
        self._places = places

    def release(self) -> None:
        for work in self._by_kind.values():
            work.release()

    def load(self, op: Definition) -> None:
        for _, work in self._parts:
            work.load(op)

    def squares(self, op: Definition) -> list[Tensor]:
        return [each for _, work in self._parts for each in work.squares(op)]

    def measure(self, op: Definition, *options: Any) -> Tensor:
        return in_row_order([(rows, work.measure(op, *options)) for rows, work in self._parts])

    def run(self, op: Definition, step: StepOptions, options: Any) -> None:
        for rows, work in self._parts:
            work.run(op, options_for(step, rows), options)


def _relabel(label: Label, rows: Sequence[int], row: int, column: int) -> str:
    return label(rows[row], column)
