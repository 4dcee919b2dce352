"""The systems that kernels are built for, and what each needs of a compiler."""

import sys
from typing import NamedTuple

from opdock_cpu._levels import machine


class Platform(NamedTuple):
    system: str  # as `sys.platform` names it
    machine: str
    suffix: str
    zig_target: str  # with the oldest glibc or macOS that a wheel's tag promises


PLATFORMS = {
    "linux-x86_64": Platform("linux", "x86_64", ".so", "x86_64-linux-gnu.2.17"),
    "linux-aarch64": Platform("linux", "aarch64", ".so", "aarch64-linux-gnu.2.17"),
    "macos-arm64": Platform("darwin", "aarch64", ".dylib", "aarch64-macos.11.0"),
    "windows-x86_64": Platform("win32", "x86_64", ".dll", "x86_64-windows-gnu"),
}


def this_platform() -> Platform | None:
    here = sys.platform, machine()
    return next((each for each in PLATFORMS.values() if (each.system, each.machine) == here), None)
