"""What GPU plugins share: launching, answers to the hooks, and asking tools and libraries.

Nothing here imports torch or names a vendor's library. docs/gpu.md describes each name.
"""

from opdock.gpu._compilers import (
    Compiler,
    recipes,
    runtime_compile_command,
    targets,
    toolchains,
    vet_compilers,
)
from opdock.gpu._detection import detection, wrong_torch
from opdock.gpu._driver import Driver, DriverError, KernelFault, Launch, Runtime
from opdock.gpu._queries import ChildFailed, library_version, output_of
from opdock.gpu._search import find_files, kernel_sources, mapped_library
from opdock.gpu._torch_wheels import TorchWheel, torch_fix

__all__ = [
    "ChildFailed",
    "Compiler",
    "Driver",
    "DriverError",
    "KernelFault",
    "Launch",
    "Runtime",
    "TorchWheel",
    "detection",
    "find_files",
    "kernel_sources",
    "library_version",
    "mapped_library",
    "output_of",
    "recipes",
    "runtime_compile_command",
    "targets",
    "toolchains",
    "torch_fix",
    "vet_compilers",
    "wrong_torch",
]
