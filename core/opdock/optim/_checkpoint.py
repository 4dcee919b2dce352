"""Saves state dicts that open under `weights_only`, and loads them without casting their state.

torch still does the loading, so its hooks and its checks of the groups apply. The tensors are
taken out after the user's pre-hooks, and put back before the user's post-hooks.
"""

from collections.abc import Mapping
from enum import Enum
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opdock.ops._multi_tensor._codes import is_coded
from opdock.ops._multi_tensor._shards import is_sharded
from opdock.optim import _coded_state, _offload_state
from opdock.optim._group import EXTRAS, asked_dtype, state_dtype_for, step_for

if TYPE_CHECKING:
    from opdock.optim._optimizer import MultiTensorOptimizer

#: In a saved group whose state has dtypes that loading would not choose, such as a hook's.
_KEEP_DTYPES = "keep_state_dtypes"
_PAIRS = ("betas", "trust_limits")


def plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with Python's own types in place of NumPy's or a config library's."""
    result = {name: _plain_number(value) for name, value in options.items()}
    for name in _PAIRS:
        if hasattr(pair := result.get(name), "__len__") and not isinstance(pair, Tensor):
            kind = list if type(pair) is list else tuple  # a program may assign to a list's items
            result[name] = kind(_plain_number(result[name][i]) for i in range(len(result[name])))
    return result


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool | Enum | Tensor):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) else value


def save(optimizer: "MultiTensorOptimizer") -> dict[str, Any]:
    def tidy(_: Optimizer, saved: dict[str, Any]) -> None:
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            saved_group.update(plain(saved_group))
            names = optimizer._first_state(group)
            if any(
                held.dtype != _dtype_on_load(held, param, group)
                for param in group["params"]
                for name, held in optimizer.state.get(param, {}).items()
                if name in names and isinstance(held, Tensor) and not is_coded(held)
            ):
                saved_group[_KEEP_DTYPES] = True
            _coded_state.prepare_to_save(group["params"], saved_group, saved["state"])
            _offload_state.prepare_to_save(group, saved_group, saved["state"])

    with optimizer.register_state_dict_post_hook(tidy, prepend=True):
        return Optimizer.state_dict(optimizer)


def _dtype_on_load(saved: Tensor, param: Tensor, group: Mapping[str, Any]) -> torch.dtype:
    wider = torch.promote_types(saved.dtype, param.dtype)  # so that nothing is lost
    return state_dtype_for(param, asked_dtype(param, group) or wider)


def load(optimizer: "MultiTensorOptimizer", state_dict: dict[str, Any]) -> None:
    restored: dict[Tensor, dict[str, Tensor]] = {}

    def take_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        if not {"state", "param_groups"} <= saved.keys():
            raise ValueError(
                "this is not an optimizer's state dict: it lacks 'state' or 'param_groups'"
            )
        ours, theirs = optimizer.param_groups, saved["param_groups"]
        if [len(group["params"]) for group in ours] != [len(group["params"]) for group in theirs]:
            return saved  # torch reports this
        known = {*optimizer.defaults, *EXTRAS}
        groups, rest, offloaded = [], dict(saved["state"]), {}
        for group, saved_group in zip(ours, theirs, strict=True):
            merged = {k: v for k, v in group.items() if k in known}
            # How state is kept is this run's choice, so that a checkpoint serves either kind.
            merged |= {k: v for k, v in saved_group.items() if k not in ("state_bits", "offload")}
            if any(
                _coded_state.has_codes(saved["state"].get(key) or {}) for key in merged["params"]
            ):
                merged["fused"] = group.get("fused")  # it was saved as False, for torch's sake
            shapes = _coded_state.take_shapes(merged)
            optimizer._options(merged)
            is_overruled = any(
                merged.get(k) != saved_group.get(k) for k in ("state_dtype", "state_bits")
            )
            keep = bool(merged.pop(_KEEP_DTYPES, False)) and not is_overruled
            groups.append(merged)
            for param, key, shape in zip(group["params"], merged["params"], shapes, strict=True):
                if held := saved["state"].get(key):
                    if _coded_state.has_codes(held):
                        _coded_state.check_saved(held, param, key, shape)
                    restored[param] = _restore(optimizer, merged, param, key, held, keep)
                    restored[param] |= _offload_state.saved_master(held, param, merged)
                    taken = {*restored[param], _offload_state.MASTER}
                    rest[key] = {k: v for k, v in held.items() if k not in taken}
                    if _offload_state.is_offloaded(param, merged):
                        offloaded[param] = restored[param]
        _offload_state.pin_loaded(offloaded, optimizer.state)
        return {**saved, "state": rest, "param_groups": groups}

    def put_back(_: Optimizer) -> None:
        for param, tensors in restored.items():
            optimizer.state[param].update(tensors)

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)


def _restore(
    optimizer: "MultiTensorOptimizer",
    group: dict[str, Any],
    param: Tensor,
    key: object,
    held: dict[str, Any],
    keep_dtypes: bool,
) -> dict[str, Tensor]:
    names, ours = optimizer._first_state(group), optimizer.state.get(param, {})
    if _offload_state.is_offloaded(param, group):
        _offload_state.check_offloadable(param, f"parameter {key!r}")
        # The state goes beside the master. It is about to be pinned, so it needs no copy here.
        param, ours = _offload_state.empty_master(param, "cpu"), held
    if not optimizer._maths_counts_steps:  # so other packages' state has no count
        held = {"step": 0, **held}
    if missing := [name for name in ("step", *names) if name not in held]:
        raise ValueError(
            f"the saved state of parameter {key!r} lacks {', '.join(missing)}; "
            f"load a state dict that {type(optimizer).__name__} wrote"
        )
    tensors = {"step": step_for(held["step"], param)}
    wants_codes = _coded_state.wants_codes(param, group)
    if _coded_state.has_codes(held):
        if not wants_codes:
            dtype = asked_dtype(param, group) or torch.promote_types(param.dtype, torch.float32)
            return tensors | _coded_state.decoded(held, param, dtype)
        for name in names:
            is_ours = held[name] is ours.get(name)
            tensors[name] = held[name].to(param.device, copy=not is_ours).contiguous()
        return tensors
    for name in names:
        saved = held[name]
        if getattr(saved, "shape", None) != param.shape:
            raise ValueError(
                f"the saved {name} of parameter {key!r} has shape {getattr(saved, 'shape', None)}, "
                f"but the parameter has {param.shape}; load the checkpoint of this model"
            )
        if is_sharded(saved) != is_sharded(param):
            raise ValueError(
                f"the saved {name} of parameter {key!r} is a {type(saved).__name__}, but the "
                f"parameter is a {type(param).__name__}; to change the sharding, load it with "
                "torch.distributed.checkpoint.state_dict.set_optimizer_state_dict"
            )
    if wants_codes:
        return tensors | _coded_state.encoded(held, param)
    for name in names:
        saved = held[name]
        dtype = saved.dtype if keep_dtypes else _dtype_on_load(saved, param, group)
        # A loader that filled our own tensors in place needs no second copy of them.
        is_ours = saved is ours.get(name) and saved.dtype == dtype
        tensors[name] = saved if is_ours else torch.empty_like(param, dtype=dtype).copy_(saved)
    return tensors
