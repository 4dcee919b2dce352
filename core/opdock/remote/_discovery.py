"""Loads the runner that was named, and no other: a broken one cannot affect the rest."""

import pluggy

from opdock import _signals
from opdock._text import describe_exception, listing
from opdock.errors import OpdockError
from opdock.hookspecs import RunnerHooks
from opdock.registry import find_entries
from opdock.registry._plugin import resolve_target
from opdock.remote._runner import Runner


def load_runner(name: str) -> Runner:
    installed = find_entries("opdock.runners")
    entries = [entry for entry in installed if entry.name == name.lower()]
    if not entries:
        raise OpdockError(
            f"there is no runner named {name!r}.",
            found=listing(sorted({entry.name for entry in installed})),
            fix="name one of these, or install the plugin that provides it",
        )
    if len(entries) > 1:  # the folder must never go to a machine that the user did not mean
        raise OpdockError(
            f"{len(entries)} plugins provide a runner named {name}.",
            found=listing(sorted(entry.provider for entry in entries)),
            fix="uninstall all but one",
        )
    try:
        return _import_runner(entries[0].target)
    except OpdockError:
        raise
    except (Exception, SystemExit) as error:
        _signals.reraise_if_from_handler(error)
        raise OpdockError(
            f"the runner {name} is broken.",
            found=f"{entries[0].target}: {describe_exception(error)}",
            fix=f"upgrade or reinstall {entries[0].distribution}, or use another runner",
        ) from error


def _import_runner(target: str) -> Runner:
    manager = pluggy.PluginManager("opdock")
    manager.add_hookspecs(RunnerHooks)
    manager.register(resolve_target(target), "runner")
    if not manager.hook.opdock_runner.get_hookimpls():
        raise TypeError("it has no opdock_runner marked with @opdock.hookimpl")
    runner = manager.hook.opdock_runner()
    if not isinstance(runner, Runner):
        raise TypeError(f"opdock_runner returned {runner!r}, not an opdock.remote.Runner")
    return runner
