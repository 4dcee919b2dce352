"""The simulated machine, as OPDOCK_SIM describes it."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opdock import OpdockError

VARIABLES = ("SIM_VISIBLE_DEVICES", "OPDOCK_SIM")
TARGET = "emulator"
MULTIPROCESSORS = 4  # few, so that large tensors take the kernels' grid-stride loops
#: Capabilities that can be left out, and torch's names for the dtypes that go with each.
OPTIONAL_DTYPES = {"bf16": ["bfloat16"], "fp16": ["float16"], "fp64": ["float64", "complex128"]}

_MOST_DEVICES = 16  # kMostDevices in device/sim.h
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


class Machine(NamedTuple):
    devices: int = 2
    memory: int = 8 << 30  # bytes, of each device
    warp: int = 32
    without: Sequence[str] = ()
    timeout: int = 30  # seconds, for one block of a kernel
    races: str = "raise"  # between streams, or the host and a copy
    visible: Sequence[int] = ()


def _number(text: str, most: int) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= most else None


def _bytes(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([a-z]*)", text)
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    return size if 0 < size < 2**62 else None


def _dtypes(text: str) -> list[str] | None:
    names = list(filter(None, text.split(",")))
    return names if set(names) <= OPTIONAL_DTYPES.keys() else None


# How each setting is read, and what it takes. A reader gives None for a bad value.
_SETTINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "devices": (lambda text: _number(text, _MOST_DEVICES), f"a number from 1 to {_MOST_DEVICES}"),
    "memory": (_bytes, "a size such as 512MiB or 1.5GB"),
    "warp": ({"32": 32, "64": 64}.get, "32 or 64"),
    "without": (_dtypes, f"any of {','.join(OPTIONAL_DTYPES)}"),
    "timeout": (lambda text: _number(text, 10**6), "a whole number of seconds above 0"),
    "races": ({"raise": "raise", "ignore": "ignore"}.get, "raise or ignore"),
}


def from_environment() -> Machine:
    machine = Machine(**_parse(os.environ.get("OPDOCK_SIM", "")))
    return machine._replace(visible=_visible(machine.devices))


def _parse(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for word in text.split():
        name, equals, value = word.lower().partition("=")
        if not equals or name not in _SETTINGS:
            raise OpdockError(
                "OPDOCK_SIM cannot be read.",
                found=f"{word!r} is not NAME=VALUE, for a NAME among {', '.join(_SETTINGS)}",
                fix="write it like 'devices=2 memory=1GiB warp=64 without=fp64,bf16'",
            )
        read, wanted = _SETTINGS[name]
        if name in settings or read(value) is None:
            raise OpdockError(
                "OPDOCK_SIM cannot be read.",
                found=f"{word!r} is " + ("given twice" if name in settings else "not valid"),
                fix=f"give {name} once, as {wanted}, with spaces between settings",
            )
        settings[name] = read(value)
    return settings


def _visible(count: int) -> list[int]:
    numbers = list(map(str, range(count)))
    mask = os.environ.get("SIM_VISIBLE_DEVICES", ",".join(numbers))
    named = mask.replace(" ", "").split(",")
    if not set(named) <= set(numbers) or len(set(named)) < len(named):
        raise OpdockError(
            "SIM_VISIBLE_DEVICES is not a list of distinct devices.",
            found=f"it is {mask!r}, and the devices are {','.join(numbers)}",
            fix="list some of those, each once, or unset it",
        )
    return list(map(int, named))
