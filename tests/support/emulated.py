"""A pytest plugin under which ops on CPU tensors take a GPU plugin's whole shipped path.

The plugin probes a stand-in driver, compiles with the real compiler, loads, packs and launches.
Two things are replaced: its device type, and the question of torch's current stream.
"""

import ctypes
import dataclasses
import importlib
import os
import sys
from pathlib import Path

import pytest

import opdock
from opdock import registry
from opdock.build import _cache

VENDOR = os.environ["EMULATED_VENDOR"]
plugin = importlib.import_module(f"opdock_{VENDOR}")

sys.path.insert(0, os.environ["EMULATED_TORCH"])
real = registry.usable_backend(VENDOR)
sys.path.pop(0)
os.environ.pop("LD_PRELOAD", None)  # a sanitizer is for this process, and not for the compilers
library = ctypes.CDLL(os.environ["EMULATED_LIBRARY"])
launches = ctypes.c_long.in_dll(library, "stand_in_launches")
opdock.gpu.Driver.current_stream = lambda self, index: 0x1000 + index


class OnHostMemory:
    opdock_kernels = staticmethod(plugin.opdock_kernels)
    opdock_recipes = staticmethod(plugin.opdock_recipes)
    opdock_gpu_driver = staticmethod(plugin.opdock_gpu_driver)

    @opdock.hookimpl
    def opdock_detect(self):
        return dataclasses.replace(real.detection, device_type="cpu")


opdock.register_backend("cpu", OnHostMemory())


@pytest.fixture(scope="session", autouse=True)
def _kernels_are_compiled_once_for_the_whole_suite(_private_environment):
    def folder(cache, backend):
        return _cache.op_folder(
            Path(os.environ[cache]), backend.name, backend.provider, "op"
        ).parent

    shared, own = (
        folder("EMULATED_CACHE", real),
        folder("OPDOCK_CACHE_DIR", registry.backend("cpu")),
    )
    shared.mkdir(parents=True, exist_ok=True)
    own.parent.mkdir(parents=True, exist_ok=True)
    own.symlink_to(shared)


@pytest.fixture(autouse=True)
def _every_native_call_reaches_the_driver(request):
    calls = (
        request.getfixturevalue("kernel_calls") if "kernel_calls" in request.fixturenames else {}
    )
    before = launches.value
    yield
    assert launches.value - before >= calls.get("calls", 0)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"emulated launches: {launches.value}")
