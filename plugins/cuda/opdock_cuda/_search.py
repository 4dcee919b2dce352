"""Finds NVRTC, nvcc and the folders of libraries by their files. Nothing is loaded or started."""

import glob
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdock import gpu, host

HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
SYSTEM_ROOTS: Sequence[str] = ("/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda", "/usr")
if sys.platform == "win32":
    _PROGRAMS = glob.escape(os.environ.get("PROGRAMFILES", "C:\\Program Files"))
    SYSTEM_ROOTS = (os.path.join(_PROGRAMS, "NVIDIA GPU Computing Toolkit", "CUDA", "v*"),)
_LIBRARY_FOLDERS = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu")
_DLL_FOLDERS = ("bin", "bin/x64", "bin/x86_64", "lib", "Library/bin", "Library/bin/x64")
_HEADER_FOLDERS = ("include", "targets/*/include", "include/*-linux-gnu")


def which(program: str) -> str | None:
    import shutil

    return shutil.which(program)


def compilers() -> list[gpu.Compiler]:
    """Best first: the user's toolkit; then NVRTC before nvcc, and wheels before the rest."""
    torch = host.torch_build()
    named = [each for name in HOME_VARIABLES for each in _named(name)]
    others = [each for root, how in _roots(torch) for each in _compilers_in(root, how)]
    if path := which("nvcc"):
        # It may be a wrapper script, and then its parent is no toolkit.
        path, version = os.path.abspath(path), _wrapped_version(path)
        others.append(gpu.Compiler(name="nvcc", path=path, found="on PATH", version=version))
    if sys.platform == "win32":
        named, others = ([*map(_reject_nvcc, each)] for each in (named, others))
    others.sort(key=lambda each: each.name != "nvrtc")
    built_for = torch.cuda if torch else None
    return gpu.vet_compilers(named, others, built_for=built_for, variable="CUDA_HOME")


def _reject_nvcc(compiler: gpu.Compiler) -> gpu.Compiler:
    if compiler.name != "nvcc" or compiler.rejected:
        return compiler
    return replace(compiler, rejected="on Windows, opdock builds kernels only with NVRTC")


def _named(variable: str) -> list[gpu.Compiler]:
    root = os.environ.get(variable)
    if not root:
        return []
    flaw = "it holds neither NVRTC nor bin/nvcc"
    miss = gpu.Compiler(name="nvcc", path=root, found=variable, rejected=flaw)
    return list(_compilers_in(os.path.abspath(root), variable)) or [miss]


def named_roots(variables: Sequence[str]) -> list[tuple[str, str]]:
    return [(os.path.abspath(os.environ[name]), name) for name in variables if os.environ.get(name)]


def ignored_variable_warnings(used: str, reason: str) -> list[str]:
    """A warning for each toolkit that the user named, and that outranks what was `used`."""
    names = itertools.takewhile(lambda name: name != used, HOME_VARIABLES)
    return [
        f"{name}={os.environ[name]!r} is passed over, since {reason}"
        for name in names
        if os.environ.get(name)
    ]


def library_roots(*wheels: str) -> list[tuple[str, str]]:
    """Wheels come before CUDA_HOME: torch loads their libraries, and a process holds one copy."""
    roots = [*named_roots(HOME_VARIABLES), *_roots(host.torch_build(), wheels)]
    return sorted(roots, key=lambda each: each[1] != "in a wheel")


def major_version_mismatch(root: str) -> str:
    """Why torch cannot use this toolkit's libraries, if it cannot."""
    torch, version = host.torch_build(), toolkit_version(root)
    if torch and torch.cuda and version and str(version[0]) != torch.cuda.partition(".")[0]:
        return f"it is CUDA {version[0]}, and torch was built for {torch.cuda}"
    return ""


def headers_in(root: str, name: str) -> list[str]:
    return gpu.find_files(root, *(f"{folder}/{name}" for folder in _HEADER_FOLDERS))


def file_name(library: str) -> str:
    return f"{library}64_*.dll" if sys.platform == "win32" else f"lib{library}.so"


def libraries_in(root: str, name: str) -> list[str]:
    """Wheels hold no libNAME.so, only libNAME.so.MAJOR."""
    if sys.platform == "win32":
        dlls = gpu.find_files(root, *(f"{folder}/{name}64_[0-9]*.dll" for folder in _DLL_FOLDERS))
        return [os.path.normpath(path) for path in dlls if not path.endswith(".alt.dll")]
    names = (f"lib{name}.so", f"lib{name}.so.[0-9]*")
    return gpu.find_files(
        root, *(f"{folder}/{each}" for folder in _LIBRARY_FOLDERS for each in names)
    )


def _roots(
    torch: host.TorchBuild | None, wheels: Sequence[str] = ("cuda_nvrtc", "cuda_nvcc")
) -> Iterator[tuple[str, str]]:
    sites = [os.path.dirname(torch.folder)] if torch else []
    for site in dict.fromkeys([*sites, *(entry for entry in sys.path if os.path.isabs(entry))]):
        for root in gpu.find_files(site, *(f"nvidia/{each}" for each in ("cu[0-9]*", *wheels))):
            yield root, "in a wheel"
    if torch:
        yield torch.folder, "inside torch"
    for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"))):
        yield prefix, "in the environment"
    if path := which("nvcc"):
        yield os.path.dirname(os.path.dirname(os.path.realpath(path))), "on PATH"
    for pattern in SYSTEM_ROOTS:
        for root in sorted(glob.glob(pattern), reverse=True):
            yield root, "on the system"


def _compilers_in(root: str, how: str) -> Iterator[gpu.Compiler]:
    for path in libraries_in(root, "nvrtc"):
        if not (major := _version_in_name(path)[:1]):
            continue  # a link, for the linker
        if builtins := builtins_of(path):
            version = _version_in_name(builtins)
            yield gpu.Compiler(name="nvrtc", path=path, found=how, version=version)
        else:
            flaw = f"{'' if path.endswith('.dll') else 'lib'}nvrtc-builtins is not beside it"
            yield gpu.Compiler(name="nvrtc", path=path, found=how, version=major, rejected=flaw)
    nvcc = os.path.join(root, "bin", "nvcc.exe" if sys.platform == "win32" else "nvcc")
    if os.access(nvcc, os.X_OK):
        version = toolkit_version(root) or _wrapped_version(nvcc)
        yield gpu.Compiler(name="nvcc", path=nvcc, found=how, version=version)


def builtins_of(nvrtc: str) -> str:
    major = _version_in_name(nvrtc)[0]
    names = f"libnvrtc-builtins.so.{major}.[0-9]*", f"nvrtc-builtins64_{major}[0-9].dll"
    return next(iter(gpu.find_files(os.path.dirname(nvrtc), *names)), "")


def _version_in_name(path: str) -> tuple[int, ...]:
    """(12, 8) for libNAME.so.12.8.93 and for NAME64_128.dll."""
    match = re.search(r"\.so\.(\d+)(?:\.(\d+))?|64_(\d+)(\d)[_.]", os.path.basename(path))
    return tuple(int(part) for part in match.groups() if part) if match else ()


def toolkit_version(root: str) -> tuple[int, ...]:
    for header in headers_in(root, "cuda_runtime_api.h"):
        if match := re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", _start_of(header)):
            return int(match[1]) // 1000, int(match[1]) % 1000 // 10
    return ()


def _wrapped_version(path: str) -> tuple[int, ...]:
    text = _start_of(path)
    match = re.search(rb"(/[^\s\"']+)/bin/nvcc", text) if text.startswith(b"#!") else None
    return toolkit_version(os.fsdecode(match[1])) if match else ()


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 15)
    except (FileNotFoundError, IsADirectoryError, PermissionError):  # not a handler's TimeoutError
        return b""
