"""The one test of whether a kernel, or a read or write of a file, may address a tensor."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

#: The numbers are those of DType in opdock/types.h.
NATIVE_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
# The last two are made by torch's tracers, and take any registered op.
_KNOWN_TYPES = (*ORDINARY_TYPES, FakeTensor, FunctionalTensor)

_functorch = torch._C._functorch


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """A schema nests tensors one list deep, and pytree would cost more than a small kernel."""
    found = []
    for each in arguments:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += tensors_in(each)
    return found


def mapped(function: Callable[[Tensor], Tensor], argument: Any) -> Any:
    """The same lists and values, with the function applied to each tensor."""
    if type(argument) in (list, tuple):
        return type(argument)([mapped(function, each) for each in argument])
    return function(argument) if isinstance(argument, Tensor) else argument


@functools.cache
def changes_behaviour(kind: type) -> bool:
    """Whether a tensor subclass intercepts torch's functions, as DTensor does."""
    own = (each for each in kind.__mro__ if each not in torch.nn.Parameter.__mro__)
    hooks = (
        vars(each).get(name)
        for each in own
        for name in ("__torch_function__", "__torch_dispatch__")
    )
    return any(hook not in (None, torch._C._disabled_torch_function_impl) for hook in hooks)


def is_plain(tensor: Tensor) -> bool:
    """False for subclasses such as DTensor, and for wrappers that have no memory of their own."""
    return (
        not changes_behaviour(type(tensor))
        and not tensor.is_meta
        and not tensor._is_zerotensor()
        and not torch._is_functional_tensor(tensor)
        and not is_wrapped(tensor)
    )


def is_wrapped(tensor: Tensor) -> bool:
    """By torch.func, or by `torch.autograd.grad(is_grads_batched=True)`."""
    is_batched: bool = _functorch.is_legacy_batchedtensor(tensor)
    return is_batched or _functorch.is_functorch_wrapped_tensor(tensor)


def is_foreign(tensor: Tensor) -> bool:
    """A subclass that takes over before a registered op runs, and has no rule for it."""
    kind = type(tensor)
    return kind not in _KNOWN_TYPES and (torch.compiler.is_compiling() or changes_behaviour(kind))


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def one_of_each_kind(tensors: Iterable[Tensor]) -> list[Tensor]:
    """For tensors of one class. The rest differ from these only in shape, strides and memory."""
    keys: Any = torch._C._dispatch_keys
    return list({(keys(x).raw_repr(), x.dtype, x.device): x for x in tensors}.values())


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in some order of the dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(_walked(tensor)):
        if stride != expected:
            return False
        expected *= size
    return True


def same_order(first: Tensor, second: Tensor) -> bool:
    """For tensors of one shape: whether equal indices lie at equal distances from the start."""
    return first.stride() == second.stride() or _walked(first) == _walked(second)


def _walked(tensor: Tensor) -> list[tuple[int, int]]:
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride, size) for stride, size in pairs if size != 1]


def can_be_addressed(named: Iterable[tuple[str, Any]]) -> bool:
    """Whether a kernel can read every tensor among these arguments. Raises if nothing can."""
    answer = True
    for name, argument in named:
        for tensor in tensors_in([argument]):
            if is_plain(tensor) and is_strided(tensor):
                check_memory(tensor, name)
            else:
                answer = False
    return answer


def is_ready(tensor: Tensor, any_strides: bool = False) -> bool:
    """For a strided tensor: whether its memory holds its values, by default in row-major order."""
    return (any_strides or tensor.is_contiguous()) and not (tensor.is_neg() or tensor.is_conj())


def made_ready(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().resolve_conj().contiguous()


def can_be_written(tensor: Tensor, among: Sequence[Tensor]) -> bool:
    """Whether a kernel can write to it in place, and change none of the others."""
    storages = [each.untyped_storage().data_ptr() for each in among]
    return is_ready(tensor) and storages.count(tensor.untyped_storage().data_ptr()) == 1


def apart_from(arguments: Sequence[Any], results: Any) -> Any:
    """The results, with a copy of any that shares memory with an argument or with another."""
    seen = {each.untyped_storage() for each in tensors_in(arguments) if is_strided(each)}

    def own(tensor: Tensor) -> Tensor:
        if is_strided(tensor):
            tensor = tensor.clone() if tensor.untyped_storage() in seen else tensor
            seen.add(tensor.untyped_storage())
        return tensor

    return mapped(own, results)


def span(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum(stride * (size - 1) for stride, size in _walked(tensor))) * tensor.itemsize


def has_memory(tensor: Tensor, span: int) -> bool:
    offset = tensor.storage_offset()
    return tensor.untyped_storage().nbytes() >= (offset and offset * tensor.itemsize) + span


def holds_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def check_strided(tensor: object, what: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if not is_strided(tensor):
        raise TypeError(f"{what} is sparse or nested; make it dense first")


def check_memory(tensor: Tensor, what: str) -> None:
    """For a plain tensor. Not even torch could read one that fails."""
    if tensor.numel() and not has_memory(tensor, span(tensor)):
        raise ValueError(f"{what} has had its storage freed or shrunk; restore it first")


def check_writable(tensor: Tensor, what: str) -> None:
    if not tensor.is_contiguous() and any(stride == 0 for stride, _ in _walked(tensor)):
        raise ValueError(f"{what} is expanded, so its elements share memory; clone it first")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{what} was made in inference mode and cannot be changed; clone it first")


def guard(tensors: Sequence[Tensor]) -> Any:
    """Its `check` says whether other tensors match these plain ones, but for addresses and values.

    None if torch has no such thing. Then every call checks its tensors in full.
    """
    try:  # torch's own, in C++, is several times faster than anything possible in Python
        guards: Any = torch._C._dynamo.guards
        return guards.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
            dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
        )
    except (AttributeError, TypeError):
        return None


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, as a 1-D view."""
    # Not view(-1): that keeps the stride of a lone element, and then bytes cannot be viewed.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
