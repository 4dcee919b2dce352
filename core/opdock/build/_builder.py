"""Gets an artifact: from the cache if it is there, else by building it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from opdock import registry
from opdock.build import _cache, _inputs
from opdock.errors import BuildError
from opdock.hookspecs import Recipe, Sources, Unavailable


class Artifact(NamedTuple):
    path: Path
    origin: Literal["prebuilt", "cached", "built"]
    toolchain: str


class Job(NamedTuple):
    """One way to build one op for one target."""

    title: str
    recipe: Recipe
    sources: Sources
    content: str  # the sources' digest when `entry` was worked out
    cache: Path | None
    entry: Path | None


def obtain(backend: registry.Backend, op: str, sources: Sources, target: str) -> Artifact:
    """Raises `BuildError`, or `BackendUnavailableError` if the plugin misbehaves."""
    jobs = _plan(backend, op, sources, target, isolated=False)
    if artifact := _cached(jobs):
        return artifact

    from opdock.build._cold import build  # a warm load never pays for these imports

    errors = []
    for job in jobs:
        try:
            return build(job)
        except BuildError as error:
            errors.append(error)
    found = "\n".join(dict.fromkeys(error.found for error in errors))
    raise BuildError(errors[0].summary, found=found, fix=errors[0].fix)


def look_up(backend: registry.Backend, op: str, sources: Sources, target: str) -> Artifact | None:
    """What `obtain` would find without building. The plugin stays out of this process."""
    return _cached(_plan(backend, op, sources, target, isolated=True))


def _cached(jobs: Sequence[Job]) -> Artifact | None:
    for job in jobs:
        if job.entry and (path := _cache.find(job.entry)):
            return Artifact(path, "cached", job.recipe.toolchain)
    return None


def _plan(
    backend: registry.Backend, op: str, sources: Sources, target: str, isolated: bool
) -> list[Job]:
    sources = _inputs.with_core_headers(sources)
    content = _inputs.source_digest(sources)
    cache = _cache.cache_folder()
    folder = cache and _cache.op_folder(cache, backend.name, backend.provider, op)
    # An entry shows that this plugin's hook has passed in a probe, so no probe need be started.
    isolated = isolated or folder is None or not _cache.has_built(folder)
    recipes: Sequence[Recipe] | Unavailable | None = registry.ask(
        backend.name, "opdock_recipes", isolated=isolated, sources=sources, target=target
    )
    title = f"{op} for {backend.name} ({target})"
    if isinstance(recipes, Unavailable):
        raise BuildError(f"{title} cannot be built.", found=recipes.reason, fix=recipes.fix)
    if not recipes:
        raise BuildError(
            f"{title} cannot be built.",
            found="its plugin gives sources, but no recipe to build them",
            fix=f"add an opdock_recipes hook to {backend.provider}",
        )
    keys = [_inputs.build_key(content, sources, target, recipe) for recipe in recipes]
    return [
        Job(title, recipe, sources, content, cache, folder and folder / key)
        for recipe, key in zip(recipes, keys, strict=True)
    ]
