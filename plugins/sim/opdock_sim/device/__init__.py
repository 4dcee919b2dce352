"""Importing this gives torch the device type "sim", and the module `torch.sim`."""

import atexit
import contextlib
import contextvars
import copyreg
import os
import time
import weakref
from typing import Any

import torch
from torch.utils.backend_registration import generate_methods_for_privateuse1_backend

from opdock_sim.device import _autocast, _module, _ops

# Hugging Face's libraries know a fixed list of devices, and these are their switches for others.
_HUGGING_FACE = {"ACCELERATE_TORCH_DEVICE": "sim", "USE_HUB_KERNELS": "0"}
_LEAF = contextvars.ContextVar[torch.Tensor]("leaf")


def _tell_hugging_face() -> None:
    for name, value in _HUGGING_FACE.items():
        if name not in os.environ:
            os.environ[name] = value
            os.unsetenv(name)  # a child process has no such device


def _reduce_generator(generator: torch.Generator) -> Any:
    """torch's own way asks every generator but the CPU's for an offset, and ours has none."""
    if generator.device.type != "sim":
        return generator.__reduce__()
    state = generator.initial_seed(), None, generator.get_state()
    return torch.Generator, (generator.device,), state


def _backward_pass(index: int) -> weakref.ref[torch.Tensor]:
    """Its leaf lives until the device's thread has let go of the graph and of the context."""
    context = contextvars.Context()
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(0, device=f"sim:{index}", dtype=torch.float32).requires_grad_()
        context.run(_LEAF.set, leaf)
        context.run(leaf.sum().backward)
    return weakref.ref(leaf)


def _start_autograd() -> None:
    """Autograd starts its devices' threads at the first backward pass, which may be over."""
    last = _module.device_count() - 1
    try:
        _backward_pass(last)
    except RuntimeError:
        torch.autograd.set_multithreading_enabled(False)
    _module.reset_peak_memory_stats(last)


@atexit.register
def _finish_autograd() -> None:
    """A device's thread frees a pass's objects after it returns, and aborts if Python has ended."""
    with contextlib.suppress(RuntimeError):  # as in a fork, which has no such threads
        leaves = [_backward_pass(index) for index in range(_module.device_count())]
        give_up = time.monotonic() + 1
        while any(leaf() is not None for leaf in leaves) and time.monotonic() < give_up:
            time.sleep(0.001)


torch._register_device_module("sim", _module)
generate_methods_for_privateuse1_backend(for_storage=True)
copyreg.pickle(torch.Generator, _reduce_generator)
_ops.register()
_autocast.register()
_start_autograd()
_tell_hugging_face()
