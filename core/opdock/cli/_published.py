"""Asks what the installed packages' ops are built from, without importing them here."""

import math
import os
import signal
from typing import Any

from opdock import _settings, registry
from opdock.gpu._child import ChildFailed, in_child
from opdock.hookspecs import Sources
from opdock.registry._plain import flatten


def published_sources(problems: list[str]) -> dict[str, dict[str, Sources]]:
    """By qualified name, then by backend. A package that cannot be imported adds a problem."""
    found = {}
    for entry in registry.entries("opdock.ops"):
        try:
            name, sources = in_child(_describe, entry.name)
        except ChildFailed as error:
            problems.append(f"the op {entry.name} of {entry.provider} is broken: {error}")
        else:
            found[name] = registry.checked_sources(sources, name)
    return found


def _describe(name: str) -> tuple[str, Any]:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(math.ceil(_settings.probe_timeout()))
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    from opdock.ops._op import declaration

    return declaration(name).name, flatten(declaration(name).sources)
