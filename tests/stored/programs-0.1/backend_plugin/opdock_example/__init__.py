"""A whole backend, small enough to read: detection, a capability, a toolchain and a kernel.

It computes on the CPU, with whatever C++ compiler is on PATH. Nothing here imports torch.
"""

import platform
import shutil
import sys
from pathlib import Path

import opdock
from opdock import Capability, Detection, Device, Recipe, Sources, Step, Toolchain, Unavailable

OPDOCK_CONTRACT = 1

TARGET = platform.machine()
SNAKE = Sources(files=[Path(__file__).resolve().with_name("snake.cpp")])


@opdock.hookimpl
def opdock_detect() -> Detection | Unavailable:
    if sys.platform != "linux":
        return Unavailable(reason=f"this is {sys.platform}", fix="use Linux, or another backend")
    device = Device(index=0, name="example device", arch=TARGET, cores=opdock.host.usable_cores())
    # Below every real backend, so it is chosen only by name.
    return Detection(device_type="cpu", devices=[device], priority=-1, found="this is Linux")


@opdock.hookimpl
def opdock_capabilities() -> dict[str, Capability]:
    return {
        "fp64": Capability(support="native", reason="every processor has it"),
        "bf16": Capability(support="emulated", reason="torch computes it in fp32"),
    }


@opdock.hookimpl
def opdock_kernels() -> dict[str, Sources]:
    return {"example::snake": SNAKE}


@opdock.hookimpl
def opdock_targets(requested: str | None) -> list[str] | Unavailable:
    if requested not in (None, TARGET):
        return Unavailable(reason=f"{requested!r} is not this machine", fix=f"ask for {TARGET}")
    return [TARGET]


@opdock.hookimpl
def opdock_toolchains() -> list[Toolchain]:
    compiler = shutil.which("c++")
    return [Toolchain(name="c++", path=compiler, found="on PATH")] if compiler else []


@opdock.hookimpl
def opdock_recipes(sources: Sources) -> list[Recipe] | Unavailable:
    if not (compiler := shutil.which("c++")):
        return Unavailable(reason="there is no c++ on PATH", fix="install g++ or clang")
    command = [compiler, "-std=c++17", "-O2", "-fPIC", "-shared", "-o", "kernel.so"]
    command += [f"-I{folder}" for folder in sources.include_dirs]
    command += [*map(str, sources.files), *sources.flags]
    step = Step(command=command, output="kernel.so")
    return [Recipe(toolchain="c++", steps=[step], tools=[compiler])]
