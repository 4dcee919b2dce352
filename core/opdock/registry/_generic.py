"""The built-in backend, with references only.

It serves a device that torch sees and no installed plugin claims, and else the CPU. torch is
imported, in a probe, only when a driver's file or torch's build suggests such a device.
"""

import os
import platform
import sys
from collections.abc import Collection
from typing import Any

from opdock import host
from opdock.hookspecs import Capability, Detection, Device, hookimpl

NAME = "generic"

# By a plugin's usual name: torch's device type, its field of TorchBuild, and the driver's files.
_DRIVER_HINTS = {
    "cuda": ("cuda", "cuda", ("/dev/nvidiactl", "/dev/dxg", "/dev/nvhost-ctrl", "/dev/nvgpu")),
    "rocm": ("cuda", "hip", ("/dev/kfd", "/dev/dxg")),
    "xpu": ("xpu", "xpu", ("/dev/dri", "/dev/dxg")),
}
_MASKS = {"cuda": ("CUDA_VISIBLE_DEVICES",), "xpu": ("ZE_AFFINITY_MASK",)}


def may_find_device(plugins: Collection[str], served: Collection[str], out_of_tree: bool) -> bool:
    """`plugins` are the installed names, and `served` the device types that are ready."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "mps" not in (*plugins, *served)
    if out_of_tree and set(served) <= {"cpu"}:
        return True
    for plugin, (device_type, build_field, files) in _DRIVER_HINTS.items():
        claimed = plugin in plugins or device_type in served
        has_driver = sys.platform == "win32" or any(map(os.path.exists, files))
        if not claimed and has_driver and getattr(host.torch_build(), build_field, None):
            return True
    return False


class _Processor:
    @hookimpl
    def opdock_detect(self) -> Detection:
        device = Device(
            index=0,
            name=platform.machine() or "processor",
            total_memory=host.total_memory(),
            cores=host.usable_cores(),
        )
        return Detection(
            device_type="cpu",
            devices=[device],
            priority=0,
            found="the last resort: torch's own CPU ops",
        )

    @hookimpl
    def opdock_capabilities(self) -> dict[str, Capability]:
        unknown = Capability(support="emulated", reason="torch runs it; opdock-cpu can say how")
        double = Capability(support="native", reason="every processor that torch runs on has it")
        return {"bf16": unknown, "fp16": unknown, "fp64": double}


class _TorchDevice:
    @hookimpl
    def opdock_detect(self) -> Detection:
        device_type, module = _torch_accelerator()
        if module is None:
            return PROCESSOR.opdock_detect()
        return Detection(
            device_type=device_type,
            devices=[_describe(module, device_type, i) for i in range(module.device_count())],
            priority=20,
            found=f"torch sees a {device_type} device that no installed plugin claims",
            visibility_variables=_MASKS.get(device_type, ()),
        )

    @hookimpl
    def opdock_capabilities(self, device: Device) -> dict[str, Capability]:
        device_type, module = _torch_accelerator()
        if module is None:
            return PROCESSOR.opdock_capabilities()
        properties = _properties(module, device.index)
        runs = Capability(support="emulated", reason="torch runs it; only a plugin can say how")
        claims = {"bf16": runs, "fp16": runs}
        # These may create a context, which ends with this probe.
        if _says_bf16_is_native(module, device.index):
            claims["bf16"] = Capability(support="native", reason="torch says so")
        if getattr(properties, "has_fp64", True) and _computes_in_fp64(device_type, device.index):
            claims["fp64"] = runs
        return claims


def _says_bf16_is_native(module: Any, index: int) -> bool:
    import inspect

    try:
        if module.device_count() > 1:
            module.set_device(index)
        ask = module.is_bf16_supported
        tells_apart = "including_emulation" in inspect.signature(ask).parameters
        return bool(ask(including_emulation=False) if tells_apart else ask())
    except Exception:  # a vendor's module may lack these, or refuse
        return False


def _computes_in_fp64(device_type: str, index: int) -> bool:
    import torch

    try:
        one = torch.ones((), dtype=torch.float64, device=f"{device_type}:{index}")
        return float(one + 2**-40) != 1  # some devices round it to fp32 in silence
    except Exception:
        return False


def _torch_accelerator() -> tuple[str, Any]:
    import torch

    try:
        device = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6 raises where later ones return None
        device = None
    # A CUDA build names cuda even on a machine with no GPU.
    if device is None or not torch.get_device_module(device.type).is_available():
        return "cpu", None
    return device.type, torch.get_device_module(device.type)


def _properties(module: Any, index: int) -> Any:
    return module.get_device_properties(index) if hasattr(module, "get_device_properties") else None


def _describe(module: Any, device_type: str, index: int) -> Device:
    properties = _properties(module, index)
    working_set = getattr(module, "recommended_max_memory", int)()  # all that MPS says of its size
    # An AMD APU's memory may be set aside from the host's. Only its plugin can tell.
    is_amd = getattr(host.torch_build(), "hip", None)
    is_integrated = getattr(properties, "is_integrated", False) and not is_amd
    return Device(
        index=index,
        name=str(getattr(properties, "name", device_type)),
        total_memory=int(getattr(properties, "total_memory", working_set)),
        shares_host_memory=device_type == "mps" or bool(is_integrated),
    )


PROCESSOR = _Processor()
TORCH_DEVICE = _TorchDevice()
