"""opdock's AMD backend. Programs wait for this import, so slow ones sit inside functions."""

from opdock_rocm._detect import opdock_detect
from opdock_rocm._driver import opdock_gpu_driver
from opdock_rocm._extensions import opdock_extension_compiler
from opdock_rocm._facts import opdock_capabilities, opdock_libraries
from opdock_rocm._libraries import opdock_find_library
from opdock_rocm._toolchain import opdock_kernels, opdock_recipes, opdock_targets, opdock_toolchains
from opdock_rocm._usage import opdock_usage

OPDOCK_CONTRACT = 2

__all__ = [
    "opdock_capabilities",
    "opdock_detect",
    "opdock_extension_compiler",
    "opdock_find_library",
    "opdock_gpu_driver",
    "opdock_kernels",
    "opdock_libraries",
    "opdock_recipes",
    "opdock_targets",
    "opdock_toolchains",
    "opdock_usage",
]
