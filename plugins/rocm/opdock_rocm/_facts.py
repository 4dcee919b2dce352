"""What each processor can do, and the versions of the libraries that torch uses."""

import ctypes

from opdock import Capability, Device, gpu, hookimpl, host
from opdock_rocm import _search

_MI300 = ("gfx940", "gfx941", "gfx942")
_RECENT = ("gfx90a", *_MI300, "gfx950", "gfx11", "gfx12")

# The beginnings of the names that have it in hardware, and what happens elsewhere.
_NATIVE_ON = {
    "bf16": (
        ("gfx908", *_RECENT),
        Capability(support="emulated", reason="torch computes it in fp32"),
    ),
    "fp16": (("gfx9", "gfx1"), Capability(support="emulated", reason="torch computes it in fp32")),
    "tf32": (_MI300, Capability(support="absent", reason="only the MI300 series has it")),
    "fp8": (
        (*_MI300, "gfx950", "gfx12"),
        Capability(support="absent", reason="it needs gfx942, gfx950 or gfx12"),
    ),
    "triton": (_RECENT, Capability(support="absent", reason="it needs MI200, RDNA 3 or later")),
}


@hookimpl
def opdock_capabilities(device: Device) -> dict[str, Capability]:
    native = Capability(support="native", reason=f"{device.arch} has it")
    claims = {
        name: native if device.arch.startswith(names) else otherwise
        for name, (names, otherwise) in _NATIVE_ON.items()
    }
    if device.arch == "gfx950":
        claims["tf32"] = Capability(support="emulated", reason="hipBLASLt composes it from bf16")
    if not host.is_installed("triton"):
        claims["triton"] = Capability(support="absent", reason="Triton is not installed")
    graphs = Capability(support="native", reason="torch captures HIP graphs")
    return claims | {"fp64": native, "graphs": graphs}


def _rccl(path: str) -> str:
    code = ctypes.c_int()
    ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _miopen(path: str) -> str:
    parts = [ctypes.c_size_t() for _ in range(3)]
    ctypes.CDLL(path).miopenGetVersion(*map(ctypes.byref, parts))
    return ".".join(str(part.value) for part in parts)


@hookimpl
def opdock_libraries() -> dict[str, str]:
    rccl = gpu.library_version(_search.libraries("librccl"), _rccl)
    miopen = gpu.library_version(_search.libraries("libMIOpen"), _miopen)
    # torch calls RCCL's backend "nccl".
    found = {"rccl": rccl, "nccl": rccl, "miopen": miopen}
    return {name: version for name, version in found.items() if version}
