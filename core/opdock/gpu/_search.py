"""Steps of a search for compilers and libraries."""

import glob
import os
from collections.abc import Iterable

from opdock.gpu._compilers import Compiler


def matches(root: str, *patterns: str) -> list[str]:
    """Paths below `root`, which is itself no pattern."""
    base = glob.escape(root)
    return [path for each in patterns for path in sorted(glob.glob(os.path.join(base, each)))]


def without_repeats(compilers: Iterable[Compiler]) -> list[Compiler]:
    """Keep the first of several names for one file."""
    first: dict[str, Compiler] = {}
    for compiler in compilers:
        first.setdefault(os.path.realpath(compiler.path), compiler)
    return list(first.values())


def against_torch(compiler: Compiler, built_for: str | None, variable: str) -> Compiler:
    """Reject a compiler whose major version is not the one that torch was built for."""
    if compiler.rejected or not (compiler.version and built_for):
        return compiler
    if str(compiler.version[0]) == built_for.partition(".")[0]:
        return compiler
    return compiler._replace(
        rejected=f"it is version {compiler.version[0]}, and torch was built for {built_for}; "
        f"name it in {variable} to use it all the same"
    )
