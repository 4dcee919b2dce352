"""opdock's NVIDIA backend. Programs wait for this import, so slow ones sit inside functions."""

from opdock_cuda._detect import opdock_detect
from opdock_cuda._driver import opdock_gpu_driver
from opdock_cuda._extensions import opdock_extension_compiler
from opdock_cuda._facts import opdock_capabilities, opdock_libraries
from opdock_cuda._libraries import opdock_find_library
from opdock_cuda._toolchain import opdock_kernels, opdock_recipes, opdock_targets, opdock_toolchains
from opdock_cuda._usage import opdock_usage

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
