"""Turns sources into a verified artifact: recipe, ninja, cache. Nothing here imports torch."""

import sysconfig
from typing import TYPE_CHECKING

from opdock.build._cache import cache_folder

if TYPE_CHECKING:
    from opdock.build._builder import Artifact, Request
else:

    def __getattr__(name: str) -> object:
        """The builder imports the registry, which an extension's warm load never needs."""
        if name not in __all__:
            raise AttributeError(f"module 'opdock.build' has no attribute {name!r}")
        from opdock.build import _builder

        return globals().setdefault(name, getattr(_builder, name))


__all__ = ["Artifact", "Request", "cache_folder"]

# Before Python 3.12, a thread can meet these half filled by another. ninja's import reads them.
sysconfig.get_config_vars()
