"""An op's built kernels, once loaded: a shared library for the host, or device code."""

import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import get_num_threads

from opdock import _process
from opdock._log import warn_once
from opdock._text import listing
from opdock.errors import BuildError
from opdock.gpu._driver import Module, Shape
from opdock.hookspecs import Device
from opdock.ops._arguments import entry_points, is_named
from opdock.ops._cxx_library import older_cxx_library

_BLOCKS_FOR_A_CORE = 32
_SMALL = 4096


class HostLibrary:
    def __init__(self, path: Path, compiler: Sequence[str] = ()) -> None:
        self._path, self.image = path, path.read_bytes()
        self._functions: dict[str, Any] = {}
        try:
            self._holding_gil = ctypes.PyDLL(os.fspath(path))
            self._releasing_gil = ctypes.CDLL(os.fspath(path))
        except OSError as error:
            summary = "a built kernel cannot be loaded."
            raise older_cxx_library(summary, str(error), compiler) or BuildError(
                summary,
                found=str(error),
                fix="check that CXX builds for this machine, and that OPDOCK_CACHE_DIR is on a "
                "file system that is not mounted noexec",
            ) from error

    def function(self, name: str, result: type | None = None, holds_gil: bool = False) -> Any:
        """Its first argument is `torch_threads()`."""
        try:
            function = getattr(self._holding_gil if holds_gil else self._releasing_gil, name)
        except AttributeError as error:
            others = f"; it has {listing(names)}" if (names := entry_points(self.image)) else ""
            raise BuildError(
                "a built kernel cannot be used.",
                found=f"{self._path} does not export {name}{others}",
                fix="check its name; mark a hand-written function with OPDOCK_EXPORT",
            ) from error
        function.restype = result
        return function

    def stated_members(self, name: str) -> str:
        """Release 0.1 recorded no types, but gave each OPDOCK_FOR_EACH a function that tells."""
        if is_named(self.image, name) or not hasattr(self._holding_gil, f"{name}_layout"):
            return ""
        answer = ctypes.create_string_buffer(1024)
        self.function(f"{name}_layout")(torch_threads(), answer)
        return answer.value.decode()

    def launch(self, name: str, device: object, size: int, shape: object, packed: bytes) -> None:
        try:
            function = self._functions[name]
        except KeyError:
            function = self._functions[name] = self.function(name)
        # The pid shows a fork that Python was not told of, but costs more than a small kernel.
        function(_threads(get_num_threads(), size >= _SMALL and os.getpid()), packed)


class DeviceLibrary:
    def __init__(self, module: Module, device: Device) -> None:
        self.module, self.image = module, module.image
        self.cores = device.cores or 128
        self.most_blocks = _BLOCKS_FOR_A_CORE * self.cores

    def stated_members(self, name: str) -> str:
        return ""

    def launch(
        self, name: str, device: torch.device, size: int, shape: Shape | None, packed: bytes
    ) -> None:
        """A shape with no blocks gets a thread for each of `size` items, up to a full device."""
        shape = shape or Shape()
        if not shape.blocks[0]:
            blocks = min(-(-size // math.prod(shape.threads)), self.most_blocks)
            shape = Shape((blocks, 1, 1), shape.threads, shape.shared_bytes)
        self.module.launch(device.index or 0, [(name, shape, packed)])


Library = HostLibrary | DeviceLibrary


def torch_threads() -> bytes:
    """Threads in opdock/parallel.h."""
    return _threads(get_num_threads(), os.getpid())


@functools.cache
def _threads(count: int, pid: int) -> bytes:
    function = _gomp_parallel()
    entry = (function and ctypes.cast(function, ctypes.c_void_p).value) or 0
    # OpenMP's threads do not survive a fork, and waiting for them would never end.
    return struct.pack("Pq", entry, count if entry and not _process.is_forked() else 1)


@functools.cache  # which also keeps the callback alive
def _gomp_parallel() -> Any:
    """The entry point of torch's OpenMP runtime. GNU's, LLVM's and Intel's have it, on Unix."""
    if sys.platform != "win32":
        return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    try:
        fork = ctypes.CDLL("libiomp5md.dll")._vcomp_fork  # torch has loaded it, so a name will do
    except (AttributeError, OSError):
        warn_once("CPU kernels run on one thread, since this torch does not use Intel's OpenMP")
        return None
    # MSVC's entry point takes (in parallel, argument count, function, arguments...), and uses
    # torch's number of threads. So the callback reads only the first two of GOMP's arguments.
    fork.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p
    fork.restype = None
    # No Python function: a Ctrl-C raised inside it would be swallowed, and the kernel skipped.
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(functools.partial(fork, 1, 1))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)
