"""torch's module for a device type, with the gaps that small backends leave filled in."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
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
    def __init__(
        self, start: Event, end: Event, on_device: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._start, self._end, self._on_device = start, end, on_device
        self._ended = False

    def __enter__(self) -> "Timer":
        self._ended = False
        with self._on_device():
            self._start.record()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._on_device():
            self._end.record()
        self._ended = True

    @property
    def seconds(self) -> float:
        """Waits until the device has done the work."""
        if not self._ended:
            raise OpdockError("the timer has no time yet.", fix="read it after its `with` block")
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


def runtime_for(device_type: str, total_memory: Callable[[int], int]) -> object:
    if device_type == "cpu":
        return HostRuntime()
    try:
        module = torch.get_device_module(device_type)
    except RuntimeError as error:
        raise unknown_device_type(device_type, error) from error
    return _TorchRuntime(device_type, module, total_memory)


def unknown_device_type(device_type: str, error: RuntimeError) -> OpdockError:
    return OpdockError(
        f"torch does not know the device type {device_type!r}.",
        found=str(error),
        fix="import the vendor's torch package first; "
        "its plugin can do so for you, by naming it in Detection.torch_module",
    )


class _TorchRuntime:
    """Prefers the module's own function, then a fallback, then a clear error.

    docs/plugins.md lists them all.
    """

    def __init__(self, device_type: str, module: Any, total_memory: Callable[[int], int]) -> None:
        self._device_type, self._module = device_type, module
        self._fallbacks = _Fallbacks(self, module, total_memory)
        if not hasattr(module, "Stream"):  # as on MPS, whose functions take no device argument
            host = HostRuntime(wait=getattr(module, "synchronize", lambda: None))
            self.Stream, self.Event, self.stream = host.Stream, host.Event, host.stream
            self.current_stream, self.synchronize = host.current_stream, host.synchronize

    def __getattr__(self, name: str) -> Any:
        for source in (self._module, self._fallbacks):
            if hasattr(source, name):
                return getattr(source, name)
        missing = _Missing(
            f"torch.{self._device_type} has no {name}, so opdock cannot offer it.",
            fix=f"upgrade the vendor's torch package, or ask its maker to add {name}",
        )
        if name not in _IN_TORCH_ACCELERATOR or not hasattr(torch.accelerator, name):
            raise missing

        def through_torch_accelerator(*arguments: Any) -> Any:
            if torch.accelerator.current_accelerator() != torch.device(self._device_type):
                raise missing
            try:
                return getattr(torch.accelerator, name)(*arguments)
            except RuntimeError as error:  # its allocator or its guard does not take part
                raise missing from error

        return through_torch_accelerator


# torch answers these for any device whose C++ half implements them.
_IN_TORCH_ACCELERATOR = (
    *("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"),
    *("synchronize", "current_stream"),
)


class _Missing(OpdockError, AttributeError):
    pass


class _Fallbacks:
    """What can be worked out from a module's other functions."""

    def __init__(self, runtime: Any, module: Any, total_memory: Callable[[int], int]) -> None:
        self._runtime, self._total_memory = runtime, total_memory
        if hasattr(module, "current_allocated_memory"):
            self.memory_allocated = lambda index: module.current_allocated_memory()

    def is_initialized(self) -> bool:
        return True

    def current_device(self) -> int:
        return 0

    def set_device(self, index: int) -> None:
        if index != 0:
            raise OpdockError(
                f"device {index} cannot be made current, since its torch module has no set_device.",
                fix="name the device in each call, as in tensor.to(accelerator.torch_device(1))",
            )

    @contextlib.contextmanager
    def device(self, index: int) -> Iterator[None]:
        before = self._runtime.current_device()
        self._runtime.set_device(index)
        try:
            yield
        finally:
            self._runtime.set_device(before)

    def memory_reserved(self, index: int) -> int:
        return int(self._runtime.memory_allocated(index))

    def mem_get_info(self, index: int) -> tuple[int, int]:
        total = self._total_memory(index)
        return max(0, total - self._runtime.memory_reserved(index)), total

    def empty_cache(self) -> None:
        pass
