"""How an op is declared."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opdock._text import listing

Kernel = Callable[..., Any]

BUILT_IN = ("adam", "grad_norm")


class Op(NamedTuple):
    name: str
    #: Takes a kernel and the user's arguments: checks them, then calls the kernel.
    call: Callable[..., Any]
    #: The same through `torch.library`, so that `torch.compile` can trace it.
    function: Callable[..., Any]
    #: The kernel in plain torch: the oracle of tests, and the last resort.
    reference: Kernel
    #: Makes the kernel from a loaded artifact.
    bind: Callable[[Any], Kernel]


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode, such as a FLOP counter, must see the op."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def declaration(name: str) -> Op:
    if name not in BUILT_IN:
        raise ValueError(f"there is no op named {name!r}; choose from {listing(BUILT_IN)}")
    op: Op = importlib.import_module(f"opdock.ops._{name}").OP
    return op
