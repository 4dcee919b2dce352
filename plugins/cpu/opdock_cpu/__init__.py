"""opdock's CPU backend."""

from collections.abc import Sequence

import opdock
from opdock import Capability, Detection, Device, Recipe, Sources, Toolchain, Unavailable, host
from opdock_cpu import _capabilities, _kernels, _processor, _toolchain

OPDOCK_CONTRACT = 1


@opdock.hookimpl
def opdock_detect() -> Detection:
    processor = _processor.this_processor()
    device = Device(
        index=0,
        name=processor.name,
        arch=processor.level,
        total_memory=host.total_memory(),
        cores=host.usable_cores(),
    )
    return Detection(
        device_type="cpu",
        devices=[device],
        priority=10,
        found=f"{processor.machine} processor, at the {processor.level} instruction level",
        communication_backend="gloo",
    )


@opdock.hookimpl
def opdock_capabilities() -> dict[str, Capability]:
    return _capabilities.of(_processor.this_processor())


@opdock.hookimpl
def opdock_kernels() -> dict[str, Sources]:
    return _kernels.sources()


@opdock.hookimpl
def opdock_recipes(sources: Sources, target: str) -> Sequence[Recipe] | Unavailable:
    return _toolchain.recipes(sources, target)


@opdock.hookimpl
def opdock_toolchains() -> list[Toolchain]:
    return _toolchain.survey()


@opdock.hookimpl
def opdock_libraries() -> dict[str, str]:
    torch = host.torch_build()
    return {"gloo": torch.version} if torch else {}  # gloo is part of torch, and has no number
