"""How busy each card is, from NVML. It ignores masks and has its own order, so UUIDs join them."""

import ctypes
import sys
from collections.abc import Sequence

from opdock import Device, Unavailable, Usage, gpu, hookimpl

LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_NOT_FOUND = 6


@hookimpl
def opdock_usage(devices: Sequence[Device]) -> list[Usage | Unavailable]:
    try:
        nvml = ctypes.CDLL(LIBRARY)
        nvml.nvmlErrorString.restype = ctypes.c_char_p
        _check(nvml, nvml.nvmlInit_v2())
    except (OSError, gpu.DriverError) as error:
        fix = "see that nvidia-smi works; give a container the driver's `utility` capability"
        return [Unavailable(reason=f"NVML cannot be used: {error}", fix=fix)] * len(devices)
    return [_usage(nvml, device) for device in devices]


def _usage(nvml: ctypes.CDLL, device: Device) -> Usage | Unavailable:
    handle = ctypes.c_void_p()
    memory, rates = (ctypes.c_ulonglong * 3)(), (ctypes.c_uint * 2)()  # total, free, used; GPU, bus
    try:
        for kind in ("GPU", "MIG"):
            name = f"{kind}-{device.uuid}".encode()
            if (code := nvml.nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle))) != _NOT_FOUND:
                break
        _check(nvml, code)
        # Where memory is the host's, NVML gives none, or only the small part that is set aside.
        if not device.shares_host_memory:
            _check(nvml, nvml.nvmlDeviceGetMemoryInfo(handle, memory))
    except gpu.DriverError as error:
        return Unavailable(reason=f"NVML cannot read {device.uuid}: {error}", fix="see nvidia-smi")
    has_rates = not nvml.nvmlDeviceGetUtilizationRates(handle, rates)  # a MIG instance has none
    return Usage(
        free_memory=None if device.shares_host_memory else memory[1],
        utilization=rates[0] if has_rates else None,
    )


def _check(nvml: ctypes.CDLL, code: int) -> None:
    if code:
        text = nvml.nvmlErrorString(code).decode(errors="replace")
        raise gpu.DriverError(f"error {code} ({text})")
