"""gcc, clang and zig. Finding one and writing its commands starts no process; `examine` does."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from opdock import Recipe, Sources, Step, Toolchain, Unavailable
from opdock_cpu import _zig
from opdock_cpu._levels import LEVELS, Level, machine
from opdock_cpu._platforms import PLATFORMS, Platform, this_platform

_NAMES = ("c++", "g++", "clang++")
VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")
DEPFILE_FLAGS = ("-MD", "-MF")  # -MMD would leave out -isystem and -idirafter folders
_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-ffp-contract=off",  # every compiler and level then rounds alike
)
# With --as-needed, a kernel that uses nothing of libstdc++ does not depend on it.
_LINK_FLAGS = ("-shared", "-Wl,--as-needed", "-Wl,-z,defs")
# Linking with one of these adds code that makes the whole process flush small numbers to zero.
_NOT_FOR_LINKING = ("-ffast-math", "-Ofast", "-funsafe-math-optimizations")
_THIS_PROCESSOR = ("-march=native", "-mcpu=native")
NO_COMPILER = Unavailable(
    reason=f"there is no C++ compiler: CXX is not set, and PATH has no {', '.join(_NAMES)}",
    fix="install g++ or clang (apt install g++), or set CXX",
)


class Compiler(NamedTuple):
    words: tuple[str, ...]  # more than one for "ccache g++"
    found: str
    rejected: str = ""


def candidates() -> Iterator[Compiler]:
    """The system's. `CXX` alone if it is set: a compiler that was asked for is never replaced."""
    if setting := _setting():
        yield _from_setting(setting)
        return
    seen = set()
    for name in _NAMES:
        if (path := _which(name)) and os.path.realpath(path) not in seen:
            seen.add(os.path.realpath(path))
            yield Compiler((path,), "on PATH")


def _setting() -> str:
    return os.environ.get("CXX", "").strip()


def _from_setting(setting: str) -> Compiler:
    try:
        # A path with spaces in it is taken whole, quoted or not.
        words = [setting] if _which(setting) else shlex.split(setting)
    except ValueError as error:
        return Compiler((setting,), "CXX", f"CXX={setting!r} cannot be split into words: {error}")
    if not (program := words and _which(os.path.expanduser(words[0]))):
        return Compiler((setting,), "CXX", f"CXX={setting!r} names no program that can be run")
    return Compiler((program, *words[1:]), "CXX")


def _which(name: str) -> str | None:
    path = shutil.which(name)
    return os.path.abspath(path) if path else None


def targets(requested: str | None) -> list[str] | Unavailable:
    """The default is every level, since a bundle may be used on any processor.

    A list that starts with `PLATFORM/` is for that platform, and so is each target of the answer.
    """
    name, slash, listed = (requested or "").rpartition("/")
    platform = PLATFORMS.get(name) if slash else this_platform()
    if platform is None:
        asked = repr(name) if slash else f"{sys.platform} on {machine()}"
        return Unavailable(
            reason=f"there are no native kernels for {asked}",
            fix=f"use {', '.join(PLATFORMS)}; elsewhere the torch references serve",
        )
    levels = LEVELS[platform.machine]
    spelt = {re.sub("[-_]", "", level): level for level in levels} | {"baseline": platform.machine}
    words = re.sub("[,;'\"]", " ", listed).split()
    wanted = {word: spelt.get(re.sub("[-_]", "", word.lower())) for word in words}
    if unknown := [word for word, level in wanted.items() if level is None]:
        return Unavailable(
            reason=f"{unknown[0]!r} is not an instruction level of {platform.machine}",
            fix=f"choose from {', '.join(levels)}",
        )
    return [name + slash + level for level in levels if level in wanted.values() or not wanted]


def recipes(sources: Sources, target: str) -> list[Recipe] | Unavailable:
    verdict = targets(target)
    if isinstance(verdict, Unavailable):
        return verdict
    if native := next((flag for flag in sources.flags if flag in _THIS_PROCESSOR), None):
        return Unavailable(
            reason=f"{native} would crash other processors that share the cache or the bundle",
            fix="take it out of the op's flags; opdock sets the instruction level itself",
        )
    name, _, level_name = verdict[0].rpartition("/")
    platform = PLATFORMS.get(name) or this_platform()
    assert platform is not None
    level = LEVELS[platform.machine][level_name]
    if name or platform.system == "win32":
        return _by_zig_alone(sources, platform, level, name or "Windows")
    compilers = list(candidates())
    if compilers and compilers[0].rejected:
        return Unavailable(reason=compilers[0].rejected, fix="correct CXX, or unset it")
    found = [_system_recipe(compiler, sources, platform, level) for compiler in compilers]
    if not _setting() and (zig := _zig.find()):
        found.append(_zig_recipe(zig, sources, platform, level))
    return found or replace(NO_COMPILER, fix=f"{_zig.FIX}; or {NO_COMPILER.fix}")


def _by_zig_alone(
    sources: Sources, platform: Platform, level: Level, name: str
) -> list[Recipe] | Unavailable:
    """Another compiler knows only its own system, and would tie a wheel to this machine's glibc.

    On Windows, gcc misaligns AVX values on the stack, and MSVC has no vector types.
    """
    why = f"kernels for {name} are built by ziglang"
    if not (zig := _zig.find()):
        reason = f"there is no C++ compiler: {why}, which is not installed"
        return Unavailable(reason=reason, fix=_zig.FIX)
    warnings = [f"CXX is passed over, since {why}"] if _setting() else []
    return [replace(_zig_recipe(zig, sources, platform, level), warnings=warnings)]


def _system_recipe(
    compiler: Compiler, sources: Sources, platform: Platform, level: Level
) -> Recipe:
    is_linux = platform.system == "linux"
    oldest = () if is_linux else ("-mmacosx-version-min=11.0",)  # as a wheel's tag promises
    flags, link_flags = (*level.flags, *oldest), _LINK_FLAGS if is_linux else ("-shared", *oldest)
    return Recipe(
        toolchain=shlex.join(compiler.words),
        steps=_steps(compiler.words, flags, link_flags, sources, platform),
        tools=programs_of(compiler),
        variables=VARIABLES,
    )


def _zig_recipe(zig: str, sources: Sources, platform: Platform, level: Level) -> Recipe:
    flags = [*_zig.FLAGS, *_zig.level_flags(platform, level)]
    link_flags = [*(_LINK_FLAGS if platform.system == "linux" else ["-shared"]), *_zig.LINK_FLAGS]
    return Recipe(
        toolchain="ziglang",
        steps=_steps(_zig.command(zig, platform), flags, link_flags, sources, platform),
        tools=[zig, _zig.SCRIPT],
        variables=VARIABLES,
    )


def _steps(
    compiler: Sequence[str],
    flags: Sequence[str],
    link_flags: Sequence[str],
    sources: Sources,
    platform: Platform,
) -> list[Step]:
    includes = [f"-I{os.fspath(folder)}" for folder in sources.include_dirs]
    command = [*compiler, *_FLAGS, *flags, *includes, *sources.flags]
    objects = [
        Step(
            command=[*command, *DEPFILE_FLAGS, f"{n}.d", "-c", os.fspath(file), "-o", f"{n}.o"],
            output=f"{n}.o",
            depfile=f"{n}.d",
        )
        for n, file in enumerate(sources.files)
    ]
    names, library = [step.output for step in objects], f"kernel{platform.suffix}"
    own_flags = [flag for flag in sources.flags if flag not in _NOT_FOR_LINKING]
    link = [*compiler, *link_flags, *names, *own_flags, "-o", library]
    return [*objects, Step(command=link, output=library, needs=names)]


def programs_of(compiler: Compiler) -> list[str]:
    return [path for word in compiler.words if (path := _which(word))]


def toolchains() -> list[Toolchain]:
    system = [] if sys.platform == "win32" else candidates()
    found = [examine(compiler, "c++17")[0] for compiler in system]
    return [*found, _examine_zig(zig)] if (zig := _zig.find()) else found


def _examine_zig(zig: str) -> Toolchain:
    from opdock import gpu

    found = Toolchain(name="ziglang", path=zig, found="the extra `compiler`")
    try:
        found = replace(found, version=gpu.output_of([zig, "version"]))
    except gpu.ChildFailed as error:
        return replace(found, rejected=str(error))
    if _setting() and sys.platform != "win32":
        return replace(found, rejected="CXX is set, so it builds only for --platform")
    return found


def examine(compiler: Compiler, standard: str) -> tuple[Toolchain, dict[str, str]]:
    """Run the compiler, and return what it is and the macros that it predefines."""
    # Predefined macros read the same in every locale, which `--version` does not.
    macros, rejected = ({}, compiler.rejected) if compiler.rejected else _macros(compiler, standard)
    is_clang = "__clang__" in macros
    parts = ("__clang_major__", "__clang_minor__") if is_clang else ("__GNUC__", "__GNUC_MINOR__")
    if not rejected and parts[0] not in macros:
        rejected = "it is neither gcc nor clang"
    found = Toolchain(
        name="c++" if rejected else "clang" if is_clang else "gcc",
        path=shlex.join(compiler.words),
        version=".".join(macros[part] for part in parts if part in macros),
        found=compiler.found,
        rejected=rejected,
    )
    return found, macros


def _macros(compiler: Compiler, standard: str) -> tuple[dict[str, str], str]:
    from opdock import gpu

    command = [*compiler.words, f"-std={standard}", "-x", "c++", "-dM", "-E", os.devnull]
    try:
        return dict(re.findall(r"#define (\w+) (\S+)", gpu.output_of(command))), ""
    except gpu.ChildFailed as error:
        return {}, f"it cannot compile {standard.upper()}: {error}"
