"""The model's modules as a tree of rows: one for each place that holds a module."""

from collections.abc import Iterator

from torch import nn


class Row:
    """A module under one name."""

    def __init__(self, module: nn.Module, name: str = "", parent: "Row | None" = None) -> None:
        self.module, self.name = module, name
        #: The rows above this one, nearest first.
        self.above: tuple[Row, ...] = (parent, *parent.above) if parent else ()
        self.children = [
            Row(child, f"{name}.{key}" if name else key, self)
            for key, child in module.named_children()
            # A module may hold one that contains it.
            if all(child is not row.module for row in (self, *self.above))
        ]

    def walk(self) -> Iterator["Row"]:
        yield self
        for child in self.children:
            yield from child.walk()


def nearest(rows: list[Row], caller: Row) -> Row:
    """Of a shared module's rows, the one that this caller most likely meant."""
    if len(rows) > 1:
        for scope in (caller, *caller.above):
            if inside := [row for row in rows if row is scope or scope in row.above]:
                return min(inside, key=lambda row: len(row.above))
    return rows[0]
