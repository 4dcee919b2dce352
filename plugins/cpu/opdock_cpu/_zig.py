"""The compiler that comes as a wheel: zig's clang, which builds for every platform."""

import importlib.util
import os
import sys

from opdock_cpu._levels import Level
from opdock_cpu._platforms import Platform

FIX = 'pip install "ziglang>=0.17,<0.18"'  # Windows' shell knows no other quotes
SCRIPT = os.path.join(os.path.dirname(os.path.realpath(__file__)), "_run_zig.py")
FLAGS = (
    *("-g0", "-UNDEBUG", "-fomit-frame-pointer", "-Wno-date-time"),  # these undo zig's own defaults
    *("-mllvm", "-inline-threshold=2000"),  # unlike gcc's, clang's `flatten` misses nested lambdas
)
# The kernels interleave independent vectors. To save registers, clang would run them one by one.
_KEEP_ORDER = ("-mllvm", "-enable-misched=false")
LINK_FLAGS = ("-O2", "-s")


def find() -> str | None:
    if hasattr(sys, "frozen"):  # `sys.executable` would start the program again, and not SCRIPT
        return None
    try:
        spec = importlib.util.find_spec("ziglang")
    except (ImportError, ValueError):
        return None
    for folder in (spec and spec.submodule_search_locations) or ():
        path = os.path.join(folder, "zig.exe" if os.name == "nt" else "zig")
        if os.path.isfile(path):
            return os.path.abspath(path)
    return None


def command(zig: str, platform: Platform) -> list[str]:
    python = [os.path.realpath(sys.executable), "-I", "-S"]
    return [*python, SCRIPT, zig, "-target", platform.zig_target]


def level_flags(platform: Platform, level: Level) -> list[str]:
    """zig has its own spelling of -march. On Arm, its baseline is the level's."""
    if platform.machine == "x86_64":
        return ["+".join(["-mcpu=x86_64", *sorted(level.features)]), *_KEEP_ORDER]
    return ["-mcpu=baseline", *(flag for flag in level.flags if flag.startswith("-D"))]
