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

#: For each machine, best first.
LEVELS = {
    "x86_64": {
        "avx512": _x86(*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
        "avx2": _x86(*_AVX2),
        "baseline": _x86(),
    },
    "aarch64": {
        "neon": Level(frozenset({"asimd"}), ("-march=armv8-a",)),
        "baseline": Level(frozenset(), ("-march=armv8-a", "-DOPDOCK_PORTABLE=4")),
    },
}


def machine() -> str:
    name = os.uname().machine if hasattr(os, "uname") else os.getenv("PROCESSOR_ARCHITECTURE", "")
    return _MACHINES.get(name.lower(), name.lower()) or "unknown"


def best_level(machine: str, features: frozenset[str]) -> str:
    fitting = (name for name, each in LEVELS.get(machine, {}).items() if each.features <= features)
    return next(fitting, "baseline")
