"""Asks torch's HIP runtime, which applies every mask and override just as it will for torch."""

import contextlib
import ctypes
import os
import re
import struct
from collections.abc import Mapping, Sequence

from opdock import Broken, Detection, Device, Unavailable, gpu, hookimpl, host
from opdock_rocm import _targets, _torch_wheels
from opdock_rocm._driver import HipDriver

_HIP_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_MASKS = (*_HIP_MASKS, "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_VARIABLES = (*_MASKS, "HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK")
KFD, WSL = "/dev/kfd", "/dev/dxg"
SYSFS = "/sys"

_INSUFFICIENT_DRIVER, _NO_DEVICE, _INVALID_DEVICE = 35, 100, 101
# What we read of hipDeviceProp_tR0600, whose layout that name fixes.
_PROPERTIES = struct.Struct("=256s16s16xQ12xi76xi4xi184x3i564x256s56x")
_PCI = ("pci_bus_id", "pci_device_id", "pci_domain_id")  # torch 2.6 gives none of these
_FAULT_FIX = "see rocminfo and dmesg; a reboot often mends it"
_NO_DRIVER = Unavailable(
    reason=f"there is no AMD GPU driver ({KFD} does not exist)",
    fix="on a machine with an AMD GPU, install amdgpu; give a container /dev/kfd and /dev/dri",
)


@hookimpl
def opdock_detect(started: Sequence[Mapping[str, str]]) -> Detection | Unavailable | Broken:
    torch = host.torch_build()
    if torch is None or not torch.hip:
        # With no runtime of torch's to ask, the kernel driver is the sign of a GPU.
        if not os.path.exists(KFD):
            return _NO_DRIVER
        wheels = _torch_wheels.published()
        return gpu.wrong_torch("an AMD GPU driver", "ROCm", wheels=wheels, cards=_kernel_cards())
    try:
        driver = HipDriver()
    except OSError as error:
        return Broken(
            reason=f"torch {torch.version}'s HIP runtime cannot be loaded: {error}",
            fix="reinstall torch, or set ROCM_PATH to the ROCm that it was built with",
        )
    try:
        if not started:
            count = ctypes.c_int()
            code = driver.library.hipGetDeviceCount(ctypes.byref(count))
            if code or not count.value:
                return _no_devices(driver, code or _NO_DEVICE, torch)
            started = [_properties(driver, index) for index in range(count.value)]
        number = driver.get(ctypes.c_int, "hipRuntimeGetVersion").value
    except gpu.DriverError as error:
        return Broken(reason=f"the driver is faulty: {error}", fix=_FAULT_FIX)
    runtime = (number // 10_000_000, number // 100_000 % 100)
    version = f"HIP {runtime[0]}.{runtime[1]}"
    return gpu.detection(
        [_device(index, each, runtime) for index, each in enumerate(started)],
        found=f"{len(started)} AMD GPU{'s' * (len(started) > 1)} ({version})",
        torch_targets=_targets.torch_targets(torch),
        driver_version=version,
        masks=_HIP_MASKS,
        wheels=_torch_wheels.published(),
        visibility_variables=_VARIABLES,
    )


def _kernel_cards() -> list[list[str]]:
    """What each card can run, as the kernel driver lists it, for when no runtime can be asked."""
    versions = []
    for path in gpu.find_files(SYSFS, "class/kfd/kfd/topology/nodes/*/properties"):
        # A container may not read the cards that it was not given. A processor's version is 0.
        with contextlib.suppress(PermissionError), open(path, "rb") as file:
            versions += re.findall(rb"gfx_target_version (\d+)(\d\d)(\d\d)\b", file.read())
    forced = re.findall(r"^(\d+)\.(\d+)\.(\d+)$", os.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
    return [["gfx{}{:x}{:x}".format(*map(int, each))] for each in forced or versions]


def _no_devices(driver: HipDriver, code: int, torch: host.TorchBuild) -> Unavailable | Broken:
    if code == _INSUFFICIENT_DRIVER:
        # amdgpu does not say which ROCm it can serve, so the last major version is offered.
        older = _torch_wheels.published(before_major=int(str(torch.hip).partition(".")[0]))
        return Broken(
            reason=f"the amdgpu driver is too old for torch {torch.version}",
            fix=gpu.torch_fix(
                "upgrade the driver, or install a torch built for an older ROCm",
                older,
                _kernel_cards(),
            ),
        )
    if code not in (_NO_DEVICE, _INVALID_DEVICE):
        said = driver.error_text(code)
        return Broken(
            reason=f"the driver is faulty: hipGetDeviceCount returned {said}", fix=_FAULT_FIX
        )
    if not (os.path.exists(KFD) or os.path.exists(WSL)):
        return _NO_DRIVER
    if os.path.exists(KFD) and not os.access(KFD, os.R_OK | os.W_OK):
        return Broken(
            reason=f"this user may not open {KFD}",
            fix="join the render and video groups, and log in again",
        )
    if masks := [f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ]:
        reason, fix = (
            f"{' with '.join(masks)} hides every device",
            "unset it, or name a device that exists",
        )
    else:
        reason, fix = (
            "the AMD driver is installed, and finds no GPU",
            "check rocminfo; give the job a GPU",
        )
    return Unavailable(reason=reason, fix=fix, visibility_variables=_VARIABLES)


def _properties(driver: HipDriver, index: int) -> dict[str, str]:
    """A device's properties, under the names that torch gives them."""
    import uuid

    raw = driver.get(ctypes.c_char * _PROPERTIES.size, "hipGetDevicePropertiesR0600", index).raw
    name, identity, memory, warp_size, units, integrated, *pci, arch = _PROPERTIES.unpack(raw)
    return {
        **dict(zip(_PCI, map(str, pci), strict=True)),
        "is_integrated": str(integrated),
        "name": name.partition(b"\0")[0].decode(errors="replace"),
        "gcnArchName": arch.partition(b"\0")[0].decode(errors="replace"),
        "multi_processor_count": str(units),
        "total_memory": str(memory),
        "warp_size": str(warp_size),
        "uuid": str(uuid.UUID(bytes=identity)),
    }


def _device(index: int, facts: Mapping[str, str], runtime: Sequence[int]) -> Device:
    arch = _targets.processor_of(facts["gcnArchName"])
    address = None
    if all(name in facts for name in _PCI):
        address = "{2:04x}:{0:02x}:{1:02x}.0".format(*(int(facts[name]) for name in _PCI))
    return Device(
        index=index,
        name=facts["name"] or arch,
        arch=arch,
        total_memory=int(facts["total_memory"]),
        cores=int(facts["multi_processor_count"]),
        warp_size=int(facts.get("warp_size") or (64 if arch.startswith("gfx9") else 32)),
        uuid=facts.get("uuid"),
        targets=_targets.runnable_on(facts["gcnArchName"]),
        runtime=runtime,
        shares_host_memory=facts.get("is_integrated") == "1" and _uses_host_pool(address),
        pci_address=address,
    )


def _uses_host_pool(address: str | None) -> bool:
    """An APU allocates from the larger of two pools: the host's, or what firmware has set aside."""
    stem = f"{SYSFS}/bus/pci/devices/{address}/mem_info"
    try:
        with open(f"{stem}_gtt_total", "rb") as shared, open(f"{stem}_vram_total", "rb") as own:
            return int(shared.read()) > int(own.read())
    except (OSError, ValueError):  # as under WSL, where the driver's own figures have to serve
        return False
