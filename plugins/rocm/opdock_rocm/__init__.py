"""opdock's AMD backend. Each hook imports only what it needs, since programs wait for them."""

import os
from collections.abc import Mapping, Sequence

import opdock
from opdock import Broken, Capability, Detection, Device, Recipe, Sources, Toolchain, Unavailable

OPDOCK_CONTRACT = 1


@opdock.hookimpl
def opdock_detect(started: Sequence[Mapping[str, str]]) -> Detection | Unavailable | Broken:
    from opdock_rocm import _detect

    return _detect.detect(started)


@opdock.hookimpl
def opdock_capabilities(device: Device) -> dict[str, Capability]:
    from opdock_rocm import _facts

    return _facts.capabilities(device)


@opdock.hookimpl
def opdock_libraries() -> dict[str, str]:
    from opdock_rocm import _facts

    return _facts.libraries()


@opdock.hookimpl
def opdock_kernels() -> dict[str, Sources]:
    return opdock.gpu.kernel_sources(os.path.join(os.path.dirname(__file__), "kernels"))


@opdock.hookimpl
def opdock_recipes(sources: Sources, target: str) -> Sequence[Recipe] | Unavailable:
    from opdock_rocm import _toolchain

    return _toolchain.recipes(sources, target)


@opdock.hookimpl
def opdock_targets(requested: str | None, present: Sequence[str]) -> list[str] | Unavailable:
    from opdock_rocm import _toolchain

    return _toolchain.targets(requested, present)


@opdock.hookimpl
def opdock_toolchains() -> list[Toolchain]:
    from opdock_rocm import _toolchain

    return _toolchain.survey()


@opdock.hookimpl
def opdock_find_library(name: str) -> opdock.Library | Unavailable | None:
    from opdock_rocm import _libraries

    return _libraries.find(name)


@opdock.hookimpl
def opdock_extension_compiler(
    language: str, standard: str, flags: Sequence[str], present: Sequence[str]
) -> opdock.ExtensionCompiler | Unavailable | None:
    from opdock_rocm import _extensions

    return _extensions.compiler(language, standard, flags, present)


@opdock.hookimpl
def opdock_gpu_driver() -> object:
    from opdock_rocm._driver import HipDriver

    return HipDriver()
