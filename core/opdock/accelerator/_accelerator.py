"""One interface to every kind of device. The work is torch's; torch is imported on first use."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from opdock import host, registry
from opdock._log import warn_once
from opdock._text import describe_exception
from opdock.accelerator._facts import DeviceLike, Facts
from opdock.errors import OpdockError

if TYPE_CHECKING:
    import torch

    from opdock.accelerator._graph import Graph
    from opdock.accelerator._peak import Peak
    from opdock.accelerator._runtime import Event, Stream, Timer
    from opdock.ops import LoadedOp

T = TypeVar("T")


class Accelerator(Facts):
    """A backend's devices. Where a method takes `device`, None means `self.device`."""

    def __reduce__(self) -> tuple[Any, ...]:
        from opdock.accelerator._selection import get_accelerator

        return get_accelerator, (self._address,)  # the other process asks its own hardware

    @functools.cached_property
    def _runtime(self) -> Any:
        from opdock.accelerator._runtime import runtime_for

        registry.import_torch_module(self.backend)
        return runtime_for(self.device_type, self.total_memory)

    # Devices

    @property
    def device(self) -> torch.device:
        """The device that `get_accelerator` was given, else the current one."""
        return self.torch_device()

    def current_device(self) -> int:
        """The index of this thread's current device. Asking does not start the device."""
        if len(self.devices) == 1 or not self._runtime.is_initialized():
            return 0
        return int(self._runtime.current_device())

    def set_device(self, device: DeviceLike | None = None) -> torch.device:
        """Make a device current and return it. By default: the named one, else `LOCAL_RANK`'s."""
        device = self._named if device is None else device
        index = self.local_device() if device is None else self._index(device)
        self._runtime.set_device(index)
        return self.torch_device(index)

    @contextlib.contextmanager
    def use_device(self, device: DeviceLike) -> Iterator[torch.device]:
        index = self._index(device)
        with self._runtime.device(index):
            yield self.torch_device(index)

    def pick_device(self, min_memory: float = 0, wait: float = 0) -> torch.device:
        """The least busy device with `min_memory` bytes free. It is not made current.

        No context starts on the others. With none after `wait` seconds, this raises `OpdockError`.
        """
        from opdock.accelerator._picking import pick

        return self.torch_device(pick(self, min_memory, wait))

    def _on_named_device(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext() if self._named is None else self.use_device(self._named)

    def torch_device(self, device: DeviceLike | None = None) -> torch.device:
        import torch

        index = self._resolve(device)
        if self.device_type == "cpu":  # its tensors have no index, and "cpu:0" would not equal it
            return torch.device("cpu")
        try:
            return torch.device(self.device_type, index)
        except RuntimeError as error:
            from opdock.accelerator._runtime import unknown_device_type

            raise unknown_device_type(self.device_type, error) from error

    def synchronize(self, device: DeviceLike | None = None) -> None:
        self._runtime.synchronize(self._resolve(device))

    # Streams, events and timing

    def stream(self, device: DeviceLike | None = None, priority: int = 0) -> Stream:
        """Make a new stream."""
        return self._runtime.Stream(self._resolve(device), priority=priority)  # type: ignore[no-any-return]

    def current_stream(self, device: DeviceLike | None = None) -> Stream:
        return self._runtime.current_stream(self._resolve(device))  # type: ignore[no-any-return]

    def use_stream(self, stream: Stream) -> AbstractContextManager[object]:
        return self._runtime.stream(stream)  # type: ignore[no-any-return]

    def record_stream(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Keep a tensor's memory from being reused until `stream` is done with it."""
        import torch

        if isinstance(stream, torch.Stream):
            tensor.record_stream(stream)

    def event(self, enable_timing: bool = False) -> Event:
        """Make a new event."""
        return self._runtime.Event(enable_timing=enable_timing)  # type: ignore[no-any-return]

    def timer(self) -> Timer:
        """A context manager that times the current stream's work. Read `.seconds` after it."""
        from opdock.accelerator._runtime import Timer

        start, end = self.event(enable_timing=True), self.event(enable_timing=True)
        return Timer(start, end, self._on_named_device)

    def peak(self, dtype: torch.dtype | None = None, device: DeviceLike | None = None) -> Peak:
        """Measure a device's best FLOP/s in `dtype`, by default fp32, and its bandwidth.

        This takes under 2 seconds, and nothing is remembered.
        """
        import torch

        from opdock.accelerator._peak import measure

        on_device = Accelerator(self.backend, self._resolve(device))
        return measure(on_device, torch.float32 if dtype is None else dtype)

    # Memory, in bytes

    def total_memory(self, device: DeviceLike | None = None) -> int:
        return self.devices[self._resolve(device)].total_memory

    def available_memory(self, device: DeviceLike | None = None) -> int:
        index = self._resolve(device)
        if self.devices[index].shares_host_memory:
            # Its driver counts the file cache as used, or misses what the host has taken.
            return min(self._memory_bounds(index))
        return int(self._runtime.mem_get_info(index)[0])

    def _memory_bounds(self, index: int) -> list[int]:
        """Upper bounds on a device's free memory, which are known with no context."""
        device, held = self.devices[index], 0
        with contextlib.suppress(OpdockError):  # torch's module for it may keep no count
            held = self.memory_reserved(index) if self._runtime.is_initialized() else 0
        bounds = [max(0, device.total_memory - held)] if device.total_memory else []
        return [*bounds, host.available_memory()] if device.shares_host_memory else bounds

    def memory_allocated(self, device: DeviceLike | None = None) -> int:
        """What tensors hold. On the CPU, what the whole process holds."""
        return int(self._runtime.memory_allocated(self._resolve(device)))

    def max_memory_allocated(self, device: DeviceLike | None = None) -> int:
        return int(self._runtime.max_memory_allocated(self._resolve(device)))

    def memory_reserved(self, device: DeviceLike | None = None) -> int:
        return int(self._runtime.memory_reserved(self._resolve(device)))

    def reset_peak_memory_stats(self, device: DeviceLike | None = None) -> None:
        index = self._resolve(device)
        # Before a device has started it has no peak, and torch would raise.
        if self.device_type == "cpu" or self._runtime.is_initialized():
            self._runtime.reset_peak_memory_stats(index)

    def empty_cache(self) -> None:
        self._runtime.empty_cache()

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        """Ready a CPU tensor for fast copies to this accelerator. The CPU needs nothing done."""
        if self.is_pinned(tensor):
            return tensor
        try:
            return tensor.pin_memory()
        except RuntimeError as error:
            if not tensor.is_cpu or self._can_pin():
                raise
            cause = describe_exception(error).partition("\n")[0]
            warn_once(f"{self.name} has no pinned memory, so copies use ordinary memory ({cause})")
            return tensor

    def _can_pin(self) -> bool:
        import torch

        try:
            return torch.zeros(1, device="cpu").pin_memory().is_pinned()
        except RuntimeError:
            return False

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        if self.device_type == "cpu":
            return tensor.is_cpu
        try:
            return tensor.is_pinned()
        except RuntimeError:  # the vendor has registered no hooks with torch
            return False

    # Random numbers

    def manual_seed(self, seed: int) -> None:
        """Seed the CPU's generator and every device's."""
        import torch

        registry.import_torch_module(self.backend)
        torch.manual_seed(seed)

    def get_rng_state(self, device: DeviceLike | None = None) -> torch.Tensor:
        return self._runtime.get_rng_state(self.torch_device(device))  # type: ignore[no-any-return]

    def set_rng_state(self, state: torch.Tensor, device: DeviceLike | None = None) -> None:
        self._runtime.set_rng_state(state, self.torch_device(device))

    # Precision, graphs and profiling

    def autocast(self, dtype: torch.dtype | None = None, enabled: bool = True) -> torch.autocast:
        import torch

        return torch.autocast(self.device_type, dtype=dtype, enabled=enabled)

    def capture_graph(self, function: Callable[[], T], warmup: int = 3) -> Graph[T]:
        """Run `function` `warmup` times, then record it for `replay()`.

        Where there are no graphs, `replay()` calls the function again.
        """
        from opdock.accelerator._graph import capture

        with self._on_named_device():
            return capture(self, self._runtime, function, warmup)

    @contextlib.contextmanager
    def profiler_range(self, name: str) -> Iterator[None]:
        """Name a block for torch's profiler, and for the vendor's (NVTX, ROCTX) if it has one."""
        import torch

        nvtx = getattr(self._runtime, "nvtx", None)
        # nvtx.range reads its text as a format string.
        vendor = nvtx.range("{}", name) if nvtx else contextlib.nullcontext()
        with torch.profiler.record_function(name), vendor:
            yield

    # Communication

    @property
    def communication_backend(self) -> str:
        """The backend to give to `torch.distributed.init_process_group`."""
        if named := self._detection.communication_backend:
            return named
        import torch.distributed

        backends = getattr(torch.distributed, "Backend", None)
        if backends is None or self.device_type not in backends.default_device_backend_map:
            raise OpdockError(
                f"torch has no communication backend for {self.device_type} devices.",
                fix="use 'gloo' with CPU tensors, or install the vendor's package",
            )
        return str(backends.default_device_backend_map[self.device_type])

    def communication_backend_version(self) -> str | None:
        """The version of that backend's library, or None if the plugin does not say."""
        return self.libraries.get(self.communication_backend)

    # Ops

    def load_op(self, name: str, device: DeviceLike | None = None) -> LoadedOp:
        """Load an op for this backend, building it if need be; else its torch reference."""
        from opdock.ops._definition import definition
        from opdock.ops._loading import load_op

        return load_op(definition(name), self.backend, self._resolve(device))
