"""Builds the stand-in drivers, and finds the real GPU compilers and headers that tests use."""

import hashlib
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

from opdock import gpu, host
from opdock_sim._toolchain import EMULATOR, LANGUAGE_FLAGS
from support.programs import ROOT
from support.tools import lacking

PACKAGES = Path(sysconfig.get_path("purelib"))
SOURCES = ROOT / "tests/gpu/stand_ins"
SCAFFOLD = ROOT / "core/opdock/cli/templates/op/NAME/kernel.cpp.in"
LIBRARIES = {"cuda": "libcuda.so.1", "rocm": "libamdhip64.so"}
MANAGERS = {"cuda": ("nvml.cpp", "libnvidia-ml.so.1"), "rocm": ("amd_smi.cpp", "libamd_smi.so")}
CUDA = host.torch_build().cuda or "13.0"  # the version of the NVRTC that is installed
TORCH_BUILDS = {"cuda": f"cuda = '{CUDA}'", "rocm": "hip = '6.3.42134'", "cpu": ""}


def in_packages(pattern):
    found = sorted(PACKAGES.glob(pattern))
    return found[-1] if found else lacking(f"{pattern}, which `make test` installs on Linux")


def cuda_is_at_least(*version):
    return tuple(map(int, CUDA.split("."))) >= version


def need_cuda_13():
    """The toolkit's wheels are of 13, and opdock pairs them only with a torch of the same major."""
    if not cuda_is_at_least(13):
        lacking("a torch that was built for CUDA 13")


def rocm_path():
    """A folder with the real hiprtc, and a disassembler that knows its targets."""
    folder = ROOT / ".tools/hip"
    if not (folder / "lib/libhiprtc.so").exists():
        lacking("hiprtc: run `make hiprtc`")
    return folder


def write_torch(folder, build, targets=()):
    """All that a probe reads of a torch: its version, and what it has kernels for."""
    torch = folder / "torch"
    for name in ("include/ATen/cuda", "lib"):
        (torch / name).mkdir(parents=True, exist_ok=True)
    (torch / "__init__.py").write_text("raise SystemExit('a probe imported torch')")
    (torch / "version.py").write_text(f"__version__ = '2.9.0'\n{TORCH_BUILDS[build]}\n")
    flags = ";".join(f"-gencode;arch=compute_0,code={target}" for target in targets)
    (torch / "include/ATen/cuda/CUDAConfig.h").write_text(f'#define NVCC_FLAGS_EXTRA "{flags}"')
    (torch / "lib/libtorch_python.so").write_text(f"\0gfx1\0{' '.join(targets)}\0")
    return torch


class StandIns:
    """Each source is compiled once for all of pytest's workers."""

    def __init__(self, folder):
        self._folder = folder

    def library(self, vendor, *flags, csrc=ROOT / "csrc", kernels=None, ops=None):
        """`flags` are for the kernels: the emulator and the driver are the same in every build."""
        header = {
            "cuda": lambda: in_packages("nvidia/*/include/cuda.h").parent,
            "rocm": lambda: in_packages("triton/backends/amd/include"),
        }[vendor]()
        command = ["g++", "-std=c++17", "-fPIC", "-O1", "-U_FORTIFY_SOURCE", "-c"]
        as_kernel = [*LANGUAGE_FLAGS, f"-I{csrc}/include", f"-I{csrc}/gpu"]
        as_kernel.append("-Dalways_inline=")  # builds sooner
        if vendor == "rocm":
            as_kernel += ["-include", SOURCES / "not_cuda.h"]
        found = gpu.kernel_sources(kernels or csrc / "gpu")
        sources = [found[op].files[0] for op in ops or found]
        objects = [
            self._made("unit.o", *command, *as_kernel, *flags, source)
            for source in (*sources, SCAFFOLD)
        ]
        objects += [self._made("unit.o", *command, each) for each in Path(EMULATOR).glob("*.cpp")]
        # A library apart, since the emulator takes all that is thread_local for shared memory.
        emulated = self._made("libemulated.so", "g++", "-shared", *flags, *objects)
        command += ["-D__HIP_PLATFORM_AMD__", f"-I{EMULATOR}", f"-I{header}"]
        driver = self._made("unit.o", *command, SOURCES / f"{vendor}.cpp")
        return self._made(LIBRARIES[vendor], "g++", "-shared", *flags, driver, emulated, "-ldl")

    def manager(self, vendor, *flags):
        """The vendor's management library."""
        source, name = MANAGERS[vendor]
        if vendor == "cuda":
            flags += (f"-I{in_packages('nvidia/*/include/nvml.h').parent}",)
        command = ["g++", "-std=c++17", "-fPIC", "-shared", f"-I{EMULATOR}", *flags]
        return self._made(name, *command, SOURCES / source)

    def _made(self, name, *command):
        folder = self._folder / hashlib.sha256(repr(command).encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / name).exists():
                subprocess.run([*command, "-o", folder / name], check=True)
        return folder / name

    def install(self, folder, vendor, devices, library=None, build=None, targets=()):
        """Put a machine with these devices in `folder`, and return the variables that show it."""
        library = library or self.library(vendor)
        torch = write_torch(folder, build or vendor, targets)
        (torch / "lib" / library.name).symlink_to(library)
        return {
            "LD_LIBRARY_PATH": str(library.parent),
            "STAND_IN_DEVICES": devices,
            "CUDA_VISIBLE_DEVICES": None,
            "HIP_VISIBLE_DEVICES": None,
        }
