"""Asks the driver, which applies the masks and the order that torch sees. No context starts."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence

from opdock import Broken, Detection, Device, Unavailable, gpu, hookimpl, host
from opdock_cuda import _targets, _torch_wheels
from opdock_cuda._driver import LIBRARY, CudaDriver

_MASK = "CUDA_VISIBLE_DEVICES"
_VARIABLES = (_MASK, "CUDA_DEVICE_ORDER")
DEVICE_NODE = "/dev/nvidiactl"

_NO_DEVICE, _INVALID_DEVICE = 100, 101
_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR = 16, 18, 75, 76
_FAULTS = {
    34: ("only a stub of the driver was found", "take the stubs folder off LD_LIBRARY_PATH"),
    802: ("the NVLink fabric is not ready", "start nvidia-fabricmanager, at the driver's version"),
    803: (
        "the driver's library and its kernel module have different versions",
        "reboot after a driver upgrade; in a container, remove any libcuda that the image holds",
    ),
    804: (
        "a forward-compatibility driver was loaded, and this card does not support one",
        "take the compat folder off LD_LIBRARY_PATH, or upgrade the driver",
    ),
}
_OTHER_FAULT = ("the driver is faulty", "see nvidia-smi and dmesg; a reboot often mends it")


@hookimpl
def opdock_detect(started: Sequence[Mapping[str, str]]) -> Detection | Unavailable | Broken:
    try:
        driver = CudaDriver()
    except OSError as error:
        return _no_driver(error)
    torch = host.torch_build()
    try:
        if not (started and torch and torch.cuda):
            if code := driver.library.cuInit(0):
                return _no_devices(driver, code)
            count = driver.get(ctypes.c_int, "cuDeviceGetCount").value
            started = [_properties(driver, index) for index in range(count)]
        api = driver.get(ctypes.c_int, "cuDriverGetVersion").value
    except gpu.DriverError as error:
        return Broken(reason=f"{_OTHER_FAULT[0]}: {error}", fix=_OTHER_FAULT[1])
    if not started:
        return _no_devices(driver, _NO_DEVICE)
    runtime = (api // 1000, api % 1000 // 10)
    devices = [_device(index, each, runtime) for index, each in enumerate(started)]
    return _check_against_torch(devices, torch)


def _no_driver(error: OSError) -> Unavailable | Broken:
    # The loader names a file that it found, and could not load, by its whole path.
    if os.path.exists(DEVICE_NODE) or str(error).startswith("/"):
        return Broken(
            reason=f"NVIDIA's driver is here, but its library cannot be loaded: {error}",
            fix="reinstall the driver; start a container with --gpus, so that it is mounted",
        )
    torch = host.torch_build()  # an image is built with no driver, and should hear of this too
    also = f", and torch {torch.version} has no CUDA" if torch and not torch.cuda else ""
    return Unavailable(
        reason=f"there is no NVIDIA driver ({LIBRARY} was not found){also}",
        fix="on a machine with an NVIDIA GPU, install the driver; start a container with --gpus",
    )


def _no_devices(driver: CudaDriver, code: int) -> Unavailable | Broken:
    mask = os.environ.get(_MASK)
    if mask is not None and code in (_NO_DEVICE, _INVALID_DEVICE):
        reason, fix = (
            f"{_MASK}={mask!r} hides every device",
            "unset it, or name a device that exists",
        )
    elif code == _NO_DEVICE:
        reason = "NVIDIA's driver is installed, and finds no GPU"
        fix = "check nvidia-smi; give the container or the job a GPU"
    else:
        cause, fix = _FAULTS.get(code, _OTHER_FAULT)
        return Broken(reason=f"{cause}: cuInit returned {driver.error_text(code)}", fix=fix)
    return Unavailable(reason=reason, fix=fix, visibility_variables=_VARIABLES)


def _properties(driver: CudaDriver, index: int) -> dict[str, str]:
    """A device's properties, under the names that torch gives them."""
    import uuid

    device = driver.get(ctypes.c_int, "cuDeviceGet", index)

    def attribute(number: int) -> str:
        return str(driver.get(ctypes.c_int, "cuDeviceGetAttribute", number, device).value)

    name = driver.get(ctypes.c_char * 256, "cuDeviceGetName", 256, device).value
    # The second version tells MIG instances apart.
    getter = (
        "cuDeviceGetUuid_v2" if hasattr(driver.library, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    )
    return {
        "name": name.decode(errors="replace"),
        "major": attribute(_MAJOR),
        "minor": attribute(_MINOR),
        "multi_processor_count": attribute(_MULTIPROCESSORS),
        "is_integrated": attribute(_INTEGRATED),
        "total_memory": str(driver.get(ctypes.c_size_t, "cuDeviceTotalMem_v2", device).value),
        "uuid": str(uuid.UUID(bytes=driver.get(ctypes.c_char * 16, getter, device).raw)),
    }


def _device(index: int, facts: Mapping[str, str], runtime: Sequence[int]) -> Device:
    number = 10 * int(facts["major"]) + int(facts["minor"])
    return Device(
        index=index,
        name=facts["name"],
        arch=f"sm_{number}",
        total_memory=int(facts["total_memory"]),
        cores=int(facts["multi_processor_count"]),
        warp_size=32,
        uuid=facts.get("uuid"),
        targets=_targets.runnable_on(number),
        runtime=runtime,
        shares_host_memory=facts.get("is_integrated") == "1",
    )


def _check_against_torch(
    devices: list[Device], torch: host.TorchBuild | None
) -> Detection | Unavailable | Broken:
    major, minor = devices[0].runtime
    release = re.search(r"\.so\.(\d{3,}[\d.]*)$", gpu.mapped_library("libcuda.so") or "")
    version = f"{release[1]}, CUDA {major}.{minor}" if release else f"CUDA {major}.{minor}"
    found = f"{len(devices)} NVIDIA GPU{'s' * (len(devices) > 1)} (driver {version})"
    wheels, cards = _torch_wheels.for_driver(major), [each.targets for each in devices]
    if torch is None or not torch.cuda:
        return gpu.wrong_torch(found, "CUDA", wheels=wheels, cards=cards)
    if major < int(torch.cuda.partition(".")[0]):
        return Broken(
            reason=f"{found}, but the driver is too old for torch {torch.version}",
            fix=gpu.torch_fix(
                f"upgrade the driver, or install a torch built for CUDA {major}", wheels, cards
            ),
        )
    # Newer drivers let a Tegra run torch's desktop kernels, so there torch alone can tell.
    is_tegra = _targets.number_of(devices[0].arch) in _targets.TEGRA
    return gpu.detection(
        devices,
        found=found,
        torch_targets=() if is_tegra else _targets.torch_targets(torch),
        driver_version=version,
        masks=[_MASK],
        wheels=wheels,
        visibility_variables=_VARIABLES,
    )
