"""Tries in a child what a plugin is about to do in the user's process, to see that it survives.

A fork is quick, and has all that the program has loaded. But if the program has threads or has
started a device, a fork can fail for that reason alone. There a failure is tried again in a new
interpreter, whose result decides. An exception counts as surviving, since the user's process can
catch it just as well.
"""

import contextlib
import importlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from opdock import _process, _settings, _signals, _subprocess
from opdock._log import warn
from opdock._subprocess import Child
from opdock.registry import _isolation, _probe
from opdock.registry._plugin import PluginFault, import_target

Calls = Sequence[tuple[str, dict[str, Any]]]  # hooks, with their serialized arguments

# After this, a fork beside threads may be waiting for a lock that one of them held.
_FORK_WAIT_SECONDS = 5.0
_IMPORT_TIMEOUTS = 5  # a vendor's torch package may compile something when it is first imported

# By target, and by hook or None for the import alone. None means that the child survived.
_results: dict[tuple[str, str | None], PluginFault | None] = {}


@contextlib.contextmanager
def rehearsed(target: str, calls: Calls = (), device_started: bool = False) -> Iterator[None]:
    """Import `target` and make the calls in a child, once. A crash or hang raises `PluginFault`.

    The child exits while the block runs, which saves waiting for that.
    """
    key = target, calls[0][0] if calls else None
    with contextlib.ExitStack() as children:
        if key not in _results and not _subprocess.is_child():
            try:
                if _rehearse(target, calls, device_started, children):
                    _results.update({(target, hook): None for hook, _ in calls})
                _results[key] = None
            except PluginFault as crash:
                _results[key] = crash
        if fault := _results.get(key):
            raise PluginFault(str(fault), fault.output)
        yield


def _rehearse(
    target: str, calls: Calls, device_started: bool, children: contextlib.ExitStack
) -> bool:
    """Returns whether every call was made."""
    timeout = _settings.probe_timeout() * (1 if calls else _IMPORT_TIMEOUTS)
    had_threads = threading.active_count() > 1
    fork = decider = None
    with _signals.suppress(OSError):
        fork = decider = children.enter_context(
            _subprocess.fork(_import_and_call, target, calls, False)
        )
    if fork is None or had_threads or device_started or _has_native_threads():
        if fork and fork.wait(min(timeout, _FORK_WAIT_SECONDS)) and fork.result:
            return True
        # The fork goes on meanwhile: killing it in a vendor's build could leave a lock behind.
        with _signals.suppress(OSError):
            decider = children.enter_context(_subprocess.python(__name__))
            decider.call(_import_and_call, target, calls, "torch" in sys.modules)
    decider = decider and _wait(decider, fork or decider, target, timeout)
    if decider is None:
        _isolation.warn_unguarded(target)
        return True
    if not decider.answered:
        limit = "" if calls else f"{_IMPORT_TIMEOUTS} times "
        failure = _probe.describe_failure(decider, timeout, f"{limit}OPDOCK_PROBE_TIMEOUT")
        raise PluginFault(f"in a rehearsal, {failure}", decider.output(_probe.OUTPUT_KEPT))
    return bool(decider.result)


def _has_native_threads() -> bool:
    """Call this after forking, since OpenBLAS stops its threads for a fork. True if unknown."""
    return len(_process.thread_ids() or ()) != 1


def _wait(decider: Child, fork: Child, target: str, timeout: float) -> Child | None:
    """The child whose result counts: whichever succeeds, else `decider` if it ran, else `fork`."""
    began, running = time.monotonic(), {decider, fork}
    for seconds in (min(timeout, _isolation.SAY_WAITING_AFTER), timeout):
        while running and (done := _subprocess.wait_for_any(running, began + seconds)):
            for child in done:
                if child.result or (child is decider and child.reports):
                    return child
                running.remove(child)
        if running and seconds < timeout:
            warn(f"still waiting for the rehearsal of {target}, for up to {timeout:g} s")
    return next((child for child in (decider, fork) if child.reports or child in running), None)


def _import_and_call(target: str, calls: Calls, import_torch: bool) -> bool:
    if import_torch:
        importlib.import_module("torch")
    if calls:
        plugin = _probe.load_in_child(target)
        for hook, arguments in calls:
            plugin.call(hook, arguments)
    else:
        _subprocess.report(f"importing {target}")
        import_target(target)
    return True
