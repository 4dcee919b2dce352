"""Finds plugins, probes each apart from the others, and chooses among them."""

from opdock.registry._backend import Backend
from opdock.registry._choice import Choice, choose
from opdock.registry._discovery import find_entries
from opdock.registry._registry import (
    Registration,
    ask,
    backend,
    backend_for,
    backends,
    register_backend,
    revision,
    usable_backend,
)

__all__ = [
    "Backend",
    "Choice",
    "Registration",
    "ask",
    "backend",
    "backend_for",
    "backends",
    "choose",
    "find_entries",
    "register_backend",
    "revision",
    "usable_backend",
]
