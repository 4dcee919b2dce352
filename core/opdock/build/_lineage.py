"""Which builds of a built-in op this opdock can call, so that bundles outlive an upgrade.

Each line of `lineage.txt` is an op and a digest that its sources have had. Kernels built from
those of one op take the same arguments, and differ only in speed.
"""

from pathlib import Path

TABLE = Path(__file__).with_name("lineage.txt")


def can_stand_in(op: str, built_from: str, installed: str) -> bool:
    """Both must be listed: sources that someone has patched are never served by a stock build."""
    if built_from == installed:
        return True
    return {f"{op} {built_from}", f"{op} {installed}"} <= set(TABLE.read_text().splitlines())
