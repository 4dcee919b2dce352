"""Loads device code and launches it through a driver API shaped like CUDA's and HIP's."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

from opdock._locks import ForkSafeLock
from opdock.errors import OpdockError

THREADS = 256  # kThreads in opdock/device.h
# Drivers copy a kernel's whole argument, whatever part of it is filled.
_ARGUMENT_BYTES = 4096
_lock = ForkSafeLock()


class DriverError(OpdockError):
    """A GPU driver refused a call."""


class Driver:
    """A plugin's subclass names three functions and says how to make a device current."""

    load_module: ClassVar[str]
    get_function: ClassVar[str]
    launch_kernel: ClassVar[str]

    def __init__(self, library: str) -> None:
        """Raises OSError if the library cannot be loaded."""
        self.library = ctypes.CDLL(library)

    def use_device(self, index: int) -> AbstractContextManager[None]:
        """Make a device current on this thread, which may have none, and restore afterwards."""
        raise NotImplementedError

    def error_text(self, code: int) -> str:
        raise NotImplementedError

    def current_stream(self, index: int) -> int:
        import torch

        return int(torch._C._cuda_getCurrentRawStream(index))

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self.library, function)(*arguments):
            raise DriverError(f"{function} returned {self.error_text(code)}")

    def get(self, kind: Any, function: str, *arguments: Any) -> Any:
        """Call a function whose first argument points to its result."""
        result = kind()
        self.call(function, ctypes.byref(result), *arguments)
        return result


class Module:
    """One op's device code. It is loaded on a device when it is first launched there."""

    def __init__(self, op: str, driver: Driver, path: Path) -> None:
        self._op, self._driver = op, driver
        self._image = path.read_bytes()
        self._modules: dict[int, ctypes.c_void_p] = {}
        self._functions: dict[tuple[int, str], ctypes.c_void_p] = {}

    def launch(self, device: int, launches: Sequence[tuple[str, int, bytes]]) -> None:
        """Queue kernels on torch's current stream. Each is a name, its blocks and a struct."""
        driver = self._driver
        try:
            with driver.use_device(device):
                # All are found before any runs, so that a missing one changes nothing.
                functions = [self._function(device, name) for name, _, _ in launches]
                stream = ctypes.c_void_p(driver.current_stream(device))
                for function, (_, blocks, struct) in zip(functions, launches, strict=True):
                    arguments = (ctypes.c_char_p * 1)(struct.ljust(_ARGUMENT_BYTES, b"\0"))
                    shape = (blocks, 1, 1, THREADS, 1, 1)
                    driver.call(driver.launch_kernel, function, *shape, 0, stream, arguments, None)
        except DriverError as error:
            raise DriverError(
                f"{self._op} failed on device {device}.",
                found=error.summary,
                fix=error.fix
                or "an earlier kernel's fault can show here, so run again with blocking launches; "
                "`opdock report` shows the driver's state",
            ) from None

    def _function(self, device: int, name: str) -> ctypes.c_void_p:
        if (device, name) not in self._functions:
            driver = self._driver
            with _lock():
                if device not in self._modules:
                    self._modules[device] = driver.get(
                        ctypes.c_void_p, driver.load_module, self._image
                    )
                try:
                    self._functions[device, name] = driver.get(
                        ctypes.c_void_p, driver.get_function, self._modules[device], name.encode()
                    )
                except DriverError as error:
                    raise DriverError(
                        f"for the kernel {name}, {error.summary}",
                        fix="check its name, and mark the function with OPDOCK_KERNEL",
                    ) from None
        return self._functions[device, name]
