"""Finds plugins, probes each apart from the others, and chooses among them."""

from opdock.registry._backend import Backend, HookError, claims, sources_for, version_mismatch
from opdock.registry._choice import Choice, choose
from opdock.registry._discovery import Entry, find_entries
from opdock.registry._registry import (
    Registration,
    ask,
    ask_each,
    backend,
    backend_for,
    backends,
    entries,
    import_torch_module,
    is_registered,
    names,
    register_backend,
    revision,
    routed,
    usable_backend,
)
from opdock.registry._rules import USUAL_NAMES, checked_sources

__all__ = [
    "USUAL_NAMES",
    "Backend",
    "Choice",
    "Entry",
    "HookError",
    "Registration",
    "ask",
    "ask_each",
    "backend",
    "backend_for",
    "backends",
    "checked_sources",
    "choose",
    "claims",
    "entries",
    "find_entries",
    "import_torch_module",
    "is_registered",
    "names",
    "register_backend",
    "revision",
    "routed",
    "sources_for",
    "usable_backend",
    "version_mismatch",
]
