"""Finds a module's swap, and installs it as that one module's `forward`. No class is changed."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad
from torch.nn import Module

from opdock._torch_state import isolated_torch_state
from opdock.nn._optimize._attention import find_attention
from opdock.nn._optimize._generation import find_generation
from opdock.nn._optimize._layers import find_gelu, find_linear, find_norm
from opdock.nn._optimize._loss import find_loss
from opdock.nn._optimize._mlp import find_chain, find_gated
from opdock.nn._optimize._swap import Finder, Finding, Swap

_FINDERS: tuple[Finder, ...] = (
    *(find_loss, find_generation, find_attention, find_linear),
    *(find_norm, find_gelu, find_gated, find_chain),
)


def find(module: Module, parts: Collection[str]) -> Finding:
    reasons: dict[str, str] = {}
    with isolated_torch_state():
        for finder in _FINDERS:
            swap, more = finder(module, parts)
            reasons |= more
            if swap is not None:
                return swap, reasons
    return None, reasons


def _is_being_recorded() -> bool:
    """Compilers, tracers and `torch.func` get the model's own code, which they know how to fuse."""
    return (
        torch.compiler.is_compiling()
        or bool(get_eval_frame_callback())  # between two of torch.compile's graphs
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


class Forward:
    """Acts as a bound method, which a real one could not: pickling would lose its function.

    Pickled models name this class, its first two arguments and `replicate`, so those must stay.
    The swap is not stored, but found and checked again where the model is loaded.
    """

    __slots__ = ("__self__", "parts", "swap")

    def __init__(self, module: Module, parts: tuple[str, ...], swap: Swap | None = None) -> None:
        self.__self__, self.parts, self.swap = module, parts, swap

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        if not _is_being_recorded():
            result = (self.swap or self.found())(module, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return type(module).forward(module, *args, **kwargs)

    def found(self) -> Swap:
        self.swap = self.swap or find(self.__self__, self.parts)[0] or _NoSwap()
        return self.swap

    def replicate(self) -> Module:
        """DataParallel copies attributes, which would leave a replica calling the first module."""
        replica: Module = type(self.__self__)._replicate_for_data_parallel(self.__self__)
        install(replica, self.parts, self.found())
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.__self__, self.parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        module = copy.deepcopy(self.__self__, memo)
        return memo.setdefault(id(self), Forward(module, self.parts, self.swap))  # type: ignore[no-any-return]

    @property
    def __wrapped__(self) -> MethodType:
        """Trainer and `generate` read the signature."""
        return MethodType(type(self.__self__).forward, self.__self__)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this for autocast, and binds it again."""

        @functools.wraps(type(self.__self__).forward)
        def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            ours = installed(module)
            return ours(*args, **kwargs) if ours else type(module).forward(module, *args, **kwargs)

        return forward

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__globals__"):
            return getattr(inspect.unwrap(type(self.__self__).forward), name)
        raise AttributeError(name)


class _NoSwap(Swap):
    def __init__(self) -> None:
        self.forms = {}

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def installed(module: Module) -> Forward | None:
    """Found by its other attribute, since something else may have wrapped the `forward`."""
    forward = getattr(vars(module).get("_replicate_for_data_parallel"), "__self__", None)
    return forward if isinstance(forward, Forward) else None


def install(module: Module, parts: tuple[str, ...], swap: Swap | None) -> None:
    if (forward := installed(module)) and forward.__self__ is module:
        forward.parts, forward.swap = parts, swap
    else:
        forward = Forward(module, parts, swap)
        vars(module).update(forward=forward, _replicate_for_data_parallel=forward.replicate)


def uninstall(module: Module) -> None:
    if forward := installed(module):
        del vars(module)["_replicate_for_data_parallel"]
        if vars(module).get("forward") is forward:
            del vars(module)["forward"]
        if forward.__self__ is module:  # a wrapper may still call it
            forward.parts, forward.swap = (), None
