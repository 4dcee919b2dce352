"""Loads and launches kernels that were built for the emulator."""

import ctypes
import os
import struct
from typing import Any, NamedTuple

from opdock import gpu
from opdock_sim import _traffic

_LAUNCH = struct.Struct("PPNP7q3iPP")  # Launch in emulator/launch.h
_REFUSED, _FAULTED = 1, 2  # Outcome, there


class _Kernel(NamedTuple):
    name: str
    address: int
    run: Any


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


class EmulatorRuntime(gpu.Runtime):
    def load_binary(self, image: bytes, index: int) -> ctypes.CDLL:
        # The descriptor stays open, since the loader knows a library by its path.
        descriptor = os.memfd_create("opdock-sim-kernel")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(image)
        try:
            library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
            library.opdock_sim_run.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t
        except (OSError, AttributeError) as error:
            raise gpu.DriverError(f"the binary is not for the emulator: {error}") from None
        return library

    def find_kernel(self, binary: ctypes.CDLL, name: str) -> _Kernel:
        if not hasattr(binary, name):
            raise gpu.DriverError("the binary has no such function")
        return _Kernel(name, _address(getattr(binary, name)), binary.opdock_sim_run)

    def queue_kernel(self, kernel: _Kernel, launch: gpu.Launch) -> None:
        from opdock_sim.device._native import library, machine

        arguments = _address(ctypes.c_char_p(launch.arguments)), len(launch.arguments)
        finder = _address(library.sim_find_allocation)
        shape = *launch.blocks, *launch.threads, launch.shared_bytes
        device = launch.device, machine.warp, machine.timeout
        notes = _address(library.sim_note_kernels_access), _address(_traffic.listener())
        packed = _LAUNCH.pack(kernel.address, *arguments, finder, *shape, *device, *notes)
        reason = ctypes.create_string_buffer(512)
        outcome = kernel.run(packed, reason, len(reason))
        race = library.sim_take_kernels_race().decode()
        if outcome == _REFUSED:
            raise gpu.DriverError(
                f"the kernel {kernel.name} cannot be launched: {os.fsdecode(reason.value)}",
                found=f"{launch.blocks} blocks of {launch.threads} threads, "
                f"with {launch.shared_bytes} bytes of shared memory",
                fix="keep the launch within that limit",
            )
        if outcome == _FAULTED:
            raise gpu.KernelFault(
                f"in the kernel {kernel.name}, {os.fsdecode(reason.value)}",
                fix="correct the kernel: on a GPU it would hang, fault or give wrong results",
            )
        if race:
            raise gpu.KernelFault(f"at the launch of {kernel.name}, {race}")
