"""How busy each card is, from AMD SMI. It ignores masks and has its own order.

Cards are joined on their UUID. Many have none, and SMI gives HIP's only since ROCm 6.4: there the
PCI address serves.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from opdock import Device, Unavailable, Usage, gpu, hookimpl
from opdock_rocm import _search

LIBRARY = "libamd_smi"
_INIT_GPUS = 2
_VRAM, _GTT = 0, 2
_UUID_AT = 16  # in amdsmi_enumeration_info_t
_STRUCT_BYTES = 1024  # more than either struct that is read, whose sizes vary with the release


@hookimpl
def opdock_usage(devices: Sequence[Device]) -> list[Usage | Unavailable]:
    try:
        smi = ctypes.CDLL(next(iter(_search.libraries(LIBRARY)), f"{LIBRARY}.so"))
        _call(smi.amdsmi_init, ctypes.c_uint64(_INIT_GPUS))
        sockets = _handles(smi.amdsmi_get_socket_handles)
        cards = [
            card for each in sockets for card in _handles(smi.amdsmi_get_processor_handles, each)
        ]
    except (OSError, gpu.DriverError) as error:
        fix = "install ROCm's amd-smi-lib package, or set ROCM_PATH to a ROCm that has it"
        return [Unavailable(reason=f"AMD SMI cannot be used: {error}", fix=fix)] * len(devices)
    return [_usage(smi, cards, device) for device in devices]


def _usage(smi: ctypes.CDLL, cards: list[ctypes.c_void_p], device: Device) -> Usage | Unavailable:
    matches = [card for card in cards if device.uuid and _uuid(smi, card) == device.uuid]
    if len(matches) != 1:
        matches = [card for card in cards if _pci_address(smi, card) == device.pci_address]
    if len(matches) != 1:
        return Unavailable(
            reason=f"{len(matches)} of AMD SMI's cards have its UUID or its PCI address",
            fix="upgrade ROCm's amd-smi-lib package",
        )
    pool = _GTT if device.shares_host_memory else _VRAM
    total, used = ctypes.c_uint64(), ctypes.c_uint64()
    try:
        _call(smi.amdsmi_get_gpu_memory_total, matches[0], pool, ctypes.byref(total))
        _call(smi.amdsmi_get_gpu_memory_usage, matches[0], pool, ctypes.byref(used))
    except gpu.DriverError as error:
        return Unavailable(reason=f"AMD SMI cannot read it: {error}", fix="see amd-smi and dmesg")
    engines = (ctypes.c_uint32 * (_STRUCT_BYTES // 4))()
    # A figure that the card lacks may also come back as all ones.
    has_activity = not smi.amdsmi_get_gpu_activity(matches[0], engines) and engines[0] <= 100
    return Usage(
        free_memory=max(0, total.value - used.value),
        utilization=engines[0] if has_activity else None,
    )


def _uuid(smi: ctypes.CDLL, card: ctypes.c_void_p) -> str | None:
    """HIP's 16 bytes are the characters that follow "GPU-". With no UUID, those are "XX"."""
    import uuid

    info = ctypes.create_string_buffer(_STRUCT_BYTES)
    read = getattr(smi, "amdsmi_get_gpu_enumeration_info", None)
    if read is None or read(card, info):
        return None
    digits = info.raw[_UUID_AT:].partition(b"\0")[0].removeprefix(b"GPU-")
    return str(uuid.UUID(bytes=digits)) if len(digits) == 16 else None


def _pci_address(smi: ctypes.CDLL, card: ctypes.c_void_p) -> str:
    """With function 0, as HIP has it. SMI keeps a partition's number there."""
    packed = ctypes.c_uint64()
    if smi.amdsmi_get_gpu_device_bdf(card, ctypes.byref(packed)):
        return ""
    return f"{packed.value >> 16:04x}:{packed.value >> 8 & 255:02x}:{packed.value >> 3 & 31:02x}.0"


def _handles(function: Callable[..., int], *owner: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint32()
    _call(function, *owner, ctypes.byref(count), None)
    handles = (ctypes.c_void_p * count.value)()
    _call(function, *owner, ctypes.byref(count), handles)
    return [ctypes.c_void_p(each) for each in handles[: count.value]]


def _call(function: Callable[..., int], *arguments: Any) -> None:
    if code := function(*arguments):
        raise gpu.DriverError(f"{function.__name__} returned status {code}")
