"""Finds NVRTC and nvcc by their files. Nothing is loaded or started."""

import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator

from opdock import gpu, host

_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
SYSTEM_ROOTS = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/usr")
_LIBRARY_FOLDERS = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu")
_HEADER_FOLDERS = ("include", "targets/*/include")


def compilers() -> list[gpu.Compiler]:
    """Best first: the user's toolkit; then NVRTC before nvcc, and wheels before the rest."""
    torch = host.torch_build()
    named = [each for name in _HOME_VARIABLES for each in _named(name)]
    others = [each for root, how in _roots(torch) for each in _compilers_in(root, how)]
    if path := shutil.which("nvcc"):
        # It may be a wrapper script, and then its parent is no toolkit.
        others.append(
            gpu.Compiler("nvcc", os.path.abspath(path), "on PATH", _wrapped_version(path))
        )
    others.sort(key=lambda each: each.name != "nvrtc")
    built_for = torch.cuda if torch else None
    return gpu.without_repeats(
        [*named, *(gpu.against_torch(each, built_for, "CUDA_HOME") for each in others)]
    )


def _named(variable: str) -> list[gpu.Compiler]:
    root = os.environ.get(variable)
    if not root:
        return []
    miss = gpu.Compiler("nvcc", root, variable, rejected="it holds neither NVRTC nor bin/nvcc")
    return list(_compilers_in(os.path.abspath(root), variable)) or [miss]


def _roots(torch: host.TorchBuild | None) -> Iterator[tuple[str, str]]:
    sites = [os.path.dirname(torch.folder)] if torch else []
    for site in dict.fromkeys([*sites, *(entry for entry in sys.path if os.path.isabs(entry))]):
        for root in gpu.matches(site, "nvidia/cu[0-9]*", "nvidia/cuda_nvrtc", "nvidia/cuda_nvcc"):
            yield root, "in a wheel"
    if torch:
        yield torch.folder, "inside torch"
    for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"))):
        yield prefix, "in the environment"
    if path := shutil.which("nvcc"):
        yield os.path.dirname(os.path.dirname(os.path.realpath(path))), "on PATH"
    for pattern in SYSTEM_ROOTS:
        for root in sorted(glob.glob(pattern), reverse=True):
            yield root, "on the system"


def _compilers_in(root: str, how: str) -> Iterator[gpu.Compiler]:
    for path in gpu.matches(root, *(f"{folder}/libnvrtc.so.[0-9]*" for folder in _LIBRARY_FOLDERS)):
        major = int(re.findall(r"\.so\.(\d+)", path)[-1])
        if builtins := builtins_of(path):
            minor = int(re.findall(r"\.so\.\d+\.(\d+)", builtins)[-1])
            yield gpu.Compiler("nvrtc", path, how, (major, minor))
        else:
            yield gpu.Compiler("nvrtc", path, how, (major,), "libnvrtc-builtins is not beside it")
    nvcc = os.path.join(root, "bin/nvcc")
    if os.access(nvcc, os.X_OK):
        yield gpu.Compiler("nvcc", nvcc, how, _toolkit_version(root) or _wrapped_version(nvcc))


def builtins_of(nvrtc: str) -> str:
    major = re.findall(r"\.so\.(\d+)", nvrtc)[-1]
    return next(
        iter(gpu.matches(os.path.dirname(nvrtc), f"libnvrtc-builtins.so.{major}.[0-9]*")), ""
    )


def _toolkit_version(root: str) -> tuple[int, ...]:
    for header in gpu.matches(
        root, *(f"{folder}/cuda_runtime_api.h" for folder in _HEADER_FOLDERS)
    ):
        if match := re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", _start_of(header)):
            return int(match[1]) // 1000, int(match[1]) % 1000 // 10
    return ()


def _wrapped_version(path: str) -> tuple[int, ...]:
    text = _start_of(path)
    match = re.search(rb"(/[^\s\"']+)/bin/nvcc", text) if text.startswith(b"#!") else None
    return _toolkit_version(os.fsdecode(match[1])) if match else ()


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 15)
    except OSError:
        return b""
