"""Facts about this machine and its torch, read with no torch import. Plugins may use them."""

from opdock.host._limits import available_memory, total_memory, usable_cores
from opdock.host._torch import TorchBuild, is_installed, torch_build

__all__ = [
    "TorchBuild",
    "available_memory",
    "is_installed",
    "torch_build",
    "total_memory",
    "usable_cores",
]
