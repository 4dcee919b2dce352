"""What this processor is and can run."""

import functools
import os
import sys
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
    try:
        with open("/proc/cpuinfo", "rb") as file:
            # The first core's entry is enough, and the kernel is slow to describe hundreds.
            text = file.read(8192).decode("utf-8", "replace")
    except OSError:
        text = ""
    processor = parse_cpuinfo(text, machine())
    if sys.platform == "linux" and processor.machine == "x86_64":
        processor = processor._replace(features=processor.features - _hidden_features())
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


def glibc_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1].split(".")))
    except (AttributeError, IndexError, OSError, ValueError):
        return ()
