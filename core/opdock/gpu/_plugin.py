"""Small answers that every GPU plugin gives in the same way."""

import ctypes
import os
from collections.abc import Callable, Sequence

from opdock import host
from opdock.gpu._child import ChildFailed, in_child
from opdock.hookspecs import Capability, Detection, Device, Sources, Unavailable


def kernel_sources(folder: str, suffix: str = ".cu") -> dict[str, Sources]:
    """Each file `NAME.cu` in the folder is the op `NAME`."""
    folder = os.path.realpath(folder)
    return {
        name.removesuffix(suffix): Sources(files=[os.path.join(folder, name)])
        for name in sorted(os.listdir(folder))
        if name.endswith(suffix)
    }


def mapped_library(name: str) -> str | None:
    """The file behind a library that this process has loaded, given the start of its name."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            paths = (os.fsdecode(line.rstrip(b"\n").split(None, 5)[-1]) for line in maps)
            return next((path for path in paths if os.path.basename(path).startswith(name)), None)
    except OSError:
        return None


def library_version(paths: Sequence[str], read: Callable[[str], str]) -> str | None:
    """Apply `read`, in a fork, to the first of these libraries that answers."""
    for path in paths:
        try:
            return str(in_child(read, path))
        except ChildFailed:
            continue
    return None


def nccl_version(path: str) -> str:
    """For `library_version`. RCCL answers as NCCL does."""
    code = ctypes.c_int()
    ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def mask_entries(variables: Sequence[str], count: int) -> list[str]:
    """How the first variable that is set names each visible device."""
    mask = next((os.environ[name] for name in variables if name in os.environ), "")
    entries = [entry.strip() for entry in mask.split(",") if entry.strip()]
    return entries[:count] if len(entries) >= count else [str(index) for index in range(count)]


def wrong_torch(found: str, platform: str) -> Unavailable:
    """For a machine that has the GPU, under a torch that was not built for `platform`."""
    torch = host.torch_build()
    if torch is None:
        problem = "torch is not installed"
    elif other := "ROCm" if torch.hip else "CUDA" if torch.cuda else None:
        problem = f"torch {torch.version} was built for {other}"
    else:
        problem = f"torch {torch.version} was built without {platform}"
    return Unavailable(
        reason=f"{found}, but {problem}",
        fix=f"install a {platform} build of torch, or set OPDOCK_ACCELERATOR=cpu",
    )


def detection(
    devices: Sequence[Device],
    found: str,
    torch_targets: Sequence[str],
    driver_version: str,
    visibility_variables: Sequence[str],
) -> Detection | Unavailable:
    """Offer the devices, unless torch has kernels for none. No `torch_targets` means unknown."""
    unserved = [
        each for each in devices if torch_targets and not set(each.targets) & set(torch_targets)
    ]
    if unserved:
        cards = ", ".join(f"device {each.index} ({each.name}, {each.arch})" for each in unserved)
        found += f", but torch has no kernels for {cards}; it has {', '.join(torch_targets)}"
    if len(unserved) == len(devices):
        return Unavailable(
            reason=found,
            fix=f"install a build of torch that targets {devices[0].arch}",
            visibility_variables=visibility_variables,
        )
    return Detection(
        device_type="cuda",
        devices=devices,
        priority=100,
        found=found,
        driver_version=driver_version,
        communication_backend="nccl" if os.name == "posix" else "gloo",
        visibility_variables=visibility_variables,
    )


def triton_capability(arch: str, is_supported: bool) -> Capability:
    if not is_supported:
        return Capability(support="absent", reason=f"Triton does not support {arch}")
    if not host.is_installed("triton"):
        return Capability(support="absent", reason="the triton package is not installed")
    return Capability(support="native", reason=f"Triton is installed and supports {arch}")
