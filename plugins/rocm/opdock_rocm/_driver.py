"""The HIP runtime. It must be the copy that torch uses: a second would know none of its streams."""

import contextlib
import ctypes
from collections.abc import Iterator

from opdock import gpu, hookimpl
from opdock_rocm import _search

LIBRARY = "libamdhip64"


class HipDriver(gpu.Driver):
    load_module = "hipModuleLoadData"
    get_function = "hipModuleGetFunction"
    launch_kernel = "hipModuleLaunchKernel"

    def __init__(self) -> None:
        # A symbol is also sought in what a library links, so torch's own leads to the right copy.
        loaded = gpu.mapped_library("libc10_hip.so") or gpu.mapped_library(f"{LIBRARY}.so")
        path = loaded or next(iter(_search.libraries(LIBRARY)), None)
        if path is None:
            raise FileNotFoundError(f"{LIBRARY} was not found")
        super().__init__(path)
        self.library.hipGetErrorName.restype = ctypes.c_char_p

    @contextlib.contextmanager
    def use_device(self, index: int) -> Iterator[None]:
        before = self.get(ctypes.c_int, "hipGetDevice").value
        if before == index:
            yield
            return
        self.call("hipSetDevice", index)
        try:
            yield
        finally:
            self.library.hipSetDevice(before)

    def error_text(self, code: int) -> str:
        self.library.hipGetLastError()  # or torch would report it again, at its next launch
        name = self.library.hipGetErrorName(code) or b"unknown"
        return f"error {code} ({name.decode(errors='replace')})"


@hookimpl
def opdock_gpu_driver() -> gpu.Driver:
    return HipDriver()
