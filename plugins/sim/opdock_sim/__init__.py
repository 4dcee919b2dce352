"""opdock's simulated GPU. Programs wait for this import, so slow ones sit inside functions."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import opdock
from opdock import Capability, Detection, Device, Recipe, Sources, Toolchain, Unavailable, Usage
from opdock_sim import _machine

if TYPE_CHECKING:
    from opdock_sim._traffic import Traffic

OPDOCK_CONTRACT = 2

__all__ = ["count_traffic", "count_waits"]


def count_traffic(cached: int = 0) -> "AbstractContextManager[Traffic]":
    """Gives the bytes `read` and `written` by kernels, in tensors of more than `cached` bytes."""
    from opdock_sim import _traffic

    return _traffic.count(cached)


def count_waits() -> AbstractContextManager[list[str]]:
    """Gives a list that, after the block, names each call in which the host waited for a device."""
    from opdock_sim.device._native import waits

    return waits()


@opdock.hookimpl
def opdock_detect() -> Detection | Unavailable:
    if sys.platform != "linux":
        return Unavailable(reason="the simulator runs only on Linux", fix="use another backend")
    try:
        machine = _machine.from_environment()
    except opdock.OpdockError as error:
        return Unavailable(
            reason=f"{error.summary} {error.found}",
            fix=error.fix,
            visibility_variables=_machine.VARIABLES,
        )
    devices = [
        Device(
            index=index,
            name=f"Simulated GPU {number}",
            arch=_machine.TARGET,
            total_memory=machine.memory,
            cores=_machine.MULTIPROCESSORS,
            warp_size=machine.warp,
            selector=str(number),
        )
        for index, number in enumerate(machine.visible)
    ]
    return Detection(
        device_type="sim",
        devices=devices,
        found=f"simulated in host memory, with warps of {machine.warp}",
        visibility_variables=_machine.VARIABLES,
        torch_module="opdock_sim.device",
        sources_from=["cuda"],
        by_name_only=True,
    )


@opdock.hookimpl
def opdock_capabilities() -> dict[str, Capability]:
    without = _machine.from_environment().without
    has = Capability(support="native", reason="the simulated card has it")
    lacks = Capability(support="absent", reason="OPDOCK_SIM leaves it out")
    return {name: lacks if name in without else has for name in _machine.OPTIONAL_DTYPES}


@opdock.hookimpl
def opdock_usage(devices: Sequence[Device]) -> list[Usage]:
    """Each program has devices of its own. opdock takes off what this one holds."""
    return [Usage(free_memory=device.total_memory, utilization=0) for device in devices]


@opdock.hookimpl
def opdock_kernels() -> dict[str, Sources]:
    return opdock.gpu.kernel_sources(os.path.join(os.path.dirname(__file__), "kernels"))


@opdock.hookimpl
def opdock_recipes(sources: Sources) -> Sequence[Recipe] | Unavailable:
    from opdock_sim import _toolchain

    return _toolchain.recipes(sources)


@opdock.hookimpl
def opdock_targets(requested: str | None) -> list[str] | Unavailable:
    if requested in (None, _machine.TARGET):
        return [_machine.TARGET]
    return Unavailable(reason=f"{requested!r} is no target of sim", fix=f"use {_machine.TARGET}")


@opdock.hookimpl
def opdock_toolchains() -> list[Toolchain]:
    from opdock_sim import _toolchain

    return _toolchain.toolchains()


@opdock.hookimpl
def opdock_gpu_driver() -> object:
    from opdock_sim._runtime import EmulatorRuntime

    return EmulatorRuntime()
