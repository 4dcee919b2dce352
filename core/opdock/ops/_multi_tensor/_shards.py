"""DTensors: kernels run on this rank's shards, and sums are completed across the other shards."""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.ops._definition import Definition
from opdock.ops._multi_tensor._batch import Batch
from opdock.ops._multi_tensor._precision import moved
from opdock.ops._multi_tensor._rows import Label
from opdock.ops._multi_tensor._table import Row, StepOptions, TensorTable, columns_of

_local = attrgetter("_local_tensor")
_layout = attrgetter("_spec")


class Spread(NamedTuple):
    """Where the rest of a tensor is. Along the mesh's other dimensions lie only replicas."""

    mesh: Any
    dims: tuple[int, ...]

    def total(self, sums: Tensor) -> Tensor:
        if not self.dims or self.mesh.get_coordinate() is None:
            return sums
        # With offloading, the shards are on the CPU and the group talks between GPUs.
        is_there = sums.device.type == self.mesh.device_type
        shared = sums.clone() if is_there else moved(sums, torch.device(self.mesh.device_type))
        for dim in self.dims:
            torch.distributed.all_reduce(shared, group=self.mesh.get_group(dim))
        return moved(shared, sums.device)


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely needed
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    return _local(tensor) if is_sharded(tensor) else tensor


def spread_of(tensor: Any) -> Spread:
    is_split = [not (each.is_replicate() or each.is_partial()) for each in tensor.placements]
    return Spread(tensor.device_mesh, tuple(dim for dim, split in enumerate(is_split) if split))


class Shards:
    """`Work` for rows whose parameters are DTensors with one `Spread`.

    With a `coded_op`, their state is 8-bit codes, in plain tensors, for this rank's shards.
    """

    def __init__(self, coded_op: Definition | None = None) -> None:
        self._batch, self._has_codes = Batch(coded_op=coded_op), coded_op is not None
        self._layouts: dict[int, tuple[Any, ...] | None] = {}  # by place; None if not reusable
        self._wrappers: list[Tensor] = []

    def bind(self, table: TensorTable, label: Label) -> None:
        if torch.is_grad_enabled():
            raise OpdockError("a step on DTensors cannot be differentiable.", fix="turn that off")
        rows = list(table)
        for index, row in enumerate(rows):
            _check(row._replace(states=()) if self._has_codes else row, index, label)
        self._spread = spread_of(rows[0].param)
        grads = [_placed_like(row.grad, row.param) for row in rows]
        self._batch.bind(self._unwrap(grads, table), label)
        for row, grad, layouts in zip(rows, grads, self._layouts_of(table), strict=True):
            self._layouts[row.place] = layouts if grad is row.grad else None

    def rebind(self, table: TensorTable) -> bool:
        try:
            if self._layouts_of(table) != list(map(self._layouts.get, table.places)):
                return False
        except AttributeError:  # one is no longer a DTensor
            return False
        return self._batch.rebind(self._unwrap(table.grads, table))

    def _layouts_of(self, table: TensorTable) -> list[tuple[Any, ...]]:
        """For each row, of its DTensors. Every rank holds the step count whole."""
        columns = columns_of(table)
        columns = columns[:2] + ([] if self._has_codes else columns[3:])
        return list(zip(*(map(_layout, each) for each in columns), strict=True))

    def _unwrap(self, grads: Sequence[Tensor], table: TensorTable) -> TensorTable:
        rows, written = len(grads), table.written
        params, steps, states = written[:rows], written[rows : 2 * rows], written[2 * rows :]
        self._wrappers = [*params, *states]
        local = [
            *map(_local, params),
            *steps,
            *(states if self._has_codes else map(_local, states)),
        ]
        return TensorTable(list(map(_local, grads)), local, table.places)

    def release(self) -> None:
        self._wrappers = []
        self._batch.release()

    def load(self, op: Definition) -> None:
        self._batch.load(op)

    def squares(self, op: Definition) -> list[Tensor]:
        if self._spread.mesh.get_coordinate() is None:
            # It would clip by a smaller norm than the others do, and its replicas would drift.
            raise OpdockError(
                "this rank cannot know the gradients' norm.",
                found=f"rank {torch.distributed.get_rank()} is outside {self._spread.mesh}",
                fix="give that mesh's parameters an optimizer of their own, and step it only on "
                "its ranks; or leave out max_grad_norm",
            )
        # One collective, however this rank happened to sort its rows.
        first, *rest = self._batch.squares(op)
        return [self._spread.total(sum((moved(each, first.device) for each in rest), first))]

    def measure(self, op: Definition, *options: Any) -> Tensor:
        return self._spread.total(self._batch.measure(op, *options))

    def run(self, op: Definition, step: StepOptions, options: Any) -> None:
        self._batch.run(op, step, options)
        torch.autograd.graph.increment_version(self._wrappers)


def _check(row: Row, index: int, label: Label) -> None:
    param: Any = row.param
    if row.step is not None and any(each.is_partial() for each in param.placements):
        raise ValueError(f"{label(index, 0)} is a partial DTensor; shard or replicate it first")
    if is_sharded(row.step):
        raise TypeError(f"{label(index, 1)} must be a plain tensor, not a DTensor")
    others: list[tuple[int, Any]] = [(-1, row.grad), *enumerate(row.states, 2)]
    for column, tensor in others:
        facts = ("shape", "device_mesh", "placements")[: 2 if column < 0 else 3]
        for fact in facts:
            if getattr(tensor, fact, None) != getattr(param, fact):
                raise ValueError(
                    f"{label(index, column)} has {fact} {getattr(tensor, fact, None)}, but "
                    f"{label(index, 0)} is a DTensor with {getattr(param, fact)}; "
                    "shard them alike, and make the optimizer after sharding the model"
                )


def _placed_like(grad: Any, param: Any) -> Tensor:
    """Tensor parallelism leaves some gradients as partial sums."""
    replicate = sys.modules["torch.distributed.tensor"].Replicate()
    wanted = tuple(replicate if each.is_partial() else each for each in param.placements)
    placed: Tensor = grad if grad.placements == wanted else grad.redistribute(placements=wanted)
    return placed
