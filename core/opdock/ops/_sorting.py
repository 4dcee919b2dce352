"""Sorts rows by their kind of tensor (dense, sharded or sparse), and treats them as one again."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opdock.ops import _shards, _sparse
from opdock.ops._batch import Batch, Work, in_row_order
from opdock.ops._op import Kernel, KernelFor
from opdock.ops._rows import Label, elementwise, options_for
from opdock.ops._table import StepOptions, TensorTable, some_rows


def checked_work(table: TensorTable, label: Label, sparse: bool = False) -> Work:
    """Check every tensor. `sparse` allows sparse gradients."""
    kinds: dict[tuple[Callable[[TensorTable, Label], Work], object], list[int]] = defaultdict(list)
    for index, row in enumerate(table):
        if _shards.is_sharded(row.param):
            kinds[_shards.Shards, _shards.spread_of(row.param)].append(index)
        elif any(map(_shards.is_sharded, elementwise(row))):
            raise TypeError(
                f"{label(index, 0)} is a plain tensor, but its gradient or state is a DTensor"
            )
        else:
            is_sparse = sparse and _sparse.is_sparse(row.grad)
            kinds[_sparse.SparseRows if is_sparse else Batch, None].append(index)
    if len(kinds) <= 1:
        return next((kind for kind, _ in kinds), Batch)(table, label)

    def part(kind: Callable[[TensorTable, Label], Work], indices: list[int]) -> Work:
        some = TensorTable.of([table[index] for index in indices])
        return kind(some, lambda row, column: label(indices[row], column))

    return _Mixed([(indices, part(kind, indices)) for (kind, _), indices in kinds.items()])


class _Mixed:
    """The parts are in the order of their first rows, so every rank's collectives are too."""

    def __init__(self, parts: list[tuple[list[int], Work]]) -> None:
        self._parts = parts

    def rebind(self, grads: list[Tensor], written: list[Tensor]) -> bool:
        return all(work.rebind(*some_rows(grads, written, rows)) for rows, work in self._parts)

    def release(self) -> None:
        for _, work in self._parts:
            work.release()

    def load(self, kernel_for: KernelFor) -> None:
        for _, work in self._parts:
            work.load(kernel_for)

    def squares(self, kernel_for: KernelFor, reference: Kernel) -> list[Tensor]:
        return [each for _, work in self._parts for each in work.squares(kernel_for, reference)]

    def measure(self, kernel_for: KernelFor, reference: Kernel, *options: Any) -> Tensor:
        return in_row_order(
            [(rows, work.measure(kernel_for, reference, *options)) for rows, work in self._parts]
        )

    def run(
        self, kernel_for: KernelFor, reference: Kernel, step: StepOptions, options: Any
    ) -> None:
        for rows, work in self._parts:
            work.run(kernel_for, reference, options_for(step, rows), options)
