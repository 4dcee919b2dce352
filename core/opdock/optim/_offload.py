"""`offload=True`: the host keeps a device's optimizer state and master weights, and steps them.

Each bucket of masters is stepped as a small group of CPU parameters would be. `gather` and
`prepare` do all that can fail, and only `run` changes a parameter or the optimizer's state.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from opdock._torch_state import is_capturing
from opdock.errors import OpdockError
from opdock.ops import _tensors
from opdock.ops._definition import Definition
from opdock.ops._multi_tensor import _rows
from opdock.ops._multi_tensor._batch import Work
from opdock.ops._multi_tensor._sorting import MixedWork
from opdock.ops._multi_tensor._table import StepOptions, TensorTable
from opdock.optim._group import GroupWork, Needs, State, check_sharding, new_state, parameter_name
from opdock.optim._offload_masters import checksums, refresh
from opdock.optim._offload_memory import aligned, is_made_here
from opdock.optim._offload_state import (
    MASTER,
    check_offloadable,
    empty_master,
    is_master_of,
    is_offloaded,
    pin,
)
from opdock.optim._offload_streams import BUFFERS, Streams, Transfer

_BUCKET_BYTES = 16 << 20  # of weights. A parameter is never split.

Group = Mapping[str, Any]


@dataclass
class _Bucket:
    """Neighbours in one group, on one device, for one step."""

    number: int  # of the group
    group: Group
    needs: Needs
    first_place: int  # of the group
    span: range  # of the group's parameters. It does not depend on which have gradients.
    rows: dict[int, tuple[Tensor, Tensor]]  # by index: each parameter and its gradient
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    work: Work = field(init=False)

    def staging_bytes(self) -> int:
        return sum(_staging_bytes(*row) for row in self.rows.values())


class Offload:
    def __init__(self) -> None:
        self._streams: dict[torch.device, Streams] = {}
        self._buffers = [torch.empty(0, dtype=torch.uint8, device="cpu")] * BUFFERS
        self._checksums = WeakTensorKeyDictionary()  # by master, as of the last time it was true
        self._gradients: dict[int, MixedWork] = defaultdict(MixedWork)  # by group
        self._host_work: dict[tuple[int, range], GroupWork] = {}
        self._buckets: dict[torch.device, list[_Bucket]] = defaultdict(list)

    def gather(
        self, number: int, group: Group, needs: Needs, first_place: int
    ) -> tuple[Work, list[Tensor | None]]:
        """Check and take a group's parameters that are on devices.

        Returns their gradients, for the norm; and the group's others, with None for those taken.
        """
        params = group["params"]
        rest = [None if is_offloaded(param, group) else param.grad for param in params]
        taken = {}
        for device, span, indices in _cut_into_buckets(group):
            rows = {i: (params[i], params[i].grad) for i in indices if params[i].grad is not None}
            if rows:
                self._buckets[device].append(_Bucket(number, group, needs, first_place, span, rows))
                taken.update(rows)
        indices = sorted(taken)
        for index in indices:
            _check(*taken[index], parameter_name(number, group, index))
        check_sharding([param for param, _ in taken.values()], group, needs)

        work, table = (
            self._gradients[number],
            TensorTable([taken[i][1] for i in indices], (), indices),
        )
        if not work.rebind(table):
            work.bind(
                table,
                lambda row, _: f"the gradient of {parameter_name(number, group, indices[row])}",
            )
        return work, rest

    def prepare(self, state: State, op: Definition) -> None:
        """Take the host memory, check the state, load the kernels and refresh the masters."""
        if not self._buckets:
            return
        if is_capturing():
            raise OpdockError(
                "an offloaded step runs on the host, so a graph cannot capture it.",
                fix="capture the forward and backward passes, and step outside the graph",
            )
        everything = [bucket for buckets in self._buckets.values() for bucket in buckets]
        _check_apart(everything)
        self._allocate(everything, state)
        for device, buckets in self._buckets.items():
            for index, bucket in enumerate(buckets):
                _stage(bucket, self._buffers[index % BUFFERS])
                self._bind(bucket).load(op)
            if device not in self._streams:
                self._streams[device] = Streams(device)
            with self._streams[device].after_backward():
                self._refresh_masters([each for bucket in buckets for each in bucket.transfers])

    def _allocate(self, buckets: Sequence[_Bucket], state: State) -> None:
        """Pin the state that is new, or is elsewhere, and the buffers that must grow."""
        homes, sources = [], []
        for bucket in buckets:
            for index, (param, _) in bucket.rows.items():
                held = bucket.states[index] = dict(state.get(param, {}))
                for name, source in _to_pin(param, held, bucket).items():
                    homes.append((held, name))
                    sources.append((param, source))
        sizes = [0] * BUFFERS
        for in_turn in self._buckets.values():
            for index, bucket in enumerate(in_turn):
                sizes[index % BUFFERS] = max(sizes[index % BUFFERS], bucket.staging_bytes())
        short = [index for index, size in enumerate(sizes) if size > len(self._buffers[index])]
        if not (sources or short):
            return
        pinned = iter(pin(sources, next(iter(self._buckets)), [sizes[index] for index in short]))
        for held, name in homes:
            held[name] = next(pinned)
        for index in short:
            self._buffers[index] = next(pinned)

    def _bind(self, bucket: _Bucket) -> Work:
        group, span = bucket.group, bucket.span
        params = list(group["params"][span.start : span.stop])
        grads: list[Tensor | None] = [None] * len(params)
        for index, each in zip(bucket.rows, bucket.transfers, strict=True):
            params[index - span.start], grads[index - span.start] = each.master, each.host_grad
        names = group.get("param_names", range(span.stop))[span.start : span.stop]
        on_host = {**group, "params": params, "param_names": names}
        states = {held[MASTER]: held for held in bucket.states.values()}
        if (bucket.number, span) not in self._host_work:
            self._host_work[bucket.number, span] = GroupWork(bucket.number)
        work = self._host_work[bucket.number, span]
        first_place = bucket.first_place + span.start
        bucket.work = work.gather(on_host, states, bucket.needs, first_place, grads)
        work.keep_new_state(states)  # in copies, until `run`
        return bucket.work

    def _refresh_masters(self, transfers: Sequence[Transfer]) -> None:
        found = checksums([each.param for each in transfers], [each.master for each in transfers])
        for each, checksum in zip(transfers, found, strict=True):
            if self._checksums.get(each.master) != checksum:
                refresh(each.master, each.param, each.host_weights)

    def run(self, state: State, op: Definition, steps: Sequence[tuple[StepOptions, Any]]) -> None:
        """`steps` has each group's options. All groups share one pipeline on each device."""
        on_host = {}
        for buckets in self._buckets.values():
            for bucket in buckets:
                if bucket.number not in on_host:
                    on_host[bucket.number] = _on_host(*steps[bucket.number])
                for index, (param, _) in bucket.rows.items():
                    state[param].update(bucket.states[index])
        if any(step.should_skip() for step, _ in on_host.values()):
            return
        for device, buckets in self._buckets.items():

            def update(index: int, buckets: list[_Bucket] = buckets) -> None:
                buckets[index].work.run(op, *on_host[buckets[index].number])

            self._streams[device].step([bucket.transfers for bucket in buckets], update)
            params = [each.param for bucket in buckets for each in bucket.transfers]
            masters = [each.master for bucket in buckets for each in bucket.transfers]
            self._checksums.update(zip(masters, checksums(params, masters), strict=True))

    def release(self) -> None:
        """Let go of the step's tensors, so that no gradient is kept alive."""
        self._buckets.clear()
        for gradients in self._gradients.values():
            gradients.release()
        for work in self._host_work.values():
            work.release()


def _cut_into_buckets(group: Group) -> Iterator[tuple[torch.device, range, list[int]]]:
    by_device: dict[torch.device, list[list[int]]] = defaultdict(list)
    room: dict[torch.device, int] = {}
    for index, param in enumerate(group["params"]):
        if is_offloaded(param, group):
            size, device = param.numel() * param.itemsize, param.device
            if size > room.get(device, -1):
                by_device[device].append([])
                room[device] = _BUCKET_BYTES
            by_device[device][-1].append(index)
            room[device] -= size
    for device, buckets in by_device.items():
        for indices in buckets:
            yield device, range(indices[0], indices[-1] + 1), indices


def _check(param: Tensor, grad: Tensor, what: str) -> None:
    check_offloadable(param, what)
    _rows.check_tensor(param, what, written=True)
    if (grad.shape, grad.device) != (param.shape, param.device):
        raise ValueError(
            f"the gradient of {what} has shape {grad.shape} on {grad.device}, "
            f"but {what} has {param.shape} on {param.device}; they must match"
        )


def _check_apart(buckets: Sequence[_Bucket]) -> None:
    """Of two masters for the same memory, only the last one's update would count."""
    rows = [
        (bucket, index, param) for bucket in buckets for index, (param, _) in bucket.rows.items()
    ]
    extents = [
        [(str(param.device), param.data_ptr(), param.data_ptr() + _tensors.span(param))]
        if param.numel()
        else []
        for _, _, param in rows
    ]
    if shared := sorted(_rows.overlapping(extents)):
        names = (
            parameter_name(rows[row][0].number, rows[row][0].group, rows[row][1])
            for row in shared[:2]
        )
        raise OpdockError(
            f"{' and '.join(names)} lie in the same memory, so they cannot be offloaded.",
            fix="list a tied parameter once, or put these in a group with offload=False",
        )


def _to_pin(param: Tensor, held: Mapping[str, Any], bucket: _Bucket) -> dict[str, Tensor]:
    """What each tensor that needs pinned memory starts as. One on the meta device means zeros."""
    names, master = bucket.needs.first_state, held.get(MASTER)
    sources = {name: held[name] for name in names if isinstance(held.get(name), Tensor)}
    sources[MASTER] = master if is_master_of(master, param) else empty_master(param, "meta")
    if missing := [name for name in names if name not in held]:
        first = new_state(empty_master(param, "meta"), names, bucket.group, {})
        sources.update((name, first[name]) for name in missing)
    return {name: source for name, source in sources.items() if not is_made_here(source)}


def _staging_bytes(param: Tensor, grad: Tensor) -> int:
    return aligned(param.numel() * max(param.itemsize, grad.itemsize))


def _stage(bucket: _Bucket, buffer: Tensor) -> None:
    def view(start: int, master: Tensor, dtype: torch.dtype) -> Tensor:
        part = buffer[start : start + master.numel() * dtype.itemsize].view(dtype)
        return part.as_strided(master.shape, master.stride())

    start = 0
    for index, (param, grad) in bucket.rows.items():
        master = bucket.states[index][MASTER]
        weights = master if master.dtype == param.dtype else view(start, master, param.dtype)
        bucket.transfers.append(
            Transfer(param, grad, master, view(start, master, grad.dtype), weights)
        )
        start += _staging_bytes(param, grad)


def _on_host(step: StepOptions, options: Any) -> tuple[StepOptions, Any]:
    """Read the numbers that are on a device once, and not for every bucket."""
    skip = None if step.skip is None else step.skip.cpu()
    step = step._replace(grad_factor=float(step.grad_factor), skip=skip)
    return step, options._replace(lr=float(options.lr))
