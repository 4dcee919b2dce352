"""A profile as a tree table."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from opdock._text import printable

if TYPE_CHECKING:
    from opdock.flops._result import Profile

_PREFIXES = ("", "K", "M", "G", "T", "P", "E")


def tree_table(root: "Profile", depth: int | None) -> str:
    columns: dict[str, Callable[[Profile], str]] = {
        "calls": lambda row: str(row.calls or "-"),
        "params": lambda row: short(row.params),
        "MACs": lambda row: short(row.macs),
        "FLOPs": lambda row: short(row.flops),
        "share": lambda row: f"{row.flops / root.flops:.1%}" if root.flops else "-",
    }
    if root.backward_flops is not None:
        columns["back MACs"] = lambda row: short(row.backward_macs or 0)
        columns["back FLOPs"] = lambda row: short(row.backward_flops or 0)
    if root.latency is not None:
        columns["latency"] = lambda row: duration(row.latency or 0.0)
    rows = [["module", *columns]]
    for label, row in _labelled(root, root.name, 0, depth):
        rows.append([label, *(cell(row) for cell in columns.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in rows
    ]
    return "\n".join([*lines, "", *_totals(root)])


def _labelled(
    row: "Profile", name: str, level: int, depth: int | None
) -> Iterator[tuple[str, "Profile"]]:
    yield "  " * level + one_line(f"{name} ({row.type})" if name else row.type), row
    if level != depth:
        for child in row.children:
            key = child.name.removeprefix(f"{row.name}.")
            yield from _labelled(child, key, level + 1, depth)


def _totals(root: "Profile") -> Iterator[str]:
    def took(seconds: float | None) -> str:
        return "" if seconds is None else f", {duration(seconds)}"

    yield f"params:    {root.params:,}"
    yield f"forward:   {root.macs:,} MACs, {root.flops:,} FLOPs{took(root.latency)}"
    if root.backward_flops is not None:
        counts = f"{root.backward_macs:,} MACs, {root.backward_flops:,} FLOPs"
        yield f"backward:  {counts}{took(root.backward_latency)}"
    if root.uncounted:
        ops = ", ".join(f"{one_line(name)} x{calls}" for name, calls in root.uncounted.items())
        yield f"uncounted: {ops}"
        yield "           The totals leave these out; see opdock.flops.register_formula."


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def short(count: int) -> str:
    if count < 1000:
        return str(count)
    power = 1
    while round(count / 1000**power, 2) >= 1000 and power < len(_PREFIXES) - 1:
        power += 1
    return f"{count / 1000**power:.2f} {_PREFIXES[power]}"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3f} ms"
