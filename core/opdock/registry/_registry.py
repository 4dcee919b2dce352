"""This process's view of its backends. Each is probed once, when it is first needed."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from opdock import _settings
from opdock._locks import ForkSafeLock
from opdock._log import warn_once
from opdock._subprocess import Child
from opdock._text import listing
from opdock.errors import BackendUnavailableError, OpdockError
from opdock.registry import _generic
from opdock.registry._backend import Backend, HookError
from opdock.registry._catalog import NAME_RULE, Catalog, is_valid_name
from opdock.registry._choice import choose
from opdock.registry._discovery import Entry
from opdock.registry._isolation import ask_isolated, start_helper
from opdock.registry._plugin import Plugin, PluginFault, guarded, import_target, validate_result
from opdock.registry._probe import Answer, answer_here, is_inside_probe
from opdock.registry._serialize import serialize
from opdock.registry._slot import Slot

# No kernel needs these, so a fault in one does not mark the backend as broken.
_NONESSENTIAL_HOOKS = (
    *("opdock_libraries", "opdock_toolchains", "opdock_targets"),
    *("opdock_find_library", "opdock_extension_compiler", "opdock_usage"),
)

_lock = ForkSafeLock()
_registered: list[Slot] = []
_routed: list[Backend] = []
_revision = 0
_catalog = functools.cache(Catalog)


class Registration:
    """Undoes `register_backend`, by `unregister()` or at the end of a `with` block."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    def unregister(self) -> None:
        global _revision
        with _lock():
            if self._slot in _registered:
                _registered.remove(self._slot)
                _revision += 1

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.unregister()


def register_backend(name: str, plugin: object) -> Registration:
    """Add a plugin object, hiding any other of that name. It is not isolated: this is for tests."""
    global _revision
    if not isinstance(name, str) or not is_valid_name(name.lower()):
        raise ValueError(f"cannot register {name!r}: {NAME_RULE}")
    if plugin is None:
        raise TypeError("plugin must be a module or an object with hooks, not None")
    slot = Slot(name.lower(), provider="the object given to register_backend", local=plugin)
    with _lock():
        _registered.append(slot)
        _revision += 1
    return Registration(slot)


def is_registered(name: str) -> bool:
    """Whether this backend came from `register_backend`, so that no other process has it."""
    return _slot(name).local is not None


def names() -> list[str]:
    """Of the plugins that are installed or registered. Nothing is probed."""
    return [*_catalog().slots, *(slot.name for slot in _registered)]


@contextlib.contextmanager
def routed(to: Backend) -> Iterator[None]:
    """Send all threads' ops on this backend's device type to it, to check or time its kernels."""
    global _revision
    with _lock():
        _routed.append(to)
        _revision += 1
    try:
        yield
    finally:
        with _lock():
            _routed.remove(to)
            _revision += 1


def revision() -> int:
    """Changes whenever a backend is registered, unregistered or routed to."""
    return _revision


def entries(group: str) -> list[Entry]:
    """The installed entry points of `opdock.ops` or `opdock.bundles`, by name."""
    return sorted(entry for entry in _catalog().entries if entry.group == group)


def backends() -> list[Backend]:
    """Probe every backend, and list them by name."""
    is_first = not _catalog.cache_info().currsize and not is_inside_probe()
    with _lock(), start_helper(is_first) as helper:
        found = _probe(list(_plugin_slots().values()), helper)
        found += [_probe_generic(found), *_catalog().refused]
    return sorted(found, key=lambda each: each.name)


def backend(name: str) -> Backend:
    """Probe one backend alone, whatever its state turns out to be."""
    with _lock():
        slot = _slot(name)
        return _probe_generic([]) if slot is _catalog().generic else _probe([slot])[0]


def usable_backend(name: str) -> Backend:
    found = backend(name)
    if found.state != "ready":
        raise found.error()
    return found


def backend_for(device_type: str) -> Backend | None:
    """The backend for ops on such tensors: the one named like the type, else the best for it."""
    with _lock():
        for each in reversed(_routed):
            if each.detection and each.detection.device_type == device_type:
                return each
        if device_type in _plugin_slots():
            same_name = choose([backend(device_type)], device_type).backend
            if same_name:
                return same_name
        return choose(_probe(list(_plugin_slots().values())), device_type).backend


def import_torch_module(found: Backend) -> None:
    """Import the package that makes torch know this backend's device type, if it names one."""
    module = found.detection and found.detection.torch_module
    if not module:
        return
    try:
        if module in sys.modules:
            import_target(module)  # waits, if another thread is still importing it
        else:
            from opdock.registry._rehearsal import rehearsed  # detection never needs it

            import_target("torch")  # first, or the rehearsal would import it too
            with rehearsed(module):
                import_target(module)
    except PluginFault as fault:
        cause = fault.__cause__
        reason, fix = str(fault), f"install or repair the package that has {module}"
        if isinstance(cause, OpdockError):
            reason, fix = f"{cause.summary}\n{cause.found}".strip(), cause.fix or fix
        summary = f"{found.name} cannot be used."
        raise BackendUnavailableError(summary, found=reason, fix=fix) from cause


def ask(name: str, hook: str, /, *, isolated: bool = True, **arguments: Any) -> Any:
    """Call one hook of one backend: in a probe, or else in this process after a rehearsal.

    A fault is logged and raises `HookError`. If kernels need that hook, the backend is broken.
    """
    return ask_each(name, hook, [arguments], isolated)[0]


def ask_each(
    name: str,
    hook: str,
    calls: Sequence[dict[str, Any]],
    isolated: bool = True,
    is_rehearsed: bool = False,
) -> list[Any]:
    """The same for several sets of arguments, whose probes then share one interpreter.

    `is_rehearsed` says that an earlier process has made the rehearsal.
    """
    with _lock():
        slot = _slot(name)
        if slot.name in _settings.disabled_backends():
            raise slot.disabled().error()
    if slot is _catalog().generic:
        return [None] * len(calls)
    try:
        if not isolated or slot.local is not None:
            return slot.call_here(hook, calls, is_rehearsed)
        answers = ask_isolated([slot.question(hook, serialize(arguments)) for arguments in calls])
        return [_result_of(hook, answer) for answer in answers]
    except PluginFault as fault:
        raise _note_fault(slot, hook, fault) from fault.__cause__


def _result_of(hook: str, answer: Answer) -> Any:
    if answer.fault is not None:
        raise PluginFault(answer.fault, answer.output)
    with guarded(hook):
        return validate_result(hook, answer.value)


def _note_fault(slot: Slot, hook: str, fault: PluginFault) -> HookError:
    if hook in _NONESSENTIAL_HOOKS:
        summary = f"{slot.name} has no answer to {hook}; its other hooks are still used."
        error = HookError(summary, found=str(fault), fix=f"repair or upgrade {slot.provider}")
        warn_once(str(error))
    else:
        broken = slot.mark_broken(str(fault), output=fault.output).error()
        error = HookError(broken.summary, found=broken.found, fix=broken.fix)
    error.output = fault.output
    return error


def _plugin_slots() -> dict[str, Slot]:
    if is_inside_probe():
        raise OpdockError(
            "opdock was asked for its backends from inside a probe.",
            fix="do not call get_accelerator() or backends() on importing a plugin, or in a hook",
        )
    return _catalog().slots | {slot.name: slot for slot in _registered}


def _slot(name: str) -> Slot:
    if not isinstance(name, str):
        raise TypeError(f"a backend's name must be a str, not {type(name).__name__}")
    slots = _plugin_slots() | {_generic.NAME: _catalog().generic}
    if slot := slots.get(name.strip().lower()):
        return slot
    raise BackendUnavailableError(
        f"there is no backend named {name!r}.",
        found=f"the installed backends are {listing(sorted(slots))}",
        fix="use one of those, or install the plugin (opdock's own are extras of the same name)",
    )


def _probe(slots: Sequence[Slot], helper: Child | None = None) -> list[Backend]:
    disabled = _settings.disabled_backends()
    for name in disabled:
        if name not in (*_plugin_slots(), _generic.NAME):
            warn_once(f"OPDOCK_DISABLE names {name!r}, which is no installed backend")
    found = {slot: slot.disabled() if slot.name in disabled else slot.known() for slot in slots}
    pending = [slot for slot in slots if found[slot] is None]
    installed = [slot for slot in pending if slot.local is None]
    arguments = {"started": _started_devices() if pending else []}
    questions = [slot.question(None, arguments) for slot in installed]
    answers = dict(
        zip(installed, ask_isolated(questions, helper) if installed else [], strict=True)
    )
    return [
        found[slot]
        or slot.known()  # a signal handler may have asked meanwhile
        or slot.record(
            answers.get(slot) or answer_here(slot.question(None, arguments), slot.plugin)
        )
        for slot in slots
    ]


def _started_devices() -> list[dict[str, str]]:
    """torch's properties of each device, if it has already started them. This starts nothing."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not getattr(cuda, "is_initialized", bool)():
        return []
    return [
        {name: str(getattr(each, name)) for name in dir(each) if not name.startswith("_")}
        for each in map(cuda.get_device_properties, range(cuda.device_count()))
    ]


def _probe_generic(others: Sequence[Backend]) -> Backend:
    slot = _catalog().generic
    if slot.name in _settings.disabled_backends():
        return slot.disabled()
    if known := slot.known():
        return known
    detections = [each.detection for each in others if each.detection]
    served = [each.device_type for each in detections if not each.by_name_only]
    if _generic.may_find_device(_plugin_slots(), served, _catalog().has_out_of_tree_device):
        (found,) = _probe([slot])
        if found.state == "ready":
            return found
    return slot.record(Answer(Plugin(_generic.PROCESSOR).detect()))
