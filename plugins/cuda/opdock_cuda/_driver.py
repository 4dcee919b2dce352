"""NVIDIA's driver API. Only `libcuda.so.1` is needed: WSL and Jetson have nothing else."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

from opdock import gpu, hookimpl

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class CudaDriver(gpu.Driver):
    load_module = "cuModuleLoadData"
    get_function = "cuModuleGetFunction"
    launch_kernel = "cuLaunchKernel"

    def __init__(self) -> None:
        super().__init__(LIBRARY)
        self._contexts: dict[int, ctypes.c_void_p] = {}

    @contextlib.contextmanager
    def use_device(self, index: int) -> Iterator[None]:
        if index not in self._contexts:  # the primary context is torch's, and is kept for good
            self.call("cuInit", 0)
            device = self.get(ctypes.c_int, "cuDeviceGet", index)
            self._contexts[index] = self.get(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", device)
        self.call("cuCtxPushCurrent_v2", self._contexts[index])
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def error_text(self, code: int) -> str:
        name, text = ctypes.c_char_p(), ctypes.c_char_p()
        self.library.cuGetErrorName(code, ctypes.byref(name))
        self.library.cuGetErrorString(code, ctypes.byref(text))
        said = b": ".join(filter(None, (name.value, text.value))).decode(errors="replace")
        return f"error {code} ({said})" if said else f"error {code}"


@hookimpl
def opdock_gpu_driver() -> gpu.Driver:
    return CudaDriver()
