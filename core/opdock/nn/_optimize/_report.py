"""What `opdock.explain` returns."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import Module

from opdock import _table, ops
from opdock.nn._optimize._forward import installed
from opdock.nn._optimize._swap import PARTS, Finding, Swap
from opdock.ops import _products


class Entry(NamedTuple):
    module: str  # as in `named_modules`
    kind: str  # its class
    part: str  # empty for a module that opdock does not know
    changed: bool
    detail: str  # what runs now, or why nothing was changed


class Explanation(tuple[Entry, ...]):
    """The entries, in the model's order. As text, layers that are alike share a line."""

    def __str__(self) -> str:
        alike = defaultdict(list)
        for each in self:
            alike[each._replace(module=re.sub(r"\b\d+\b", "*", each.module))].append(each.module)
        lines = []
        for title, changed in (("Changed", True), ("Left alone", False)):
            rows = [
                (e.part or "-", str(len(names)), _name(e, names), e.kind, e.detail)
                for e, names in sorted(alike.items(), key=lambda x: (*PARTS, "").index(x[0].part))
                if e.changed == changed
            ]
            lines += [title, *_table.table(rows, indent=2, right=[1])] if rows else []
        return "\n".join(lines) or "The model has no layers."

    __repr__ = __str__


def _name(entry: Entry, names: list[str]) -> str:
    return (entry.module if len(names) > 1 else names[0]) or "(the model)"


def entries_for(name: str, module: Module, finding: Finding) -> Iterator[Entry]:
    (possible, reasons), forward = finding, installed(module)
    swap = forward.found() if forward else None
    changed = {part: _detail(module, swap, part) for part in swap.forms} if swap else {}
    left = dict.fromkeys(possible.forms if possible else (), "not asked for") | reasons
    if not (changed or left) and list(module.parameters(recurse=False)):
        left = {"": "opdock has no faster form of it"}
    for part, detail in (left | changed).items():
        yield Entry(name, type(module).__name__, part, part in changed, detail)


def _detail(module: Module, swap: Swap, part: str) -> str:
    tensor, form = next(module.parameters(), None), swap.forms[part]
    if tensor is None or tensor.is_meta:
        return form
    if part == "linear" and tensor.is_cpu:
        return _engines(tensor.dtype)
    if swap.op and not (loaded := ops.load(swap.op, tensor.device)).native:
        return f"{form}; unused on {tensor.device}, which has no kernel: {loaded.reason}"
    return form


def _engines(dtype: torch.dtype) -> str:
    forward, *backward = (_products.choose(dtype, each).name for each in _products.LAYOUTS.values())
    return f"{forward} forward, {' and '.join(dict.fromkeys(backward))} backward"
