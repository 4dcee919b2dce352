"""What profiling returns."""

import json
from dataclasses import dataclass, field, fields
from typing import Any

from opdock.flops._cost import Cost
from opdock.flops._table import tree_table


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The counts of a module, with its children's included. `print` shows them as a tree."""

    #: As in `named_modules()`: empty for the model itself.
    name: str
    type: str
    calls: int
    params: int
    #: These three describe the forward pass. Times are in seconds; None means "not asked for".
    flops: int
    macs: int
    latency: float | None
    backward_flops: int | None
    backward_macs: int | None
    #: Measured for the whole model only.
    backward_latency: float | None
    #: The cost of each op over both passes, dearest first.
    ops: dict[str, Cost] = field(repr=False)
    #: Ops that have no formula, and how often each ran. The counts leave their work out.
    uncounted: dict[str, int]
    children: tuple["Profile", ...] = field(repr=False)

    @property
    def modules(self) -> dict[str, "Profile"]:
        """This profile and all below it, by name."""
        found = {self.name: self}
        for child in self.children:
            found |= child.modules
        return found

    def table(self, depth: int | None = None) -> str:
        """Lay out the tree, down to `depth` levels below this module."""
        _check_depth(depth)
        return tree_table(self, depth)

    def to_json(self, depth: int | None = None) -> str:
        """Give every field, with children down to `depth` levels below this module."""
        _check_depth(depth)
        return json.dumps(self._plain(depth), indent=2)

    def _plain(self, depth: int | None) -> dict[str, Any]:
        below = None if depth is None else depth - 1
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "ops": {name: {"flops": c.flops, "macs": c.macs} for name, c in self.ops.items()},
            "children": [] if depth == 0 else [child._plain(below) for child in self.children],
        }

    def __str__(self) -> str:
        return self.table()


def _check_depth(depth: object) -> None:
    if depth is not None and not isinstance(depth, int):
        raise TypeError(f"depth must be an integer or None, not {depth!r}")
    if depth is not None and depth < 0:
        raise ValueError(f"depth must be 0 or more, or None for every level, not {depth}")
