"""How hiprtc, hipcc and clang build device code, and which targets each can build."""

import ctypes
import os
import re
from collections.abc import Sequence

from opdock import Recipe, Sources, Step, Toolchain, Unavailable, gpu, hookimpl
from opdock_rocm import _search, _targets

_FIX = "install a ROCm build of torch, which brings hiprtc, or set ROCM_PATH to a ROCm that fits"
_OUTPUT = "kernel.hsaco"
# No fused multiply-add, so that results are the CPU kernels', bit for bit.
# With no cuid, clang names a symbol for a hash of its paths, and hiprtc's paths are random.
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-cuid=opdock")
_VARIABLES = ("HIPCC_COMPILE_FLAGS_APPEND", "CPATH", "CPLUS_INCLUDE_PATH")
# Our kernels use only built-ins, so a clang with no ROCm beside it can build them.
_CLANG_FLAGS = (
    "-x",
    "hip",
    "--cuda-device-only",
    "--no-gpu-bundle-output",
    "-nogpuinc",
    "-nogpulib",
)


@hookimpl
def opdock_kernels() -> dict[str, Sources]:
    return gpu.kernel_sources(os.path.join(os.path.dirname(__file__), "kernels"))


@hookimpl
def opdock_recipes(sources: Sources, target: str) -> list[Recipe] | Unavailable:
    def step(compiler: gpu.Compiler, source: str) -> Step:
        if compiler.name == "hiprtc":
            command = gpu.runtime_compile_command(
                compiler, product="Code", source=source, output=_OUTPUT, preload=_comgr_of(compiler)
            )
            # 6 does not load before ROCm 6.3.
            command += ["-mcode-object-version=5", "-DOPDOCK_CODE_OBJECT=5"]
        else:
            command = [compiler.path, *_CLANG_FLAGS, source, "-o", _OUTPUT]
        command += [f"--offload-arch={target}", *_FLAGS, "-MD", "-MF", "kernel.d"]
        return Step(command=command, output=_OUTPUT, depfile="kernel.d")

    def needs_runtime(compiler: gpu.Compiler) -> Sequence[int]:
        return compiler.version[:1]  # ROCm may change its code's format at a major release

    compilers = _search.compilers()
    return gpu.recipes(
        compilers, sources, step=step, needs_runtime=needs_runtime, fix=_FIX, variables=_VARIABLES
    )


def _comgr_of(hiprtc: gpu.Compiler) -> str:
    """The library that does hiprtc's compiling."""
    return next(iter(gpu.find_files(os.path.dirname(hiprtc.path), "libamd_comgr.so*")), "")


@hookimpl
def opdock_targets(requested: str | None, present: Sequence[str]) -> list[str] | Unavailable:
    try:
        wanted = _targets.parse(requested or os.environ.get("PYTORCH_ROCM_ARCH", ""))
    except ValueError as error:
        where = "" if requested else " (from PYTORCH_ROCM_ARCH)"
        return Unavailable(
            reason=f"{error}{where}", fix="write targets like gfx942 or gfx90a:xnack-"
        )
    return gpu.targets(
        _search.compilers(),
        wanted or present,
        defaults=_targets.DEFAULTS,
        examine=_examine,
        listed_as=_targets.processor_of,
        fix=_FIX,
    )


@hookimpl
def opdock_toolchains() -> list[Toolchain]:
    return gpu.toolchains(_search.compilers(), examine=_examine)


def _examine(compiler: gpu.Compiler) -> tuple[Sequence[int], Sequence[str]]:
    version, names = _ask_hiprtc(compiler) if compiler.name == "hiprtc" else _ask_clang(compiler)
    return version, _targets.parse(" ".join(re.findall(r"\bgfx(?:9|1\d)[0-9a-f]{2}\b", names)))


def _ask_hiprtc(compiler: gpu.Compiler) -> tuple[Sequence[int], str]:
    comgr = ctypes.CDLL(_comgr_of(compiler) or "libamd_comgr.so")
    ctypes.CDLL(compiler.path)
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    names = []
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        names.append((name.value or b"").decode())
    return compiler.version, " ".join(names)


def _ask_clang(compiler: gpu.Compiler) -> tuple[Sequence[int], str]:
    import tempfile

    with tempfile.TemporaryDirectory() as folder:  # an empty build shows a missing linker
        trial = ["--offload-arch=gfx906", os.devnull, "-o", os.path.join(folder, _OUTPUT)]
        gpu.output_of([compiler.path, *_CLANG_FLAGS, *trial])
    version = re.search(r"clang version (\d+)\.(\d+)", gpu.output_of([compiler.path, "--version"]))
    listing = ["--target=amdgcn-amd-amdhsa", "-nogpulib", "--print-supported-cpus"]
    names = gpu.output_of([compiler.path, *listing])
    return tuple(map(int, version.groups())) if version else (), names
