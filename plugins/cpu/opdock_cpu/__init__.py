"""opdock's CPU backend. Each hook imports only what it needs, since programs wait for them."""

from collections.abc import Sequence

import opdock
from opdock import Capability, Detection, Device, Recipe, Sources, Toolchain, Unavailable, host

OPDOCK_CONTRACT = 2


@opdock.hookimpl
def opdock_detect() -> Detection:
    from opdock_cpu import _processor

    processor = _processor.this_processor()
    device = Device(
        index=0,
        name=processor.name,
        arch=processor.levels[0],
        targets=processor.levels,
        runtime=_processor.glibc_version(),
        total_memory=host.total_memory(),
        cores=host.usable_cores(),
    )
    return Detection(
        device_type="cpu",
        devices=[device],
        priority=10,
        found=f"{processor.machine} processor, at the {device.arch} instruction level",
        communication_backend="gloo",
    )


@opdock.hookimpl
def opdock_capabilities() -> dict[str, Capability]:
    from opdock_cpu import _capabilities, _processor

    return _capabilities.of(_processor.this_processor())


@opdock.hookimpl
def opdock_kernels() -> dict[str, Sources]:
    from opdock_cpu import _kernels

    return _kernels.sources()


@opdock.hookimpl
def opdock_recipes(sources: Sources, target: str) -> Sequence[Recipe] | Unavailable:
    from opdock_cpu import _toolchain

    return _toolchain.recipes(sources, target)


@opdock.hookimpl
def opdock_targets(requested: str | None) -> list[str] | Unavailable:
    from opdock_cpu import _toolchain

    return _toolchain.targets(requested)


@opdock.hookimpl
def opdock_toolchains() -> list[Toolchain]:
    from opdock_cpu import _toolchain

    return _toolchain.toolchains()


@opdock.hookimpl
def opdock_extension_compiler(
    language: str, standard: str
) -> opdock.ExtensionCompiler | Unavailable | None:
    from opdock_cpu import _extensions

    return _extensions.compiler(standard) if language == "c++" else None


@opdock.hookimpl
def opdock_libraries() -> dict[str, str]:
    torch = host.torch_build()
    return {"gloo": torch.version} if torch else {}  # gloo is part of torch, and has no number
