"""The named instruction levels. Each level's flags enable only the features that it checks for."""

import os
from typing import NamedTuple

_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


class Level(NamedTuple):
    features: frozenset[str]
    flags: tuple[str, ...]


def _x86(*features: str) -> Level:
    return Level(frozenset(features), ("-march=x86-64", *(f"-m{name}" for name in features)))


_AVX2 = ("avx", "avx2", "fma", "f16c")

#: For each machine, best first. The baseline is named for its machine, so that no bundle
#: from one machine can seem to fit another.
LEVELS = {
    "x86_64": {
        "avx512": _x86(*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
        "avx2": _x86(*_AVX2),
        "x86_64": _x86(),
    },
    "aarch64": {
        "neon": Level(frozenset({"asimd"}), ("-march=armv8-a",)),
        "aarch64": Level(frozenset(), ("-march=armv8-a", "-DOPDOCK_PORTABLE=4")),
    },
}


def machine() -> str:
    name = os.uname().machine if hasattr(os, "uname") else os.getenv("PROCESSOR_ARCHITECTURE", "")
    return _MACHINES.get(name.lower(), name.lower()) or "unknown"


def fitting_levels(machine: str, features: frozenset[str]) -> list[str]:
    levels = LEVELS.get(machine, {}).items()
    return [name for name, each in levels if each.features <= features] or [machine]
