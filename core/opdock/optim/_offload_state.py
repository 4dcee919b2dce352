"""What an offloaded parameter's state holds, and how it is saved and loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.ops import _tensors
from opdock.ops._multi_tensor._shards import is_sharded
from opdock.optim._offload_memory import is_made_here, pinned_like

#: Its key in a parameter's state. Saved state has it only for 16-bit parameters.
MASTER = "offloaded_master"


def is_offloaded(param: Tensor, group: Mapping[str, Any]) -> bool:
    return bool(group.get("offload")) and not (param.is_cpu or _tensors.holds_no_data(param))


def check_offloadable(param: Tensor, what: str) -> None:
    if is_sharded(param):
        raise OpdockError(
            f"{what} is a DTensor on {param.device}, which offload=True cannot take.",
            fix="give fully_shard offload_policy=CPUOffloadPolicy(). That keeps the shards on "
            "the host, where this optimizer steps them",
        )
    if not _tensors.is_plain(param):
        raise OpdockError(
            f"{what} is a {type(param).__name__}, and offload=True takes only plain tensors.",
            fix="put it in a group with offload=False",
        )


def _master_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def empty_master(param: Tensor, device: str) -> Tensor:
    return torch.empty_like(param, dtype=_master_dtype(param), device=device)


def is_master_of(master: object, param: Tensor) -> bool:
    wanted = param.shape, _master_dtype(param)
    return isinstance(master, Tensor) and (master.shape, master.dtype) == wanted


def pin(
    sources: Sequence[tuple[Tensor, Tensor]], device: torch.device, buffers: Sequence[int] = ()
) -> list[Tensor]:
    """A pinned copy of each parameter's tensor, and then buffers of these sizes.

    A tensor on the meta device stands for zeros.
    """
    likes = [
        torch.empty_like(
            param if each.shape == param.shape else each, dtype=each.dtype, device="meta"
        )
        for param, each in sources
    ]
    likes += [torch.empty(size, dtype=torch.uint8, device="meta") for size in buffers]
    pinned = pinned_like(likes, device)
    for (_, source), tensor in zip(sources, pinned, strict=False):
        tensor.zero_() if source.is_meta else tensor.copy_(source)
    return pinned


def prepare_to_save(
    group: Mapping[str, Any], saved_group: dict[str, Any], states: dict[Any, Any]
) -> None:
    """Leave out where the state lies, and each master that only repeats its parameter."""
    saved_group.pop("offload", None)
    for param, key in zip(group["params"], saved_group["params"], strict=True):
        if MASTER in states.get(key, {}) and not _adds_digits(states[key][MASTER], param, group):
            states[key] = {name: each for name, each in states[key].items() if name != MASTER}


def _adds_digits(master: object, param: Tensor, group: Mapping[str, Any]) -> bool:
    is_narrower = param.dtype != _master_dtype(param)
    return bool(group.get("offload")) and is_narrower and is_master_of(master, param)


def saved_master(
    held: Mapping[str, Any], param: Tensor, group: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The part of a saved state that only an offloading optimizer has a use for."""
    if not _adds_digits(held.get(MASTER), param, group):
        return {}
    master: Tensor = held[MASTER]
    # A parameter that is still on the CPU may be about to move.
    return {MASTER: master if is_offloaded(param, group) else master.to("cpu", copy=True)}


def pin_loaded(loaded: Mapping[Tensor, dict[str, Tensor]], state: Mapping[Tensor, Any]) -> None:
    """Replace these tensors by pinned copies, but those that a loader has filled in place."""
    wanted = []
    for param, held in loaded.items():
        ours = {name: each for name, each in state.get(param, {}).items() if is_made_here(each)}
        names = [name for name in held if name != "step" and held[name] is not ours.get(name)]
        wanted += [(param, name) for name in names]
        if not names and MASTER in ours and ours[MASTER].dtype == param.dtype:
            held[MASTER] = ours[MASTER]  # it was not saved, and its slab stays in any case
    if wanted:
        pinned = pin([(param, loaded[param][name]) for param, name in wanted], wanted[0][0].device)
        for (param, name), tensor in zip(wanted, pinned, strict=True):
            loaded[param][name] = tensor
