"""What `get_accelerator()` returns, and which one that is."""

from opdock.accelerator._accelerator import Accelerator
from opdock.accelerator._selection import get_accelerator, set_accelerator, use_accelerator

__all__ = ["Accelerator", "get_accelerator", "set_accelerator", "use_accelerator"]
