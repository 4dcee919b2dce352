"""Pinned host memory for offloaded state, taken only if all of it fits."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from opdock import host
from opdock._text import describe_exception
from opdock.accelerator import get_accelerator
from opdock.errors import OpdockError

_ALIGNMENT = 64  # a cache line
_USUAL_SLAB = 1 << 30  # at most, unless one tensor needs more
# By id. Asking torch would not do, since a backend may have no pinned memory.
_made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def is_made_here(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cpu and _made.get(id(tensor)) is tensor


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def pinned_like(likes: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Uninitialised tensors with the layouts of these dense ones, for copies to `device`."""
    slabs = _pack([aligned(like.nbytes) for like in likes])
    needed = left = sum(size for size, _ in slabs)
    accelerator, tensors = get_accelerator(device), {}
    for size, offsets in slabs:
        # For each slab, since other ranks may be doing the same. Linux would kill, not refuse.
        if left > (available := host.available_memory()):
            raise _no_room(needed, f"{_in_mib(available + needed - left)} are available")
        try:
            with accelerator.use_device(device):  # or pinning would start device 0
                slab = accelerator.pin_memory(torch.empty(size, dtype=torch.uint8, device="cpu"))
        except (RuntimeError, MemoryError) as error:
            cause = describe_exception(error).partition("\n")[0]
            raise _no_room(needed, f"allocating them failed ({cause})") from error
        left -= size
        for index, offset in offsets.items():
            tensors[index] = _part_of(slab, offset, likes[index])
    _made.update((id(tensor), tensor) for tensor in tensors.values())
    return [tensors[index] for index in range(len(likes))]


def _pack(sizes: Sequence[int]) -> list[tuple[int, dict[int, int]]]:
    """Each slab's size, and its tensors' offsets. torch rounds pinned sizes up to powers of two."""
    slabs = []
    waiting = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    while waiting:
        total = sum(sizes[index] for index in waiting)
        fillable = min(_USUAL_SLAB, 1 << (max(total, 1).bit_length() - 1))
        size = max(fillable, 1 << (sizes[waiting[0]] - 1).bit_length())
        offsets, used = {}, 0
        for index in waiting:
            if used + sizes[index] <= size:
                offsets[index] = used
                used += sizes[index]
        slabs.append((size, offsets))
        waiting = [index for index in waiting if index not in offsets]
    return slabs


def _part_of(slab: Tensor, offset: int, like: Tensor) -> Tensor:
    """With a storage of its own, so that `torch.save` writes it and not the slab."""
    storage = slab.untyped_storage()[offset : offset + like.nbytes]
    with torch.inference_mode(False):  # it outlives the mode that its first step is in
        tensor = torch.empty(0, dtype=like.dtype, device="cpu")
        return tensor.set_(storage, 0, like.shape, like.stride())


def _in_mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def _no_room(needed: int, cause: str) -> OpdockError:
    return OpdockError(
        "the host has too little memory to offload this optimizer. Nothing has been changed.",
        found=f"it needs {_in_mib(needed)} of pinned memory, and {cause}",
        fix="free some host memory, give state_bits=8, or offload only some of the groups",
    )
