"""Turns sources into a verified artifact: recipe, ninja, cache. Nothing here imports torch."""

from opdock.build._builder import Artifact, look_up, obtain
from opdock.build._cache import cache_folder

__all__ = ["Artifact", "cache_folder", "look_up", "obtain"]
