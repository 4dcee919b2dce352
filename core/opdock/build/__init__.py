"""Turns sources into a verified artifact: recipe, ninja, cache. Nothing here imports torch."""

from opdock.build._builder import Artifact, Request
from opdock.build._cache import cache_folder

__all__ = ["Artifact", "Request", "cache_folder"]
