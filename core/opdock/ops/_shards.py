"""DTensors: kernels run on this rank's shards, and sums are completed across the other shards."""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.ops._batch import Batch
from opdock.ops._op import Kernel, KernelFor
from opdock.ops._rows import Label
from opdock.ops._table import Row, StepOptions, TensorTable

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
        shared = sums.clone() if is_there else sums.to(self.mesh.device_type)
        for dim in self.dims:
            torch.distributed.all_reduce(shared, group=self.mesh.get_group(dim))
        return shared.to(sums.device)


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely needed
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    return _local(tensor) if is_sharded(tensor) else tensor


def spread_of(tensor: Any) -> Spread:
    is_split = [not (each.is_replicate() or each.is_partial()) for each in tensor.placements]
    return Spread(tensor.device_mesh, tuple(dim for dim, split in enumerate(is_split) if split))


class Shards:
    """`Work` for rows whose parameters are DTensors with one `Spread`."""

    def __init__(self, table: TensorTable, label: Label) -> None:
        if torch.is_grad_enabled():
            raise OpdockError("a step on DTensors cannot be differentiable.", fix="turn that off")
        rows = list(table)
        for index, row in enumerate(rows):
            _check(row, index, label)
        self._spread = spread_of(rows[0].param)
        self._layouts = self._layouts_of(table.grads, table.written)
        self._wrappers = self._wrappers_in(table.grads, table.written)
        grads = [_placed_like(row.grad, row.param) for row in rows]
        self._reusable = all(grad is row.grad for grad, row in zip(grads, rows, strict=True))
        self._batch = Batch(TensorTable(*self._unwrap(grads, table.written), table.places), label)

    @staticmethod
    def _wrappers_in(grads: Sequence[Tensor], written: Sequence[Tensor]) -> list[Tensor]:
        """All that is written but the step counts, which every rank holds whole."""
        return [*written[: len(grads)], *written[2 * len(grads) :]]

    def _layouts_of(self, grads: Sequence[Tensor], written: Sequence[Tensor]) -> list[Any]:
        return list(map(_layout, [*grads, *self._wrappers_in(grads, written)]))

    @staticmethod
    def _unwrap(
        grads: Sequence[Tensor], written: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        rows = len(grads)
        params, steps, states = written[:rows], written[rows : 2 * rows], written[2 * rows :]
        return list(map(_local, grads)), [*map(_local, params), *steps, *map(_local, states)]

    def rebind(self, grads: list[Tensor], written: list[Tensor]) -> bool:
        try:
            if not self._reusable or self._layouts_of(grads, written) != self._layouts:
                return False
        except AttributeError:  # one is no longer a DTensor
            return False
        self._wrappers = self._wrappers_in(grads, written)
        return self._batch.rebind(*self._unwrap(grads, written))

    def release(self) -> None:
        self._wrappers = []
        self._batch.release()

    def load(self, kernel_for: KernelFor) -> None:
        self._batch.load(kernel_for)

    def squares(self, kernel_for: KernelFor, reference: Kernel) -> list[Tensor]:
        if self._spread.mesh.get_coordinate() is None:
            # It would clip by a smaller norm than the others do, and its replicas would drift.
            raise OpdockError(
                "this rank cannot know the gradients' norm.",
                found=f"rank {torch.distributed.get_rank()} is outside {self._spread.mesh}",
                fix="give that mesh's parameters an optimizer of their own, and step it only on "
                "its ranks; or leave out max_grad_norm",
            )
        # One collective, however this rank happened to sort its rows.
        first, *rest = self._batch.squares(kernel_for, reference)
        return [self._spread.total(sum((each.to(first.device) for each in rest), first))]

    def measure(self, kernel_for: KernelFor, reference: Kernel, *options: Any) -> Tensor:
        return self._spread.total(self._batch.measure(kernel_for, reference, *options))

    def run(
        self, kernel_for: KernelFor, reference: Kernel, step: StepOptions, options: Any
    ) -> None:
        self._batch.run(kernel_for, reference, step, options)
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
