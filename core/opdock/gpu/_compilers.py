"""From a vendor's list of compilers to the answers of the build hooks."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opdock.gpu._child import ChildFailed, in_child
from opdock.hookspecs import Recipe, Sources, Step, Toolchain, Unavailable


class Compiler(NamedTuple):
    """A candidate, as its files describe it. A plugin lists them best first."""

    name: str
    path: str
    found: str  # how
    version: tuple[int, ...] = ()  # empty if only starting it would tell
    rejected: str = ""

    @property
    def title(self) -> str:
        return f"{self.name} {'.'.join(map(str, self.version))}".strip()


#: Starts a compiler, and returns its version and the targets that it can build. It runs in a
#: fork, and raises ChildFailed or OSError if the compiler does not work.
Examine = Callable[[Compiler], tuple[Sequence[int], Sequence[str]]]


def runtime_compile_command(
    compiler: Compiler, product: str, source: str, output: str, preload: str = ""
) -> list[str]:
    """The compiler's name is the prefix of its functions. Its options may be appended."""
    script = os.path.join(os.path.dirname(__file__), "_rtc.py")
    python = [os.path.realpath(sys.executable), "-I", "-S", script]
    return [*python, compiler.path, preload, compiler.name, product, source, output]


def recipes(
    compilers: Sequence[Compiler],
    sources: Sources,
    step: Callable[[Compiler, str], Step],
    needs_runtime: Callable[[Compiler], Sequence[int]],
    fix: str,
) -> list[Recipe] | Unavailable:
    """A recipe for each usable compiler. `step` compiles one source file."""
    if len(sources.files) != 1:
        return Unavailable(
            reason=f"device code is built from one file, not {len(sources.files)}",
            fix="include the others from the first",
        )
    includes = [f"-I{os.fspath(folder)}" for folder in sources.include_dirs]
    usable = [compiler for compiler in compilers if not compiler.rejected]
    found = []
    for rank, compiler in enumerate(usable):
        plain = step(compiler, os.fspath(sources.files[0]))
        full = Step(command=[*plain.command, *includes, *sources.flags], output=plain.output)
        needs = needs_runtime(compiler) if compiler.version else ()
        # Those above it count too, or its cached result would hide a compiler that was named since.
        tools = [each.path for each in usable[: rank + 1]]
        found.append(
            Recipe(toolchain=compiler.title, steps=[full], tools=tools, needs_runtime=needs)
        )
    return found or Unavailable(reason=_none_usable(compilers), fix=fix)


def _none_usable(compilers: Sequence[Compiler]) -> str:
    misses = [f"{each.path}: {each.rejected}" for each in compilers]
    return "\n".join(["no compiler can be used" if misses else "no compiler was found", *misses])


def _examined(compiler: Compiler, examine: Examine) -> tuple[Compiler, Sequence[str]]:
    if compiler.rejected:
        return compiler, ()
    try:
        version, targets = in_child(examine, compiler)
    except ChildFailed as error:
        return compiler._replace(rejected=str(error)), ()
    return compiler._replace(version=tuple(version)), targets


def describe(compilers: Sequence[Compiler], examine: Examine) -> list[Toolchain]:
    return [
        Toolchain(
            name=each.name,
            path=each.path,
            version=".".join(map(str, each.version)),
            found=each.found,
            rejected=each.rejected,
        )
        for each, _ in (_examined(compiler, examine) for compiler in compilers)
    ]


def split_targets(text: str) -> list[str]:
    """Split a list as people type it: any of `;`, `,` and space, with stray quotes."""
    return re.findall(r"[^\s;,'\"\[\]]+", re.sub(r"\s*\+\s*(?=PTX)", "+", text, flags=re.I))


def check_targets(
    compilers: Sequence[Compiler],
    examine: Examine,
    wanted: Sequence[str],
    defaults: Sequence[str],
    fix: str,
    plain: Callable[[str], str] = str,
) -> list[str] | Unavailable:
    """Return `wanted` if each can be built; if none is wanted, the `defaults` that can.

    `plain` gives the name under which a compiler would list a target.
    """
    seen, offers = [], {}
    missing = list(wanted)
    for candidate in compilers:
        compiler, targets = _examined(candidate, examine)
        seen.append(compiler)
        if compiler.rejected:
            continue
        offers[compiler.title] = targets
        missing = [target for target in missing if plain(target) not in targets]
        chosen = list(wanted or (target for target in defaults if plain(target) in targets))
        if chosen and not missing:
            return chosen
    if not offers:
        return Unavailable(reason=_none_usable(seen), fix=fix)
    lines = [f"no compiler here can target {', '.join(missing or defaults)}"]
    lines += [f"{title} can target {', '.join(targets)}" for title, targets in offers.items()]
    lines += [f"{each.path} is not used: {each.rejected}" for each in seen if each.rejected]
    return Unavailable(reason="\n".join(lines), fix=f"choose among those targets, or {fix}")
