"""Asks what the installed packages' ops are built from, without importing them here."""

from collections.abc import Collection
from typing import Any

from opdock import _settings, _signals, _subprocess, registry
from opdock.build._prebuild import OnFailure, Published
from opdock.errors import OpdockError
from opdock.registry._serialize import serialize


def published_sources(fail: OnFailure, wanted: Collection[str] = ()) -> dict[str, Published]:
    """By entry point: the `wanted` ones, or else all. One that cannot be imported is left out."""
    found: dict[str, Published] = {}
    for entry in registry.entries("opdock.ops"):
        if wanted and entry.name not in wanted:
            continue
        what, timeout = f"the op {entry.name} of {entry.provider}", _settings.probe_timeout()
        try:
            child = _subprocess.call(_describe, entry.name)
        except OSError as error:
            _signals.reraise_if_from_handler(error)
            cause = f"no child process can be started: {error}"
            fail(entry.name, OpdockError(f"{what} is left out.", found=cause))
            continue
        with child:
            child.wait(timeout)
        match child.result:
            case [name, sources]:
                found[entry.name] = name, registry.checked_sources(sources, name)
            case said:
                cause = said or f"loading it {child.failure(timeout)}"
                fail(entry.name, OpdockError(f"{what} is broken.", found=cause))
    return found


def _describe(name: str) -> tuple[str, Any] | str:
    """Its qualified name and its sources, or what is wrong with it."""
    from opdock.ops._definition import definition

    try:
        return definition(name).name, serialize(definition(name).buildable)
    except OpdockError as error:
        return str(error)
