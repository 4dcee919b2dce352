"""The program's state in torch, which our work must respect: devices, captures and generators."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C._autograd import DeviceType
from torch.utils._python_dispatch import _disable_current_modes

_MODULES = {f"torch.{name.lower()}" for name in DeviceType.__members__ if name != "CPU"}
_set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]


def started_modules() -> dict[str, Any]:
    """torch's module for each device type that the program has started. Asking starts nothing."""
    names = sys.modules.keys() & {*_MODULES, f"torch.{torch._C._get_privateuse1_backend_name()}"}
    modules = ((name.removeprefix("torch."), sys.modules[name]) for name in sorted(names))
    return {
        name: each for name, each in modules if each and getattr(each, "is_initialized", bool)()
    }


def is_capturing() -> bool:
    """Whether this thread's work is being recorded into a graph."""
    modules = started_modules().values()
    return any(getattr(each, "is_current_stream_capturing", bool)() for each in modules)


class RandomState:
    """Saves the random generators, so that work of ours need not advance them."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy and numpy.get_state(legacy=False)
        self._host = torch.get_rng_state()
        modules = {device: getattr(torch, device.type, None) for device in devices}
        self._devices = [
            (module, device, module.get_rng_state(device))
            for device, module in modules.items()
            if module is not None and hasattr(module, "get_rng_state")
        ]

    def torch_has_drawn(self) -> bool:
        return not torch.equal(self._host, torch.get_rng_state()) or not all(
            torch.equal(state, module.get_rng_state(device))
            for module, device, state in self._devices
        )

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and then go on from where the program was."""
        now = RandomState(device for _, device, _ in self._devices)
        self.restore()
        try:
            yield
        finally:
            now.restore()

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)
        torch.set_rng_state(self._host)
        for module, device, state in self._devices:
            module.set_rng_state(state, device)


@contextlib.contextmanager
def isolated_torch_state(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Turn off torch's modes, autocast, tracing and gradients, and restore the generators after."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        tracing, random_state = torch._C._get_tracing_state(), RandomState(devices)
        _set_tracing_state(None)
        try:
            yield
        finally:
            random_state.restore()
            _set_tracing_state(tracing)
