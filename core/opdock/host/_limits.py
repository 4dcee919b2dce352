"""Cores and memory: the least of the hardware, the affinity mask and every enclosing cgroup.

Linux has them all in files. Other systems are asked through psutil.
"""

import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from opdock import _signals

PROC = "/proc"
CGROUPS = "/sys/fs/cgroup"


def _read(*parts: str) -> str:
    try:
        with open(os.path.join(*parts), "rb") as file:
            return os.fsdecode(file.read())
    except FileNotFoundError:  # the usual case, and never a signal handler's
        return ""
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        return ""


def _numbers(folder: str, *names: str) -> list[int]:
    """The numbers in these files. "max" and -1 mean no limit, and are left out."""
    return [int(word) for name in names for word in _read(folder, name).split() if word.isdecimal()]


def read_figures(*path: str) -> dict[str, int]:
    """Read `name value [kB]` lines, as in /proc/meminfo, into bytes."""
    rows = (line.split() for line in _read(*path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[2:] == ["kB"] else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }


def _cgroup_folders(controller: str) -> Iterator[str]:
    """This process's cgroups and their ancestors. A container sees its own as the root."""
    if sys.platform != "linux":
        return
    for line in _read(PROC, "self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = os.path.join(CGROUPS, controller) if controllers else CGROUPS
        parts = [part for part in path.split("/") if part not in ("", "..")]
        for depth in range(len(parts) + 1):
            yield os.path.join(mount, *parts[:depth])


def _psutil() -> Any:
    import psutil

    return psutil


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    cores = os.cpu_count() or 1
    if sys.platform == "win32" and cores <= 64:  # a mask describes only one group of 64
        return len(_psutil().Process().cpu_affinity()) or cores
    return cores


def usable_cores() -> int:
    """How many cores this process can keep busy."""
    limits = [_allowed_cores()]
    for folder in _cgroup_folders("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota and period:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _memory_limits() -> Iterator[tuple[str, int]]:
    for folder in _cgroup_folders("memory"):
        for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes"):
            yield folder, limit


def _physical_memory() -> int:
    if sys.platform != "linux":
        return int(_psutil().virtual_memory().total)
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        return 0


def total_memory() -> int:
    """The most bytes that this process may use, or 0 if the system does not say."""
    return min([_physical_memory(), *(limit for _, limit in _memory_limits())])


def available_memory() -> int:
    """The bytes that this process could still take without swapping."""
    if sys.platform != "linux":
        return int(_psutil().virtual_memory().available)
    room = [read_figures(PROC, "meminfo").get("MemAvailable", _physical_memory())]
    for folder, limit in _memory_limits():
        used = sum(_numbers(folder, "memory.current", "memory.usage_in_bytes"))
        stat = read_figures(folder, "memory.stat")
        reclaimable = stat.get("total_inactive_file", stat.get("inactive_file", 0))
        room.append(max(0, limit - max(0, used - reclaimable)))
    return min(room)


def resident_memory(peak: bool = False) -> int | None:
    """The bytes that this process has in memory, or has had at most. None if /proc is missing."""
    if sys.platform == "linux":
        return read_figures(PROC, "self/status").get("VmHWM" if peak else "VmRSS")
    figures = _psutil().Process().memory_info()
    if not peak:
        return int(figures.rss)
    if sys.platform == "win32":
        return int(figures.peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
