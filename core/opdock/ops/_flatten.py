"""Many tensors as one, and back. torch does the work, since a kernel of ours gained little."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from opdock.ops._tensors import check_strided


def _as_list(what: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{what} must be a list of tensors, not one tensor")
    return list(tensors)


def _check_alike(tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        check_strided(tensor, f"tensors[{index}]")
        for name, error in (("dtype", TypeError), ("device", ValueError)):
            if getattr(tensor, name) != getattr(tensors[0], name):
                raise error(
                    f"tensors[{index}] has {name} {getattr(tensor, name)}, but tensors[0] has "
                    f"{getattr(tensors[0], name)}; flatten those of each {name} apart"
                ) from None


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """Copy tensors of one dtype and device into a new 1-D tensor, each in row-major order."""
    tensors = _as_list("tensors", tensors)
    if not tensors:
        raise ValueError("flatten needs at least one tensor, to know the dtype and the device")
    if len(tensors) == 1 or torch.compiler.is_compiling():  # torch would return a view of just one
        _check_alike(tensors)
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    # The full check costs more than copying a small tensor, so it runs only to explain a failure.
    try:
        flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    except (RuntimeError, TypeError):
        _check_alike(tensors)
        raise
    if len({tensor.dtype for tensor in tensors}) > 1:  # which torch has promoted
        _check_alike(tensors)
    return flat


def unflatten(flat: Tensor, like: Iterable[Tensor]) -> list[Tensor]:
    """Cut a 1-D tensor into views, with the shapes of the tensors in `like`. Nothing is copied."""
    check_strided(flat, "flat")
    like = _as_list("like", like)
    for index, tensor in enumerate(like):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"like[{index}] must be a tensor, not {type(tensor).__name__}")
    counts = [tensor.numel() for tensor in like]
    if flat.shape != (sum(counts),):
        raise ValueError(
            f"flat must have shape ({sum(counts)},) to fill these {len(like)} tensors, "
            f"not {tuple(flat.shape)}"
        )
    if not torch.compiler.is_compiling() and 0 not in counts:
        return list(torch._utils._unflatten_dense_tensors(flat, like))
    views, start = [], 0  # torch's own would lose the shape of an empty tensor
    for tensor, count in zip(like, counts, strict=True):
        views.append(flat.narrow(0, start, count).view(tensor.shape))
        start += count
    return views
