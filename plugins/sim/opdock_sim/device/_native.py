"""Builds the device's C++ half, and puts it in torch's one slot for an outside device."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.backend_registration import rename_privateuse1_backend

import opdock
from opdock_sim import _machine

machine = _machine.from_environment()


def _slot_is_taken(owner: str) -> opdock.OpdockError:
    return opdock.OpdockError(
        "torch has one slot for an outside device (PrivateUse1), and it is taken.",
        found=f"it belongs to {owner}",
        fix="use sim in a process that does not import that device's package; "
        "TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps torch from importing it",
    )


def _start() -> ctypes.CDLL:
    if (owner := torch._C._get_privateuse1_backend_name()) not in ("privateuseone", "sim"):
        raise _slot_is_taken(repr(owner))
    sources = sorted(Path(__file__).parent.glob("*.cpp"))
    # Ops spend their time in torch's kernels, so a quick build matters more than a quick call.
    path = opdock.load_extension("opdock_sim", sources, ["-O0"], is_python_module=False)
    loaded = ctypes.CDLL(path)
    loaded.sim_start.restype, loaded.sim_count_waits.restype = ctypes.c_bool, ctypes.c_char_p
    loaded.sim_take_kernels_race.restype = ctypes.c_char_p
    memory, checks_races = ctypes.c_size_t(machine.memory), machine.races == "raise"
    if not loaded.sim_start(len(machine.visible), memory, checks_races):
        raise _slot_is_taken("a package that has not named its device")
    rename_privateuse1_backend("sim")
    for capability in machine.without:
        for name in _machine.OPTIONAL_DTYPES[capability]:
            sample = torch.empty(0, dtype=getattr(torch, name), device="cpu")
            loaded.sim_leave_out(ctypes.c_void_p(sample._cdata))
    return loaded


library = _start()


def new_default_generator(index: int) -> torch.Generator:
    """Call it for each device, in order."""
    generator = torch.Generator(f"sim:{index}").manual_seed(torch.initial_seed())
    library.sim_add_default_generator(ctypes.c_void_p(generator._cdata))  # type: ignore[attr-defined]
    return generator


def memory_usage(index: int, reset_peak: bool = False) -> tuple[int, int]:
    """The bytes that are allocated now, and the most that have been."""
    answer = (ctypes.c_size_t * 2)()
    library.sim_usage(index, reset_peak, answer)
    return answer[0], answer[1]


@contextlib.contextmanager
def waits() -> Iterator[list[str]]:
    causes: list[str] = []
    before = len(library.sim_count_waits(1))
    try:
        yield causes
    finally:
        causes += library.sim_count_waits(-1)[before:].decode().splitlines()
