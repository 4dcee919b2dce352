"""The current accelerator: `use_accelerator`, `set_accelerator`, OPDOCK_ACCELERATOR, the best."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from opdock import _settings, registry
from opdock._text import listing
from opdock.accelerator._accelerator import Accelerator
from opdock.errors import BackendUnavailableError

if TYPE_CHECKING:
    import torch

AcceleratorLike: TypeAlias = "str | torch.device | torch.Tensor | Accelerator"

# Alone, each of these means its plugin, even where that is not installed.
_OUR_BACKENDS = ("cpu", "cuda", "rocm", "sim")
_ANY_INDEX = ":*"  # follows the type of a torch.device that has no index


class _Remembered(NamedTuple):
    accelerator: Accelerator
    revision: int
    environment: dict[str, str | None]

    def holds(self) -> bool:
        for name, value in self.environment.items():
            if os.environ.get(name) != value:
                return False
        return self.revision == registry.revision()


_in_context: ContextVar[str | None] = ContextVar("opdock_accelerator", default=None)
_in_process: str | None = None
# A fault found later, in a build hook, must not move a running program to another device.
_remembered: dict[str | None, _Remembered] = {}


def get_accelerator(name: AcceleratorLike | None = None) -> Accelerator:
    """Return the accelerator for a backend's name, a device or a tensor; else the current one.

    "auto" is the current one too. A device, such as "cuda:1", goes by its type, and becomes the
    accelerator's `device`. What is asked for never falls back: it raises `BackendUnavailableError`.
    """
    wanted = None if name is None else _as_text(name)
    if wanted is None:
        wanted = _in_context.get() or _in_process or forced()
    remembered = _remembered.get(wanted)
    if remembered is None or not remembered.holds():
        remembered = _remembered[wanted] = _select(wanted)
    return remembered.accelerator


def set_accelerator(accelerator: AcceleratorLike | None) -> None:
    """Set what `get_accelerator()` returns in this process. None or "auto" undoes it."""
    global _in_process
    is_undone = accelerator is None or _as_text(accelerator) is None
    _in_process = None if is_undone else get_accelerator(accelerator)._address


@contextlib.contextmanager
def use_accelerator(accelerator: AcceleratorLike) -> Iterator[Accelerator]:
    """Set what `get_accelerator()` returns inside a block, in this thread or task alone."""
    chosen = get_accelerator(accelerator)
    token = _in_context.set(chosen._address)
    try:
        yield chosen
    finally:
        _in_context.reset(token)


def forced() -> str | None:
    """What OPDOCK_ACCELERATOR asks for, if anything."""
    text = _settings.forced_accelerator()
    return text and _as_text(text)


def _as_text(wanted: object) -> str | None:
    """None stands for "auto"."""
    if isinstance(wanted, str):
        text = wanted.strip().lower()
        return None if text == "auto" and text not in registry.names() else text
    if isinstance(wanted, Accelerator):
        return wanted._address
    if torch := sys.modules.get("torch"):
        device = wanted.device if isinstance(wanted, torch.Tensor) else wanted
        if isinstance(device, torch.device):
            return device.type + _ANY_INDEX if device.index is None else str(device)
    raise TypeError(
        f"name must be a backend's name such as 'cpu', a device or a tensor, not {wanted!r}"
    )


def _select(wanted: str | None) -> _Remembered:
    revision, index = registry.revision(), None
    if wanted is None:
        considered = registry.backends()
        chosen = _best(considered)
    else:
        chosen, index = find(wanted)
        considered = [chosen]
    if "torch" in sys.modules:  # so that the device type's name works at once
        registry.import_torch_module(chosen)
    watched = ["OPDOCK_DISABLE", *(v for each in considered for v in each.visibility_variables)]
    known = (each.accelerator for each in list(_remembered.values()))
    same = next((each for each in known if each.backend is chosen and each._named == index), None)
    environment = {variable: os.environ.get(variable) for variable in watched}
    return _Remembered(same or Accelerator(chosen, index), revision, environment)


def _best(backends: list[registry.Backend]) -> registry.Backend:
    choice = registry.choose(backends)
    if choice.backend is None:
        raise BackendUnavailableError(
            "no backend can be used.",
            found="\n".join(choice.trace),
            fix="remove generic from OPDOCK_DISABLE",
        )
    return choice.backend


def find(wanted: str) -> tuple[registry.Backend, int | None]:
    """The backend that a name or a device means, and the device's index if it has one."""
    kind, colon, number = wanted.partition(":")
    installed = kind in (*registry.names(), "generic")
    if not colon and (installed or kind in _OUR_BACKENDS):
        return registry.usable_backend(kind), None
    # No op is routed to generic, so `backend_for` leaves it out.
    backend = registry.backend_for(kind) or registry.choose(registry.backends(), kind).backend
    if backend is None and installed:  # as in "rocm:1"
        backend = registry.backend(kind)
    if backend and backend.state == "ready" and backend.detection:
        if colon + number in ("", _ANY_INDEX):
            return backend, None
        if number in map(str, range(len(backend.detection.devices))):
            return backend, int(number)
    raise _unknown(wanted)


def _unknown(wanted: str) -> BackendUnavailableError:
    backends = registry.backends()
    devices = dict.fromkeys(
        "cpu" if found.device_type == "cpu" else f"{found.device_type}:{device.index}"
        for found in (each.detection for each in backends)
        if found
        for device in found.devices
    )
    lines = [
        f"the devices here are {listing(devices)}",
        f"the installed backends are {listing(each.name for each in backends)}",
    ]
    if ":" not in wanted:
        return BackendUnavailableError(
            f"there is no backend named {wanted!r}, and no device of that type.",
            found="\n".join(lines),
            fix="use one of those or 'auto', or install the plugin",
        )
    unusable = (each for each in backends if each.state != "ready")
    lines += [f"{each.name} is {each.state}: {each.reason}" for each in unusable]
    return BackendUnavailableError(
        f"there is no device {wanted.removesuffix(_ANY_INDEX)!r}.",
        found="\n".join(lines),
        fix="use one of those devices or 'auto'; `opdock report` has the fix for each backend",
    )
