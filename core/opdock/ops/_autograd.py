"""What differentiable ops share: the rules for checkpointing and for torch.func.

Checkpointing matches the tensors that a forward pass saves with those of its recomputation, by
order alone. So what an op saves there may depend on its tensors, and on nothing else.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

from opdock.ops import _tensors

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def may_be_checkpointed() -> bool:
    """Whether hooks take the saved tensors, as they do in both of checkpointing's passes."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    if _top_hooks is not None:
        return _top_hooks(True) is not None
    try:  # an older torch tells only by refusing this
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


def is_checkpointed(tensors: Sequence[Tensor]) -> bool:
    """Whether a call must save its tensors in the usual way, whatever transform is active."""
    return (
        may_be_checkpointed()
        and any(each.requires_grad for each in tensors)
        and not any(map(_tensors.is_wrapped, tensors))
        and all(forward_ad.unpack_dual(each).tangent is None for each in tensors)
    )


def is_transforming(tensors: Sequence[Tensor]) -> bool:
    """Whether torch.func or forward-mode gradients are at work."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_compiling() and any(map(_tensors.is_wrapped, tensors))


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """For tensors that torch.func has not wrapped, as in a recomputation that `vmap` sets off."""
    if torch._C._are_functorch_transforms_active():
        return temporarily_clear_interpreter_stack()
    return contextlib.nullcontext()


def keeps_graph() -> bool:
    """In a backward pass: whether another may need the same saved tensors."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """None if autocast is off for its device."""
    kind = tensor.device.type
    is_on = (
        kind != "meta" and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    )
    return torch.get_autocast_dtype(kind) if is_on else None


def as_autocast_would(*tensors: Any) -> Sequence[Any]:
    """The arguments of a matrix product, in the dtype that autocast gives torch's own."""
    if (dtype := autocast_dtype(tensors[0])) is None:
        return tensors
    return [
        each.to(dtype) if each is not None and each.dtype in _tensors.NATIVE_DTYPES else each
        for each in tensors
    ]
