"""The CPU behind the interface of `torch.cuda`. Its work is done when a call returns."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

import torch

from opdock import host
from opdock._log import warn_once
from opdock.errors import OpdockError
from opdock.host._limits import resident_memory

Wait = Callable[[], None]


class HostEvent:
    def __init__(self, wait: Wait, enable_timing: bool = False) -> None:
        self._wait, self._enable_timing = wait, enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: "HostStream | None" = None) -> None:
        self._wait()
        self._recorded_at = time.perf_counter()

    def wait(self, stream: "HostStream | None" = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "HostEvent") -> float:
        """In milliseconds. As strict as a GPU's, so that code tested here runs there."""
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("both events must be made with enable_timing=True")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("both events must be recorded before their time is read")
        return (end_event._recorded_at - self._recorded_at) * 1000


class HostStream:
    def __init__(self, wait: Wait, priority: int = 0) -> None:
        self.synchronize, self.priority = wait, priority
        self.device = torch.device("cpu")

    def record_event(self, event: HostEvent | None = None) -> HostEvent:
        event = event or HostEvent(self.synchronize)
        event.record(self)
        return event

    def wait_event(self, event: HostEvent) -> None:
        pass

    def wait_stream(self, stream: "HostStream") -> None:
        pass

    def query(self) -> bool:
        self.synchronize()
        return True


class HostRuntime:
    """`wait` lets a device with one queue and no streams borrow these streams and events."""

    def __init__(self, wait: Wait = lambda: None) -> None:
        self._wait = wait
        self._default_stream = HostStream(wait)
        self._thread = threading.local()

    def set_device(self, index: int) -> None:
        pass

    def is_initialized(self) -> bool:
        return False

    def device(self, index: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self, index: int) -> None:
        self._wait()

    def Stream(self, index: int, priority: int) -> HostStream:
        return HostStream(self._wait, priority)

    def Event(self, enable_timing: bool) -> HostEvent:
        return HostEvent(self._wait, enable_timing)

    def current_stream(self, index: int = 0) -> HostStream:
        return getattr(self._thread, "stream", self._default_stream)

    @contextlib.contextmanager
    def stream(self, stream: HostStream) -> Iterator[None]:
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def mem_get_info(self, index: int) -> tuple[int, int]:
        return host.available_memory(), host.total_memory()

    def memory_allocated(self, index: int) -> int:
        return _resident(peak=False)

    memory_reserved = memory_allocated

    def max_memory_allocated(self, index: int) -> int:
        return _resident(peak=True)

    def reset_peak_memory_stats(self, index: int) -> None:
        if sys.platform != "linux":  # no error: a script that is written for a GPU must still run
            warn_once("only Linux can reset the CPU's peak memory, so it counts from the start")
            return
        try:
            with open("/proc/self/clear_refs", "w", encoding="ascii") as file:
                file.write("5")
        except OSError as error:
            raise OpdockError("this system cannot reset the peak.", found=str(error)) from error

    def empty_cache(self) -> None:
        pass

    def get_rng_state(self, device: torch.device) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: torch.device) -> None:
        torch.set_rng_state(state)


def _resident(peak: bool) -> int:
    if (size := resident_memory(peak)) is None:
        raise OpdockError("this system has no /proc, so the CPU has no figures for memory in use.")
    return size
