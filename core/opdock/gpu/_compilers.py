"""From a vendor's list of compilers to the answers of the build hooks."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opdock.gpu._queries import ChildFailed, in_child
from opdock.hookspecs import Recipe, Sources, Step, Toolchain, Unavailable


@dataclass(frozen=True, kw_only=True)
class Compiler:
    """A compiler that was found on disk, and not yet run. A plugin lists them best first."""

    name: str
    path: str
    found: str  # how it was found: the variable's name, if the user named it in one
    version: tuple[int, ...] = ()  # empty if only starting it would tell
    rejected: str = ""  # why it cannot be used; empty if it can

    @property
    def title(self) -> str:
        return f"{self.name} {'.'.join(map(str, self.version))}".strip()


#: Starts a compiler, and returns its version and the targets that it can build. It runs in a
#: child, and raises ChildFailed or OSError if the compiler does not work.
Examine = Callable[[Compiler], tuple[Sequence[int], Sequence[str]]]


def vet_compilers(
    named: Sequence[Compiler], others: Sequence[Compiler], *, built_for: str | None, variable: str
) -> list[Compiler]:
    """List those that the user named in `variable`, then the others, and each file once.

    One of the others is rejected if its major version is not the one that torch was `built_for`.
    """
    first: dict[str, Compiler] = {}
    for compiler in (*named, *(_reject_other_major(each, built_for, variable) for each in others)):
        first.setdefault(os.path.realpath(compiler.path), compiler)
    return list(first.values())


def _reject_other_major(compiler: Compiler, built_for: str | None, variable: str) -> Compiler:
    if compiler.rejected or not (compiler.version and built_for):
        return compiler
    if str(compiler.version[0]) == built_for.partition(".")[0]:
        return compiler
    return replace(
        compiler,
        rejected=f"it is version {compiler.version[0]}, and torch was built for {built_for}; "
        f"name it in {variable} to use it all the same",
    )


def runtime_compile_command(
    compiler: Compiler, *, product: str, source: str, output: str, preload: str = ""
) -> list[str]:
    """The compiler's name is the prefix of its functions. Its options may be appended."""
    script = os.path.join(os.path.dirname(__file__), "_rtc.py")
    python = [os.path.realpath(sys.executable), "-I", "-S", script]
    return [*python, compiler.path, preload, compiler.name, product, source, output]


def recipes(
    compilers: Sequence[Compiler],
    sources: Sources,
    *,
    step: Callable[[Compiler, str], Step],
    needs_runtime: Callable[[Compiler], Sequence[int]],
    fix: str,
    variables: Sequence[str] = (),
) -> list[Recipe] | Unavailable:
    """For `opdock_recipes`: one for each usable compiler. `step` compiles one source file."""
    if len(sources.files) != 1:
        return Unavailable(
            reason=f"device code is built from one file, not {len(sources.files)}",
            fix="include the others from the first",
        )
    includes = [f"-I{os.fspath(folder)}" for folder in sources.include_dirs]
    usable = [compiler for compiler in compilers if not compiler.rejected]
    warnings = [
        f"{each.found}={os.environ[each.found]!r} is passed over, since {each.rejected}"
        for each in itertools.takewhile(lambda each: each.rejected, compilers)
        if each.found in os.environ
    ]
    found = []
    for rank, compiler in enumerate(usable):
        plain = step(compiler, os.fspath(sources.files[0]))
        full = replace(plain, command=[*plain.command, *includes, *sources.flags])
        needs = needs_runtime(compiler) if compiler.version else ()
        # Better compilers are in the key too, so that adding one causes a rebuild with it.
        tools = [each.path for each in usable[: rank + 1]]
        found.append(
            Recipe(
                toolchain=compiler.title,
                steps=[full],
                tools=tools,
                variables=variables,
                needs_runtime=needs,
                warnings=warnings,
            )
        )
    return found or Unavailable(reason=_none_usable(compilers), fix=fix)


def _none_usable(compilers: Sequence[Compiler]) -> str:
    misses = [f"{each.path}: {each.rejected}" for each in compilers]
    return "\n".join(["no compiler can be used" if misses else "no compiler was found", *misses])


def _examined(compiler: Compiler, examine: Examine) -> tuple[Compiler, Sequence[str]]:
    if compiler.rejected:
        return compiler, ()
    try:
        version, listed = in_child(examine, compiler)
    except ChildFailed as error:
        return replace(compiler, rejected=str(error)), ()
    return replace(compiler, version=tuple(version)), listed


def toolchains(compilers: Sequence[Compiler], *, examine: Examine) -> list[Toolchain]:
    """For `opdock_toolchains`: start each compiler, and say what it is or why it is rejected."""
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


def targets(
    compilers: Sequence[Compiler],
    wanted: Sequence[str],
    *,
    defaults: Sequence[str],
    examine: Examine,
    listed_as: Callable[[str], str],
    fix: str,
) -> list[str] | Unavailable:
    """For `opdock_targets`: `wanted` if each can be built; with none, the `defaults` that can.

    `listed_as` gives the name under which a compiler would list a target.
    """
    seen, offers = [], {}
    missing = list(wanted)
    for candidate in compilers:
        compiler, listed = _examined(candidate, examine)
        seen.append(compiler)
        if compiler.rejected:
            continue
        offers[compiler.title] = listed
        missing = [target for target in missing if listed_as(target) not in listed]
        chosen = list(wanted or (target for target in defaults if listed_as(target) in listed))
        if chosen and not missing:
            return chosen
    if not offers:
        return Unavailable(reason=_none_usable(seen), fix=fix)
    lines = [f"no compiler here can target {', '.join(missing or defaults)}"]
    lines += [f"{title} can target {', '.join(listed)}" for title, listed in offers.items()]
    lines += [f"{each.path} is not used: {each.rejected}" for each in seen if each.rejected]
    return Unavailable(reason="\n".join(lines), fix=f"choose among those targets, or {fix}")
