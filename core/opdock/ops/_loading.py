"""Finds an op's kernel: a callable, a bundled, cached or new build, or else the reference."""

import shlex
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from opdock import _settings, build, registry
from opdock._locks import ForkSafeLock
from opdock._log import warn_once
from opdock._text import listing
from opdock._torch_state import is_capturing
from opdock.errors import BuildError, OpdockError
from opdock.gpu._driver import Module
from opdock.hookspecs import Device, Sources
from opdock.ops import _first_use
from opdock.ops._definition import Definition, Kernel, definition
from opdock.ops._launch import Launcher
from opdock.ops._libraries import DeviceLibrary, HostLibrary, Library

Origin = Literal["prebuilt", "cached", "built", "plugin", "callable", "reference"]

# The LoadedOp that is being called, whose kernel replaces the one for the tensors' device.
_chosen: ContextVar["LoadedOp | None"] = ContextVar("opdock_chosen_op", default=None)


class _Found(NamedTuple):
    """What serves an op on the devices of one architecture."""

    code: Library | Kernel
    origin: Origin
    reason: str = ""


class LoadedOp:
    """An op, ready for one kind of device. Get it from `load`, and call it as `opdock.ops.NAME`."""

    name: str
    origin: Origin
    device_type: str
    reason: str  # why it is the reference

    def __init__(
        self,
        op: Definition,
        found: _Found,
        device_type: str,
        backend: registry.Backend | None = None,
        index: int = 0,
    ) -> None:
        self._op, self._backend, self._index = op, backend, index
        self.name, self.device_type = op.name, device_type
        self._code, self.origin, self.reason = found
        self._device = "cpu" if device_type == "cpu" else f"{device_type}:{index}"
        #: Takes checked arguments, as the op's reference does.
        self.kernel = self._code if callable(self._code) else bound(op, self._code, self._device)
        # Only a CPU library skips the check: its compilers and processors vary far less.
        self._needs_check = self.native and not (
            isinstance(self._code, HostLibrary) and device_type == "cpu"
        )

    @property
    def native(self) -> bool:
        return self.origin != "reference"

    def __repr__(self) -> str:
        return f"<LoadedOp {self.name} for {self.device_type}: {self.origin}>"

    def __deepcopy__(self, memo: object) -> "LoadedOp":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self._op.function is not None
        if torch.compiler.is_compiling():
            return self._op.function(*args, **kwargs)
        return _choosing(self, self._op.function, *args, **kwargs)

    def _beside(self, device: torch.device) -> "LoadedOp":
        """The same backend's op for this device, whichever backend serves the device's type."""
        if device.type != self.device_type:
            raise ValueError(
                f"this {self.name} was loaded for {self.device_type} tensors, not for {device}; "
                f"opdock.ops.{self.name} takes any device"
            )
        if self._backend is None or device.type == "cpu" or device.index == self._index:
            return self
        return load_op(self._op, self._backend, device.index or 0)

    def _check(self) -> None:
        """Compare the kernel with the reference, which takes its place if it fails."""
        if _first_use.is_deferred() or is_capturing():
            return
        assert self._backend is not None
        try:
            if _settings.verify_kernels():
                load = self._code.module.load if isinstance(self._code, DeviceLibrary) else None
                device = torch.device(self._device)
                _first_use.verify(self._op, self.kernel, load, self._backend, device)
        except _first_use.KernelRejected as cause:
            self.kernel, self.origin, self.reason = _fall_back(self._op, cause)  # type: ignore[assignment]
        self._needs_check = False


def bound(op: Definition, library: Library, device: str) -> Kernel:
    assert op.native is not None
    launch = Launcher(library, device, copies=op.any_strides)
    kernel: Any = partial(op.native, launch)
    if op.backward and op.backward.native:
        kernel.backward = partial(op.backward.native, launch)
    return kernel  # type: ignore[no-any-return]


def _choosing(
    loaded: LoadedOp | None, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = _chosen.set(loaded)
    try:
        return run(*args, **kwargs)
    finally:
        _chosen.reset(token)


_lock = ForkSafeLock()
_by_arch: dict[tuple[Definition, str, str, int], _Found] = {}
_by_index: dict[tuple[Definition, str, int, int], LoadedOp] = {}
_by_device: dict[tuple[Definition, torch.device, int], LoadedOp] = {}


def kernel_for(op: Definition, device: torch.device) -> Kernel:
    """The kernel, once it has passed its check on this device; else the reference."""
    chosen = _chosen.get()
    if chosen is None or chosen._op is not op:
        loaded = _by_device.get((op, device, registry.revision())) or _load(op, device)
        if loaded._needs_check:
            loaded._check()
        return loaded.kernel
    loaded = chosen._beside(device)
    if loaded._needs_check:
        _choosing(None, loaded._check)
    # A callable may use the same op of another backend.
    return partial(_choosing, None, loaded.kernel) if loaded.native else loaded.kernel


def load(name: str, device: torch.device | str = "cpu") -> LoadedOp:
    """Load the op that runs for tensors on `device`. Only that device's backend is probed."""
    return _load(definition(name), torch.device(device))


def _load(op: Definition, device: torch.device) -> LoadedOp:
    key = op, device, registry.revision()
    if key not in _by_device:
        if device.type == "meta":
            found = _Found(op.reference, "reference", "meta tensors hold no data")
            _by_device[key] = LoadedOp(op, found, "meta")
        elif (backend := registry.backend_for(device.type)) is None:
            found = _served_by_torch(op, device.type) or _fall_back(op, _no_plugin(device.type))
            _by_device[key] = LoadedOp(op, found, device.type)
        else:
            _by_device[key] = load_op(op, backend, device.index or 0)
    return _by_device[key]


def load_op(op: Definition, backend: registry.Backend, index: int) -> LoadedOp:
    assert backend.detection is not None
    devices, revision = backend.detection.devices, registry.revision()
    # torch may count more devices than the probe did, if a mask changed after torch started.
    device = devices[min(index, len(devices) - 1)]
    key, arch = (op, backend.name, index, revision), (op, backend.name, device.arch, revision)
    with _lock():
        if arch not in _by_arch:
            try:
                _by_arch[arch] = _find(op, backend, device)
            except OpdockError as error:
                _by_arch[arch] = _fall_back(op, error)
        if key not in _by_index:
            device_type = backend.detection.device_type
            _by_index[key] = LoadedOp(op, _by_arch[arch], device_type, backend, index)
        return _by_index[key]


def own_kernel(op: Definition, backend: registry.Backend) -> Sources | Kernel | None:
    """What the op's author gave for this backend. Only sources serve another backend too."""
    if backend.name in op.sources:
        return op.sources[backend.name]
    return registry.sources_for(backend, op.buildable)


def _find(op: Definition, backend: registry.Backend, device: Device) -> _Found:
    assert backend.detection is not None
    own = own_kernel(op, backend)
    if op.name in backend.kernels:
        own = backend.kernels[op.name]
        if own is None:
            return _Found(_plugins_callable(op.name, backend), "plugin")
    if callable(own):
        return _Found(own, "callable")
    device_type = backend.detection.device_type
    if backend.name == "generic" or own is None or op.native is None:
        if found := _served_by_torch(op, device_type):
            return found
        if backend.name == "generic":
            raise _no_plugin(device_type)
        raise BuildError(
            f"the {backend.name} backend has no kernel for it.",
            found=f"its sources are for {listing(list(op.sources))}" if op.sources else "",
            fix=f"give the op sources for {backend.name}, or upgrade the package that has it",
        )
    request = build.Request(backend, op.name, own, device)
    use_bundles = True
    while True:
        artifact = request.obtain(use_bundles)
        try:
            return _Found(_open(op, backend, device, artifact), artifact.origin)
        except (BuildError, FileNotFoundError) as error:
            if artifact.origin == "prebuilt":
                warn_once(f"the prebuilt {op.name} is passed over: {error}")
                use_bundles = False
            elif artifact.path.exists():  # else the cache was pruned just now
                raise


def _plugins_callable(name: str, backend: registry.Backend) -> Kernel:
    kernel = (registry.ask(backend.name, "opdock_kernels", isolated=False) or {}).get(name)
    if not callable(kernel):
        raise BuildError(
            f"the {backend.name} backend has no kernel for it here.",
            found=f"its opdock_kernels gave a callable for {name} in its probe, and none here",
            fix=f"repair {backend.provider}: the hook must give the same answer in both",
        )
    return kernel  # type: ignore[no-any-return]


def _open(
    op: Definition, backend: registry.Backend, device: Device, artifact: build.Artifact
) -> Library:
    driver = registry.ask(backend.name, "opdock_gpu_driver", isolated=False)
    if driver is not None:
        return DeviceLibrary(Module(op.name, driver, artifact.path), device)
    library = HostLibrary(artifact.path, _compiler_of(artifact))
    for name in op.entry_points:
        library.function(name)
    return library


def _compiler_of(artifact: build.Artifact) -> list[str]:
    """For an error's sake. What a bundle's manifest says is text, and is never run."""
    try:
        return [] if artifact.origin == "prebuilt" else shlex.split(artifact.toolchain)
    except ValueError:
        return []


def _no_plugin(device_type: str) -> OpdockError:
    return BuildError(
        "there is no kernel for it.",
        found=f"no working plugin serves {device_type} tensors",
        fix="install opdock with the extra for this device (cpu, cuda or rocm), "
        "or see `opdock report` for why the installed plugin cannot be used",
    )


def _served_by_torch(op: Definition, device_type: str) -> _Found | None:
    if op.torch_serves and device_type != "cpu":
        return _Found(op.reference, "reference", f"torch's own {op.name} serves on {device_type}")
    return None


def _fall_back(op: Definition, cause: OpdockError) -> _Found:
    note_fallback(op.name, cause)
    return _Found(op.reference, "reference", str(cause))


def note_fallback(what: str, cause: OpdockError) -> None:
    """Log it once for each cause, however many ops share that; or raise, if that was asked for."""
    if _settings.require_native():
        summary = f"{what} is not native, and OPDOCK_REQUIRE_NATIVE is set: {cause.summary}"
        raise BuildError(summary, found=cause.found, fix=cause.fix) from cause
    warn_once(f"{what} runs on its slower torch reference: {cause}", key=cause.found)
