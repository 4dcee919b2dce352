"""What this processor is and can run."""

import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from opdock_cpu._levels import fitting_levels, machine

_ARM_MAKERS = {0x41: "Arm", 0x46: "Fujitsu", 0x48: "HiSilicon", 0x4E: "NVIDIA", 0x51: "Qualcomm"}
_ARM_MAKERS |= {0x61: "Apple", 0x6D: "Microsoft", 0xC0: "Ampere"}


class Processor(NamedTuple):
    name: str
    machine: str
    features: frozenset[str]

    @property
    def levels(self) -> list[str]:
        """All that it can run, best first."""
        return fitting_levels(self.machine, self.features)


@functools.cache
def this_processor() -> Processor:
    if sys.platform == "win32" and machine() == "x86_64":
        from opdock_cpu import _cpuid

        name, features = _cpuid.name_and_features(*_cpuid.instructions())
        return Processor(name or machine(), machine(), features)
    if sys.platform == "darwin":
        return apple_processor(_sysctl, machine())
    try:
        with open("/proc/cpuinfo", "rb") as file:
            # The first core's entry is enough, and the kernel is slow to describe hundreds.
            text = file.read(8192).decode("utf-8", "replace")
    except OSError:
        text = ""
    processor = parse_cpuinfo(text, machine())
    if sys.platform == "linux" and processor.machine == "x86_64":
        return processor._replace(features=processor.features - _hidden_features())
    if sys.platform == "linux" and processor.machine == "aarch64":
        # Under qemu-user, /proc/cpuinfo describes the host.
        name = processor.name if "asimd" in processor.features else processor.machine
        return Processor(name, processor.machine, _arm_features())
    return processor


def parse_cpuinfo(text: str, machine: str) -> Processor:
    rows = (line.partition(":") for line in text.partition("\n\n")[0].splitlines())
    fields = {key.strip(): " ".join(value.split()) for key, _, value in rows}
    features = frozenset(fields.get("flags", fields.get("Features", "")).split())
    return Processor(fields.get("model name") or _arm_name(fields) or machine, machine, features)


def _arm_name(fields: dict[str, str]) -> str | None:
    try:
        return f"{_ARM_MAKERS[int(fields['CPU implementer'], 16)]} core {fields['CPU part']}"
    except (KeyError, ValueError):
        return None


# In glibc's table of usable features: the leaf, the register and the bit.
_GLIBC_BITS = {"avx": (0, 2, 28), "avx2": (1, 1, 5), "avx512f": (1, 1, 16)}


def _hidden_features() -> set[str]:
    """What /proc/cpuinfo lists and this process cannot use, as under qemu-user or valgrind."""
    import ctypes

    read_leaf = getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)  # glibc 2.33
    if read_leaf is None:
        return set()
    read_leaf.restype = ctypes.POINTER(ctypes.c_uint32)
    usable = 4  # the four registers as CPUID gave them come first
    return {
        name
        for name, (leaf, register, bit) in _GLIBC_BITS.items()
        if not read_leaf(leaf)[usable + register] >> bit & 1
    }


# In the kernel's auxiliary vector: the entry (AT_HWCAP or AT_HWCAP2), and the bit.
_ARM_BITS = {"asimd": (16, 1), "asimdhp": (16, 10), "bf16": (26, 14), "f8fma": (26, 52)}


def _arm_features() -> frozenset[str]:
    import ctypes

    read = ctypes.CDLL(None).getauxval
    read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
    return frozenset(name for name, (entry, bit) in _ARM_BITS.items() if read(entry) >> bit & 1)


_APPLE_NAMES = {"asimdhp": "hw.optional.arm.FEAT_FP16", "bf16": "hw.optional.arm.FEAT_BF16"}


def apple_processor(sysctl: Callable[[str], bytes], machine: str) -> Processor:
    name = sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode("utf-8", "replace")
    features = {feature for feature, key in _APPLE_NAMES.items() if any(sysctl(key))}
    always = {"asimd"} if machine == "aarch64" else set()
    return Processor(name or machine, machine, frozenset(features | always))


def _sysctl(name: str) -> bytes:
    """Empty if this macOS does not know the name."""
    import ctypes

    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def glibc_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1].split(".")))
    except (AttributeError, IndexError, OSError, ValueError):
        return ()
