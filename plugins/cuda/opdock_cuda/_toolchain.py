"""How NVRTC and nvcc build device code, and which targets each can build."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence

from opdock import Recipe, Sources, Step, Toolchain, Unavailable, gpu, hookimpl
from opdock_cuda import _search, _targets

_FIX = "install a CUDA build of torch, which brings NVRTC, or set CUDA_HOME to a toolkit that fits"
# No fused multiply-add, so that results are the CPU kernels', bit for bit.
_FLAGS = ("--std=c++17", "--fmad=false")
_VARIABLES = (
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
)


@hookimpl
def opdock_kernels() -> dict[str, Sources]:
    return gpu.kernel_sources(os.path.join(os.path.dirname(__file__), "kernels"))


@hookimpl
def opdock_recipes(sources: Sources, target: str) -> list[Recipe] | Unavailable:
    compilers = _search.compilers()
    found = _recipes(compilers, sources, target)
    for compiler in compilers:
        if isinstance(found, list) and (other := _targets.substitute(target, compiler.version)):
            more = _recipes([compiler], sources, other)
            found += more if isinstance(more, list) else []
    return found


def _recipes(
    compilers: Sequence[gpu.Compiler], sources: Sources, target: str
) -> list[Recipe] | Unavailable:
    is_ptx = target.startswith("compute_")
    output = "kernel.ptx" if is_ptx else "kernel.cubin"

    def step(compiler: gpu.Compiler, source: str) -> Step:
        depfile = "" if compiler.name == "nvrtc" else "kernel.d"  # NVRTC cannot write one
        if compiler.name == "nvrtc":
            product, builtins = "PTX" if is_ptx else "CUBIN", _search.builtins_of(compiler.path)
            command = gpu.runtime_compile_command(
                compiler, product=product, source=source, output=output, preload=builtins
            )
            if compiler.version >= (12, 9):  # or it would start the driver, to reach its cache
                command.append("--no-cache")
        else:
            script = os.path.join(os.path.dirname(__file__), "_nvcc.py")
            command = [os.path.realpath(sys.executable), "-I", "-S", script, source]
            command += [*_nvcc(compiler), "--ptx" if is_ptx else "--cubin", "-o", output]
            command += ["-MD", "-MF", depfile]
            if compiler.version >= (12, 9):  # or file-local symbols would hash the build's folder
                command += ["-Xcicc", "--orig_src_path_name=kernel.cu"]
        if compiler.version >= (12, 9):  # or they might hold a random number
            command.append("--frandom-seed=1")
        command += [f"--gpu-architecture={target}", *_FLAGS]
        return Step(command=command, output=output, depfile=depfile)

    def needs_runtime(compiler: gpu.Compiler) -> Sequence[int]:
        # A cubin loads on any driver of its major. PTX needs one as new as its compiler.
        return compiler.version if is_ptx else compiler.version[:1]

    return gpu.recipes(
        compilers, sources, step=step, needs_runtime=needs_runtime, fix=_FIX, variables=_VARIABLES
    )


def _nvcc(compiler: gpu.Compiler) -> list[str]:
    host_compiler = os.environ.get("CUDAHOSTCXX")
    return [compiler.path, "-x", "cu", *([f"-ccbin={host_compiler}"] if host_compiler else [])]


@hookimpl
def opdock_targets(requested: str | None, present: Sequence[str]) -> list[str] | Unavailable:
    try:
        wanted = _targets.parse(requested or os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    except ValueError as error:
        where = "" if requested else " (from TORCH_CUDA_ARCH_LIST)"
        return Unavailable(
            reason=f"{error}{where}", fix="write targets like 8.6, 9.0a, 8.6+PTX, sm_90 or Hopper"
        )
    compilers = _search.compilers()
    newest = max((each.version for each in compilers if not each.rejected), default=())
    # As at first use, a card that is newer than every compiler is built for its major version.
    present = list(dict.fromkeys(_targets.substitute(each, newest) or each for each in present))
    return gpu.targets(
        compilers,
        wanted or present,
        defaults=_targets.DEFAULTS,
        examine=_examine,
        listed_as=_targets.as_cubin,
        fix=_FIX,
    )


@hookimpl
def opdock_toolchains() -> list[Toolchain]:
    return gpu.toolchains(_search.compilers(), examine=_examine)


def _examine(compiler: gpu.Compiler) -> tuple[Sequence[int], Sequence[str]]:
    version, numbers = _ask_nvrtc(compiler) if compiler.name == "nvrtc" else _ask_nvcc(compiler)
    return version, _targets.with_suffixes(numbers, version)


def _ask_nvrtc(compiler: gpu.Compiler) -> tuple[tuple[int, ...], list[int]]:
    ctypes.CDLL(_search.builtins_of(compiler.path))
    nvrtc = ctypes.CDLL(compiler.path)
    major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(numbers)
    return (major.value, minor.value), list(numbers)


def _ask_nvcc(compiler: gpu.Compiler) -> tuple[tuple[int, ...], list[int]]:
    # Preprocessing shows a host compiler that is missing or too new, and gives the version.
    macros = gpu.output_of([*_nvcc(compiler), "-E", "-Xcompiler", "-dM", os.devnull])
    version = [
        re.findall(rf"__CUDACC_VER_{part}__ (\d+)", macros)[0] for part in ("MAJOR", "MINOR")
    ]
    codes = gpu.output_of([compiler.path, "--list-gpu-code"])
    return tuple(map(int, version)), sorted(set(map(int, re.findall(r"sm_(\d+)", codes))))
