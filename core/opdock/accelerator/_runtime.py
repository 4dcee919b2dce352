"""torch's module for a device type, with the gaps that small backends leave filled in."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from opdock.accelerator._host import HostRuntime
from opdock.errors import OpdockError


class Event(Protocol):
    def record(self, stream: Any = None) -> None: ...
    def wait(self, stream: Any = None) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end_event: Any) -> float: ...


class Stream(Protocol):
    def record_event(self, event: Any = None) -> Event: ...
    def wait_event(self, event: Any) -> None: ...
    def wait_stream(self, stream: Any) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Timer:
    def __init__(self, start: Event, end: Event) -> None:
        self._start, self._end = start, end
        self._ended = False

    def __enter__(self) -> "Timer":
        self._ended = False
        self._start.record()
        return self

    def __exit__(self, *exception: object) -> None:
        self._end.record()
        self._ended = True

    @property
    def seconds(self) -> float:
        """Waits until the device has done the work."""
        if not self._ended:
            raise OpdockError("the timer has no time yet.", fix="read it after its `with` block")
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


def runtime_for(device_type: str) -> object:
    if device_type == "cpu":
        return HostRuntime()
    try:
        module = torch.get_device_module(device_type)
    except RuntimeError as error:
        raise OpdockError(
            f"torch does not know the device type {device_type!r}.",
            found=str(error),
            fix="import the vendor's torch package first",
        ) from error
    return _TorchRuntime(device_type, module)


class _TorchRuntime:
    """Prefers the module's own function, then a stand-in below, then a clear error."""

    def __init__(self, device_type: str, module: Any) -> None:
        self._device_type, self._module = device_type, module
        self._stand_ins = _StandIns(module)

    def __getattr__(self, name: str) -> Any:
        # MPS has one device and no streams, and its functions take no device argument.
        is_plain = not hasattr(self._module, "Stream")
        for source in (self._stand_ins, self._module) if is_plain else (self._module,):
            if hasattr(source, name):
                return getattr(source, name)
        if name in ("is_initialized", "device"):
            return getattr(self._stand_ins, name)
        raise _Missing(f"torch.{self._device_type} has no {name}, so opdock cannot offer it.")


class _Missing(OpdockError, AttributeError):
    pass


class _StandIns:
    def __init__(self, module: Any) -> None:
        self._module = module
        host = HostRuntime(wait=lambda: module.synchronize())
        self.Stream, self.Event, self.stream = host.Stream, host.Event, host.stream
        self.current_stream, self.synchronize = host.current_stream, host.synchronize

    def is_initialized(self) -> bool:
        return True

    def set_device(self, index: int) -> None:
        if hasattr(self._module, "set_device"):
            self._module.set_device(index)

    @contextlib.contextmanager
    def device(self, index: int) -> Iterator[None]:
        before = getattr(self._module, "current_device", int)()
        self.set_device(index)
        try:
            yield
        finally:
            self.set_device(before)
