"""What GPU plugins share: loading and launching, runtime compilers, and searching for them.

Nothing here imports torch or names a vendor's library.
"""

from opdock.gpu._child import ChildFailed, output_of
from opdock.gpu._compilers import (
    Compiler,
    check_targets,
    describe,
    recipes,
    runtime_compile_command,
    split_targets,
)
from opdock.gpu._driver import Driver, DriverError, Module
from opdock.gpu._plugin import (
    detection,
    kernel_sources,
    library_version,
    mapped_library,
    mask_entries,
    nccl_version,
    triton_capability,
    wrong_torch,
)
from opdock.gpu._search import against_torch, matches, without_repeats

__all__ = [
    "ChildFailed",
    "Compiler",
    "Driver",
    "DriverError",
    "Module",
    "against_torch",
    "check_targets",
    "describe",
    "detection",
    "kernel_sources",
    "library_version",
    "mapped_library",
    "mask_entries",
    "matches",
    "nccl_version",
    "output_of",
    "recipes",
    "runtime_compile_command",
    "split_targets",
    "triton_capability",
    "without_repeats",
    "wrong_torch",
]
