"""A swap is a faster form of one module's `forward`, and knows which calls it can serve."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opdock.ops._definition import definition
from opdock.ops._loading import kernel_for
from opdock.ops._tensors import NATIVE_DTYPES, ORDINARY_TYPES, is_strided

PARTS = ("norms", "activations", "rotary", "attention", "linear", "loss", "generation")
#: The layer that makes a language model's logits. It comes and goes with "loss".
HEAD = "head"

# What a copy of a model keeps equal.
_SCALARS = (bool, int, float, str, type(None), FunctionType, BuiltinFunctionType)
_EVERY_MODULES = frozenset(vars(Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Swap:
    """Holds no module, so that copies of a model can share it."""

    #: What runs, by part, for the report.
    forms: dict[str, str]
    #: The op whose kernel it needs, if any.
    op: str = ""

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The module's result, or NotImplemented to leave this call to the module's own code."""
        raise NotImplementedError


#: A swap, or for each part that the module seems to have, why there is none.
Finding = tuple[Swap | None, dict[str, str]]
Finder = Callable[[Module, Collection[str]], Finding]
NOTHING: Finding = None, {}


def swap_of(module: Module) -> Swap | None:
    swap = getattr(vars(module).get("forward"), "swap", None)
    return swap if isinstance(swap, Swap) else None


def own_attributes(module: Module) -> dict[str, Any]:
    ours = ("forward", "_replicate_for_data_parallel")
    return {k: v for k, v in vars(module).items() if k not in _EVERY_MODULES and k not in ours}


class Settings:
    """A module's code, scalars and functions when it was checked. A swap needs them to last."""

    def __init__(self, module: Module) -> None:
        self.forward = type(module).forward
        attributes = own_attributes(module).items()
        self.scalars = {k: v for k, v in attributes if type(v) in _SCALARS}

    def hold_for(self, module: Module) -> bool:
        return type(module).forward is self.forward and self.scalars.items() <= vars(module).items()


def names_in(module: Module) -> set[str]:
    """The attributes and globals that its `forward` names."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set(code.co_names if code else ())


def reads_only_settings(module: Module) -> bool:
    """False if it uses an object, such as a config or a list, which could change unseen."""
    used = names_in(module)
    values = (value for name, value in own_attributes(module).items() if name in used)
    return all(isinstance(each, (*_SCALARS, tuple, partial, MethodType)) for each in values)


def may_be_bypassed(module: Module) -> bool:
    """Whether nobody would miss a call to it: it has no hooks, and no `forward` but ours.

    Global hooks do not count. A profiler's may be there for just one of checkpointing's passes.
    """
    attributes = vars(module)
    if any(attributes[name] for name in _HOOKS):
        return False
    return "forward" not in attributes or swap_of(module) is not None


def is_ordinary(x: Any) -> bool:
    return type(x) in ORDINARY_TYPES and x.dtype in NATIVE_DTYPES and is_strided(x)


def only_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The call's argument, if it has just one, and that is a plain tensor of rows."""
    if len(args) == 1 and not kwargs and is_ordinary(args[0]) and args[0].dim():
        return args[0]  # type: ignore[no-any-return]
    return None


def has_kernel(name: str, device: torch.device) -> bool:
    """An op's reference is no faster than a model's own code."""
    op = definition(name)
    return device.type != "meta" and kernel_for(op, device) is not op.reference
