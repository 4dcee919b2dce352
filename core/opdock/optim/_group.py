"""Gathers one parameter group's tensors for a step, and remembers that they were checked."""

from collections.abc import Mapping, MutableMapping, Sequence
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock._log import warn_once
from opdock.errors import OpdockError
from opdock.ops._definition import Definition
from opdock.ops._multi_tensor import _step
from opdock.ops._multi_tensor._batch import Work
from opdock.ops._multi_tensor._rows import check_tensor
from opdock.ops._multi_tensor._sorting import MixedWork
from opdock.ops._multi_tensor._table import TensorTable, pick
from opdock.optim import _coded_state

EXTRAS = ("max_grad_norm", "offload", "state_bits", "state_dtype", "stochastic_rounding")

State = MutableMapping[Tensor, Any]
_grad = attrgetter("grad")


class Needs(NamedTuple):
    """What an optimizer asks of one group's tensors."""

    first_state: Mapping[str, float]
    takes_sparse: bool
    whole_tensors: bool
    coded_op: Definition | None  # steps the parameters that have 8-bit state


class GroupWork:
    def __init__(self, number: int) -> None:
        self._number = number
        self._work = MixedWork()
        self._made_for: object = None
        self._seen: set[int] = set()  # the places that `_work` has checked
        self._new_state: dict[Tensor, dict[str, Tensor]] = {}

    def gather(
        self,
        group: Mapping[str, Any],
        state: State,
        needs: Needs,
        first_place: int,
        grads: Sequence[Any] | None = None,
    ) -> Work:
        """Check the group, changing nothing. The state that it lacks waits for `keep_new_state`.

        `grads` stand in for the parameters' own.
        """
        # On many small tensors this is a third of the step, so the loops stay in C.
        params: list[Tensor] = group["params"]
        grads = list(map(_grad, params)) if grads is None else grads
        places: Sequence[int] = range(first_place, first_place + len(params))
        present = [grad is not None for grad in grads]
        if not all(present):
            params, grads = list(compress(params, present)), list(compress(grads, present))
            places = list(compress(places, present))
        columns = ("step", *needs.first_state)
        made_for = (
            first_place,
            columns,
            needs.takes_sparse,
            group.get("state_bits"),
            group.get("stochastic_rounding"),
            bool(group.get("max_grad_norm")),
        )
        if made_for != self._made_for:
            self._work, self._seen = MixedWork(needs.takes_sparse, coded_op=needs.coded_op), set()
            self._made_for = made_for
        states = list(map(state.get, params))

        def rebind() -> bool:
            try:
                written = _written(params, states, columns)
            except (KeyError, TypeError):
                return False
            return self._work.rebind(TensorTable(grads, written, places))

        def bind(rows: Sequence[int]) -> None:
            def label(row: int, column: int) -> str:
                return self._label(group, places[rows[row]] - first_place, columns, column)

            some = [params[row] for row in rows]
            for row, param in enumerate(some):
                check_tensor(param, label(row, 0), written=True)
            _check_options_suit(some, group, needs)
            for row, param in zip(rows, some, strict=True):
                held = state.get(param, {})
                if param not in self._new_state:  # it may be listed twice
                    self._new_state[param] = new_state(param, needs.first_state, group, held)
                states[row] = {**held, **self._new_state[param]}
            written = _written(some, pick(states, rows), columns)
            self._work.bind(TensorTable(pick(grads, rows), written, pick(places, rows)), label)
            self._seen.update(pick(places, rows))

        if rebind():
            return self._work
        unseen = [row for row, place in enumerate(places) if place not in self._seen]
        if 0 < len(unseen) < len(places):  # the rest have probably not changed
            bind(unseen)
            if rebind():
                return self._work
        bind(range(len(places)))
        return self._work

    def _label(
        self, group: Mapping[str, Any], index: int, columns: Sequence[str], column: int
    ) -> str:
        owner = parameter_name(self._number, group, index)
        if column == 0:
            return owner
        return f"the {(*columns, 'gradient')[column - (column > 0)]} of {owner}"

    def has_new_state(self) -> bool:
        return any(self._new_state.values())

    def keep_new_state(self, state: State) -> None:
        for param, new in self._new_state.items():
            state[param].update(new)

    def release(self) -> None:
        self._new_state = {}
        self._work.release()


def parameter_name(number: int, group: Mapping[str, Any], index: int) -> str:
    name = repr(group["param_names"][index]) if "param_names" in group else index
    return f"parameter {name} of group {number}"


def new_state(
    param: Tensor, first: Mapping[str, float], group: Mapping[str, Any], held: Mapping[str, Any]
) -> dict[str, Tensor]:
    """What the state that a parameter holds lacks: begun, converted, or moved if it has."""
    new = {}
    if not is_step_for(held.get("step"), param):
        new["step"] = step_for(held.get("step", 0), param)
    dtype = state_dtype_for(param, asked_dtype(param, group))
    converted = _coded_state.converted(param, group, held, dtype)
    new.update(converted)
    for name, value in first.items():
        if name in converted:
            continue
        if name not in held:
            start = complex(value, value) if param.is_complex() else value
            new[name] = torch.full_like(param, start, dtype=dtype)
        elif isinstance(held[name], Tensor) and held[name].device != param.device:
            new[name] = held[name].to(param.device)
    return new


def _check_options_suit(params: Sequence[Tensor], group: Mapping[str, Any], needs: Needs) -> None:
    if group.get("stochastic_rounding"):
        _step.check_rounding(params)
    check_sharding(params, group, needs)
    has_squares = list(needs.first_state) != ["exp_avg"]
    if (
        has_squares
        and not (group.get("state_dtype") or group.get("state_bits"))
        and any(p.dtype == torch.float16 for p in params)
    ):
        warn_once(
            "fp16 parameters get fp16 state, in which the squares of small gradients vanish and "
            "steps grow too large; give state_dtype=torch.float32"
        )


def check_sharding(params: Sequence[Tensor], group: Mapping[str, Any], needs: Needs) -> None:
    if any(hasattr(p, "_fsdp_flattened") for p in params):
        if needs.whole_tensors:
            raise OpdockError(
                "this optimizer needs each parameter's norm, and FSDP has flattened them.",
                fix="shard the model with fully_shard (FSDP2)",
            )
        if group.get("max_grad_norm"):
            raise OpdockError(
                "max_grad_norm would see only this rank's shard of each FSDP gradient.",
                fix="leave it out, and call the FSDP model's own clip_grad_norm_",
            )


def _written(params: list[Tensor], states: Sequence[Any], columns: Sequence[str]) -> list[Tensor]:
    written = list(params)
    for name in columns:
        written += map(itemgetter(name), states)
    return written


def asked_dtype(param: Tensor, group: Mapping[str, Any]) -> torch.dtype | None:
    """For state that is not codes. `state_bits` asks for at least fp32."""
    if group.get("state_dtype") or not group.get("state_bits"):
        return group.get("state_dtype")
    return torch.promote_types(param.dtype, torch.float32)


def state_dtype_for(param: Tensor, wanted: torch.dtype | None) -> torch.dtype:
    return param.dtype if wanted is None or param.is_complex() else wanted


def is_step_for(step: object, param: Tensor) -> bool:
    return isinstance(step, Tensor) and (step.dtype, step.device) == (torch.float32, param.device)


def step_for(count: Any, param: Tensor) -> Tensor:
    """A count lives beside its parameter, where a kernel can advance it or skip the step."""
    if isinstance(count, Tensor) and count.is_meta:
        count = 0
    number = _step.number("a state's step", count)
    return torch.scalar_tensor(number, dtype=torch.float32, device=param.device)
