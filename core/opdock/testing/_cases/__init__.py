"""The work that each op is checked on, against float64 torch, and then timed on beside torch.

The module `NAME.py` has `cases(device, elements)` for the built-in op `NAME`.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from opdock.ops._op import BUILT_IN, declaration


class Rivals(NamedTuple):
    ours: Callable[[], object]
    torch: Callable[[], object]
    bytes_moved: int  # the least that any implementation must read and write


class Case(NamedTuple):
    title: str
    check: Callable[[], None]  # raises OpdockError if the result is wrong
    prepare: Callable[[], Rivals]


def cases(op: str, device: torch.device, elements: int) -> Iterator[Case]:
    """`elements` is about the size of the largest tensor that is timed. Checks ignore it."""
    if op in BUILT_IN:
        yield from importlib.import_module(f"{__name__}.{op}").cases(device, elements)
    else:
        from opdock.testing._cases._examples import example_cases

        yield from example_cases(declaration(op), device)
