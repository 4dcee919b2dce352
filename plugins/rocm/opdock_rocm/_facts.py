"""What each processor can do, and the versions of the libraries that torch uses."""

import ctypes

from opdock import Capability, Device, gpu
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
}


def capabilities(device: Device) -> dict[str, Capability]:
    native = Capability(support="native", reason=f"{device.arch} has it")
    claims = {
        name: native if device.arch.startswith(names) else otherwise
        for name, (names, otherwise) in _NATIVE_ON.items()
    }
    if device.arch == "gfx950":
        claims["tf32"] = Capability(support="emulated", reason="hipBLASLt composes it from bf16")
    return claims | {
        "fp64": native,
        "graphs": Capability(support="native", reason="torch captures HIP graphs"),
        "triton": gpu.triton_capability(device.arch, device.arch.startswith(_RECENT)),
    }


def _miopen(path: str) -> str:
    parts = [ctypes.c_size_t() for _ in range(3)]
    ctypes.CDLL(path).miopenGetVersion(*map(ctypes.byref, parts))
    return ".".join(str(part.value) for part in parts)


def libraries() -> dict[str, str]:
    rccl = gpu.library_version(_search.libraries("librccl"), gpu.nccl_version)
    miopen = gpu.library_version(_search.libraries("libMIOpen"), _miopen)
    # torch calls RCCL's backend "nccl".
    found = {"rccl": rccl, "nccl": rccl, "miopen": miopen}
    return {name: version for name, version in found.items() if version}
