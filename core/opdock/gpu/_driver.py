"""Loads device code and launches it, through a vendor's runtime or a driver shaped like CUDA's."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from opdock._locks import ForkSafeLock
from opdock.errors import OpdockError

if TYPE_CHECKING:  # every probe would pay for its import
    from pathlib import Path

THREADS = 256  # kThreads in opdock/device.h
# Drivers copy a kernel's whole argument, whatever part of it is filled.
_ARGUMENT_BYTES = 4096
_lock = ForkSafeLock()


class DriverError(OpdockError):
    """A GPU driver refused a call."""


class KernelFault(DriverError):
    """A kernel went wrong while it ran. Memory may be corrupted, so nothing falls back."""


class Shape(NamedTuple):
    """How a launch is spread over a device."""

    blocks: tuple[int, int, int] = (0, 1, 1)  # 0: the launcher chooses
    threads: tuple[int, int, int] = (THREADS, 1, 1)
    shared_bytes: int = 0


class Launch(NamedTuple):
    """One run of a kernel. Read its fields by name, since more may be added."""

    device: int
    stream: Any  # what `Runtime.current_stream` gave
    blocks: tuple[int, int, int]
    threads: tuple[int, int, int]  # in each block
    shared_bytes: int  # of dynamic shared memory, for each block
    arguments: bytes  # the kernel's one struct, passed by value


class Runtime:
    """How a vendor loads and launches device code. A method that fails raises `DriverError`."""

    def load_binary(self, image: bytes, index: int) -> Any:
        """Load a recipe's artifact on a device, which is current. The result is opaque."""
        raise NotImplementedError

    def find_kernel(self, binary: Any, name: str) -> Any:
        raise NotImplementedError

    def queue_kernel(self, kernel: Any, launch: Launch) -> None:
        """Queue it on `launch.stream`, and do not wait. The device is current."""
        raise NotImplementedError

    def use_device(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Make a device current on this thread, which may have none, and restore afterwards."""
        return contextlib.nullcontext()

    def current_stream(self, index: int) -> Any:
        """The stream that torch queues this thread's work on."""
        return None


class Driver(Runtime):
    """A runtime shaped like CUDA's. A subclass names three functions of its library."""

    load_module: ClassVar[str]
    get_function: ClassVar[str]
    launch_kernel: ClassVar[str]

    def __init__(self, library: str) -> None:
        """Raises OSError if the library cannot be loaded."""
        self.library = ctypes.CDLL(library)

    def use_device(self, index: int) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def error_text(self, code: int) -> str:
        raise NotImplementedError

    def current_stream(self, index: int) -> int:
        import torch

        return int(torch._C._cuda_getCurrentRawStream(index))

    def load_binary(self, image: bytes, index: int) -> Any:
        return self.get(ctypes.c_void_p, self.load_module, image)

    def find_kernel(self, binary: Any, name: str) -> Any:
        return self.get(ctypes.c_void_p, self.get_function, binary, name.encode())

    def queue_kernel(self, kernel: Any, launch: Launch) -> None:
        arguments = (ctypes.c_char_p * 1)(launch.arguments.ljust(_ARGUMENT_BYTES, b"\0"))
        shape, stream = (*launch.blocks, *launch.threads), ctypes.c_void_p(launch.stream)
        self.call(self.launch_kernel, kernel, *shape, launch.shared_bytes, stream, arguments, None)

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self.library, function)(*arguments):
            raise DriverError(f"{function} returned {self.error_text(code)}")

    def get(self, kind: Any, function: str, *arguments: Any) -> Any:
        """Call a function whose first argument points to its result."""
        result = kind()
        self.call(function, ctypes.byref(result), *arguments)
        return result


class Module:
    """One op's device code. It is loaded on a device when it is first needed there."""

    def __init__(self, op: str, runtime: Runtime, path: "Path") -> None:
        self._op, self._runtime = op, runtime
        self.image = path.read_bytes()
        self._binaries: dict[int, Any] = {}
        self._kernels: dict[tuple[int, str], Any] = {}

    def load(self, device: int) -> None:
        try:
            with self._runtime.use_device(device):
                self._binary(device)
        except DriverError as error:
            raise self._explained(error, device) from None

    def launch(self, device: int, launches: Sequence[tuple[str, Shape, bytes]]) -> None:
        """Queue kernels on torch's current stream. Each is a name, a shape and a struct."""
        runtime = self._runtime
        try:
            with runtime.use_device(device):
                # All are found before any runs, so that a missing one changes nothing.
                kernels = [self._kernel(device, name) for name, _, _ in launches]
                stream = runtime.current_stream(device)
                for kernel, (_, shape, struct) in zip(kernels, launches, strict=True):
                    runtime.queue_kernel(kernel, Launch(device, stream, *shape, struct))
        except DriverError as error:
            raise self._explained(error, device) from None

    def _explained(self, error: DriverError, device: int) -> DriverError:
        return (KernelFault if isinstance(error, KernelFault) else DriverError)(
            f"{self._op} failed on device {device}.",
            found=f"{error.summary}\n{error.found}".strip(),
            fix=error.fix
            or "an earlier kernel's fault can show here, so run again with blocking launches; "
            "`opdock report` shows the driver's state",
        )

    def _binary(self, device: int) -> Any:
        with _lock():
            if device not in self._binaries:
                self._binaries[device] = self._runtime.load_binary(self.image, device)
        return self._binaries[device]

    def _kernel(self, device: int, name: str) -> Any:
        if (device, name) not in self._kernels:
            binary = self._binary(device)
            try:
                self._kernels[device, name] = self._runtime.find_kernel(binary, name)
            except DriverError as error:
                raise DriverError(
                    f"for the kernel {name}, {error.summary}",
                    fix="check its name, and mark the function with OPDOCK_KERNEL",
                ) from None
        return self._kernels[device, name]
