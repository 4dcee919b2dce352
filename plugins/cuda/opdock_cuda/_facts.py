"""What each compute capability can do, and the versions of the libraries that torch brings."""

import ctypes
import sys

from opdock import Capability, Device, gpu, hookimpl, host
from opdock_cuda._targets import number_of

# The first compute capability that has it in hardware, and what happens on an older card.
_SINCE = {
    "bf16": (80, Capability(support="emulated", reason="before 8.0, torch computes it in fp32")),
    "fp16": (53, Capability(support="emulated", reason="before 5.3, torch computes it in fp32")),
    "tf32": (80, Capability(support="absent", reason="it needs compute capability 8.0")),
    "fp8": (89, Capability(support="absent", reason="it needs compute capability 8.9")),
    "triton": (80, Capability(support="absent", reason="it needs compute capability 8.0")),
}


@hookimpl
def opdock_capabilities(device: Device) -> dict[str, Capability]:
    number = number_of(device.arch)
    native = Capability(support="native", reason=f"compute capability {number / 10:.1f} has it")
    claims = {name: native if number >= since else older for name, (since, older) in _SINCE.items()}
    if not host.is_installed("triton"):
        claims["triton"] = Capability(support="absent", reason="Triton is not installed")
    graphs = Capability(support="native", reason="torch captures CUDA graphs")
    return claims | {"fp64": native, "graphs": graphs}


def _nccl(path: str) -> str:
    code = ctypes.c_int()
    ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _cudnn(path: str) -> str:
    code = ctypes.CDLL(path).cudnnGetVersion()
    major, rest = divmod(code, 10000 if code >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


@hookimpl
def opdock_libraries() -> dict[str, str]:
    torch = host.torch_build()
    found = {}
    for name, soname, read in (
        ("nccl", "libnccl.so.2", _nccl),
        ("cudnn", "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9", _cudnn),
    ):
        places = (
            f"{folder}/{soname}" for folder in (f"../nvidia/{name}/lib", "../nvidia/cu*/lib", "lib")
        )
        paths = gpu.find_files(torch.folder, *places) if torch else []
        if version := gpu.library_version([*paths, soname], read):
            found[name] = version
    return found
