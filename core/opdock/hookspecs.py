"""The whole plugin contract.

A plugin is a module, or any object, named by an entry point in the group `opdock`. The entry's
name is the backend's name. It marks its hooks with `@opdock.hookimpl`; only `opdock_detect` is
required, and a hook may leave out arguments that it does not use.

Hooks run in a *probe*: a throwaway process with a deadline. Results cross back as plain data,
checked against the annotations below. A hook that must run in the user's process is first
rehearsed in a child, so it runs twice. A plugin that raises, exits, crashes, hangs or returns
something else in detection, `opdock_recipes` or `opdock_gpu_driver` is `broken`, and the other
backends still work. After a fault in any other hook, only that hook's answer is missing.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pluggy

if TYPE_CHECKING:
    from opdock.remote import Runner

#: A plugin may set `OPDOCK_CONTRACT` to the version that it needs. Under an older opdock it is
#: `unavailable`, and none of its hooks is called. Version 2 came with opdock 0.2.
CONTRACT_VERSION = 2

#: Every device answers for these. One that its plugin leaves out is absent.
CAPABILITIES = ("bf16", "fp16", "fp64", "tf32", "fp8", "graphs", "triton")

hookimpl = pluggy.HookimplMarker("opdock")
hookspec = pluggy.HookspecMarker("opdock")


@dataclass(frozen=True, kw_only=True)
class Device:
    """One processor or card."""

    index: int  # as torch counts
    name: str
    arch: str = ""  # the target that kernels are built for: "avx2", "sm_90", "gfx942"
    total_memory: int = 0  # bytes
    cores: int | None = None  # usable processor cores, or a GPU's multiprocessors
    warp_size: int | None = None
    uuid: str | None = None
    selector: str | None = None  # names it in the first visibility variable; default: its index
    targets: Sequence[str] = ()  # all that it can run, best first; default: `arch` alone
    runtime: Sequence[int] = ()  # the version of what loads its code: CUDA's driver, HIP, glibc
    shares_host_memory: bool = False  # it has no memory of its own, and draws on the host's
    pci_address: str | None = None  # as in "0000:c1:00.0"

    def misfit(self, needs_runtime: Sequence[int]) -> str | None:
        """Why code that needs this runtime version cannot be loaded here, if it cannot."""
        if not self.runtime or tuple(needs_runtime) <= tuple(self.runtime):
            return None
        needed, present = (".".join(map(str, each)) for each in (needs_runtime, self.runtime))
        return f"it needs runtime version {needed}, and this machine has {present}"


@dataclass(frozen=True, kw_only=True)
class Detection:
    """The backend can be used."""

    device_type: str  # torch's name: "cpu", "cuda", "xpu"
    devices: Sequence[Device]  # at least one, in torch's order
    priority: int = 50  # the highest is chosen, then the first name; cpu is 10, a GPU 100
    found: str = ""  # how it was found
    driver_version: str | None = None
    communication_backend: str | None = None  # for torch.distributed; default: ask torch
    visibility_variables: Sequence[str] = ()  # a change to one of these asks for a new probe
    torch_module: str | None = None  # importing it makes torch know `device_type`: "torch_npu"
    sources_from: Sequence[str] = ()  # backends whose sources it builds, if an op has none for it
    by_name_only: bool = False  # get_accelerator() chooses it only when it is named


@dataclass(frozen=True, kw_only=True)
class Unavailable:
    """What was asked for is not here. That is no fault, so nothing is logged."""

    reason: str
    fix: str = ""
    visibility_variables: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Broken:
    """The hardware or its software is here, and faulty."""

    reason: str
    fix: str = ""


@dataclass(frozen=True, kw_only=True)
class Capability:
    """Whether a device can do one thing, and why."""

    support: Literal["native", "emulated", "absent"]
    reason: str


@dataclass(frozen=True, kw_only=True)
class Usage:
    """How all programs together use one device now. None means that it cannot say."""

    free_memory: int | None = None  # bytes
    utilization: int | None = None  # the percentage of recent time in which it ran a kernel


@dataclass(frozen=True, kw_only=True)
class Sources:
    """What a kernel is built from. Paths are absolute."""

    files: Sequence[str | os.PathLike[str]]
    include_dirs: Sequence[str | os.PathLike[str]] = ()  # opdock adds its own headers
    flags: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Step:
    """One command of a build. It runs in a private folder, and no shell reads its words."""

    command: Sequence[str]
    output: str  # the file that it writes there
    needs: Sequence[str] = ()  # outputs of earlier steps
    depfile: str = ""  # where it lists the files that it read, as `-MD -MF FILE` does


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """One way to build a kernel. The last step's output is the artifact."""

    toolchain: str
    steps: Sequence[Step]
    tools: Sequence[str] = ()  # files whose size and age identify the compiler, without running it
    variables: Sequence[str] = ()  # environment variables that change the result
    needs_runtime: Sequence[int] = ()  # the least `Device.runtime` that loads the artifact
    warnings: Sequence[str] = ()  # logged once each, such as that a user's setting was passed over


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    """A compiler that was considered."""

    name: str
    path: str
    version: str = ""
    found: str = ""  # how it was found
    rejected: str = ""  # why it cannot be used; empty if it can


@dataclass(frozen=True, kw_only=True, eq=False)
class Library:
    """What a build needs in order to use an outside library. Paths are absolute."""

    name: str
    version: str = ""
    found: str = ""  # how it was found
    include_dirs: Sequence[str] = ()
    files: Sequence[str] = ()  # to link; shared ones are loaded from where they lie
    flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    variables: Sequence[str] = ()  # environment variables that steered the search
    warnings: Sequence[str] = ()  # as in Recipe


@dataclass(frozen=True, kw_only=True, eq=False)
class ExtensionCompiler:
    """How `opdock.load_extension` compiles one language."""

    name: str  # with its version: "gcc 12.2"
    command: Sequence[str]  # opdock appends -std=, -D, -I, -isystem, the user's flags, -c and -o
    runtime: Library | None = None  # all sources are compiled and linked with it
    translator: Sequence[str] = ()  # rewrites copies of the sources: gets FILE... -- INCLUDE_DIR...
    takes_host_flags: bool = False  # it gets the flags of the C++ sources too
    tools: Sequence[str] = ()  # as in Recipe
    variables: Sequence[str] = ()  # environment variables that steered the choice
    follows_devices: bool = False  # its targets were taken from `present`, or would have been
    depfile_flags: Sequence[str] = ()  # followed by a file's name, they write a `Step.depfile`
    warnings: Sequence[str] = ()  # as in Recipe


class Hooks:
    """Detection asks the first three hooks in one probe. The rest are asked only when needed."""

    @hookspec(firstresult=True)
    def opdock_detect(
        self, started: Sequence[Mapping[str, str]]
    ) -> Detection | Unavailable | Broken:
        """Say which devices are here. Runs in a probe, so it may ask the real driver.

        Every program waits for this: import no torch, start no compiler, create no context.
        If the user's process has already started `torch.cuda`, `started` holds torch's properties
        of each device, as text. Prefer them to the driver's: the mask may have changed since.
        """
        raise NotImplementedError

    @hookspec(firstresult=True)
    def opdock_capabilities(self, device: Device) -> Mapping[str, Capability] | None:
        """Say what one detected device can do. Runs in a probe. Names of your own may be added."""

    @hookspec(firstresult=True)
    def opdock_kernels(self) -> Mapping[str, Sources | Callable[..., Any]] | None:
        """Name the ops that this backend supplies, each as sources or as a callable.

        Runs in a probe, and again in the user's process to fetch a callable. A callable takes the
        arguments of the op's reference, already checked. Keep slow imports inside it.
        """

    @hookspec(firstresult=True)
    def opdock_recipes(
        self, sources: Sources, target: str
    ) -> Sequence[Recipe] | Unavailable | None:
        """Say how to build `sources` for a `Device.arch`: best way first, needing no device.

        Runs in the user's process on every load, after a rehearsal until this plugin has built
        the op once. So look only at files and variables: start and load nothing.
        """

    @hookspec(firstresult=True)
    def opdock_targets(
        self, requested: str | None, present: Sequence[str]
    ) -> Sequence[str] | Unavailable | None:
        """Turn a target list, as typed, into targets that can be built. Runs in a probe.

        With None, give the default. `present` holds the visible devices' `arch`, if there are any.
        Under `opdock build --platform P`, a CPU backend is asked for "P/LIST", where the list may
        be empty. If it can build for that platform it answers "P/TARGET", as recipes then get it.
        """

    @hookspec(firstresult=True)
    def opdock_gpu_driver(self) -> object:
        """Give an `opdock.gpu.Runtime`. Runs in the user's process, when a kernel is loaded.

        Without this hook, an artifact is a shared library for the CPU.
        """

    @hookspec(firstresult=True)
    def opdock_toolchains(self) -> Sequence[Toolchain] | None:
        """List every compiler considered, for reports. Runs in a probe, and may start them."""

    @hookspec(firstresult=True)
    def opdock_libraries(self) -> Mapping[str, str] | None:
        """Give the versions of vendor libraries, such as `{"nccl": "2.28.9"}`. Runs in a probe."""

    @hookspec(firstresult=True)
    def opdock_usage(self, devices: Sequence[Device]) -> Sequence[Usage | Unavailable] | None:
        """Say how busy each of the detected devices is, in their order. Runs in a probe.

        Other people may be using them, so create no context.
        """

    @hookspec(firstresult=True)
    def opdock_find_library(self, name: str) -> Library | Unavailable | None:
        """Find a vendor's library, given its name in lower case. Runs in a probe, with no device.

        None means that the name is not this vendor's.
        """

    @hookspec(firstresult=True)
    def opdock_extension_compiler(
        self,
        language: str,
        standard: str,
        flags: Sequence[str],
        host: Sequence[str],
        present: Sequence[str],
    ) -> ExtensionCompiler | Unavailable | None:
        """Choose a compiler for torch extensions. Runs in a probe, and may start compilers.

        `language` is "c++", "cuda", "hip" or "sycl"; answer None unless this backend compiles it
        for the installed torch. `standard` is as in "c++20". `flags` are the user's, less the paths
        of headers. `host` is the command chosen for "c++". `present` is as in `opdock_targets`.
        """


class RunnerHooks:
    """For plugins in the entry-point group `opdock.runners`, which serve `opdock run --on NAME`."""

    @hookspec(firstresult=True)
    def opdock_runner(self) -> "Runner":
        """Give the runner. Runs in the command's own process, and only for the runner named."""
        raise NotImplementedError
