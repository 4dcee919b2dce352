"""Gets an artifact: from a bundle, else from the cache, else by building it."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple

from opdock import registry
from opdock._log import warn_once
from opdock.build import _cache, _dependencies, _inputs, _revisions
from opdock.build._dependencies import Dependency
from opdock.errors import BuildError
from opdock.hookspecs import Device, Recipe, Sources, Unavailable

_PROBES_AT_ONCE = 16


class Artifact(NamedTuple):
    path: Path
    origin: Literal["prebuilt", "cached", "built"]
    toolchain: str
    needs_runtime: Sequence[int]
    dependencies: Sequence[Dependency] = ()


class Job(NamedTuple):
    """One way to build one op for one target."""

    title: str
    recipe: Recipe
    sources: Sources
    content: str  # the sources' digest when `entry` was worked out
    cache: Path | None
    entry: Path | None
    # Entered around a compile, with its folder. It gives the recipe to run there, which may take
    # a faster way than `recipe` to the same result.
    stage: Callable[[Path], AbstractContextManager[Recipe]] | None = None
    # Folders whose headers are no dependencies, since the key holds their package's version.
    versioned: Sequence[str] = ()

    @property
    def folders(self) -> list[str]:
        return _own_folders(self.sources)

    def artifact(
        self, path: Path, dependencies: Sequence[Dependency], origin: Literal["cached", "built"]
    ) -> Artifact:
        return Artifact(
            path, origin, self.recipe.toolchain, self.recipe.needs_runtime, dependencies
        )

    def cached(self) -> Artifact | None:
        found = _dependencies.find(self.entry, self.folders) if self.entry else None
        return self.artifact(*found, "cached") if found else None


class Request:
    """One op of one backend, for a device that is here or for a target that need not be.

    Its methods raise `BuildError`, or `BackendUnavailableError` if the plugin misbehaves.
    """

    def __init__(
        self, backend: registry.Backend, op: str, sources: Sources, target: Device | str
    ) -> None:
        self.backend, self.op = backend, op
        self._device = target if isinstance(target, Device) else None
        self.target = target.arch if isinstance(target, Device) else target
        self._sources = _inputs.with_core_headers(sources)
        self._content = _inputs.source_digest(self._sources)
        self._own_sources, self.files = sources, sources.files
        self._recipes: Sequence[Recipe] | Unavailable | None = None
        self.title = f"{op} for {backend.name} ({self.target})"
        #: Another thread sets this to end the build, which then raises `CancelledError`.
        self.cancelled = threading.Event()

    @functools.cached_property
    def fingerprint(self) -> str:
        """What a bundle's kernel must have been built from."""
        return _revisions.fingerprint(self._own_sources, self.backend.name)

    @staticmethod
    def plan_together(requests: Sequence["Request"]) -> None:
        """Get one backend's recipes at once. A probe of its own for each would take seconds."""
        for first in range(0, len(requests), _PROBES_AT_ONCE):
            some = requests[first : first + _PROBES_AT_ONCE]
            calls = [{"sources": each._sources, "target": each.target} for each in some]
            answers = registry.ask_each(some[0].backend.name, "opdock_recipes", calls)
            for request, answer in zip(some, answers, strict=True):
                request._recipes = answer

    def look_up(self) -> Artifact | None:
        """What `obtain` would find without building. The plugin stays out of this process."""
        return self._prebuilt(self._device) or _cached(self._plan(isolated=True))

    def obtain(self, use_bundles: bool = True) -> Artifact:
        if use_bundles and (artifact := self._prebuilt(self._device)):
            return artifact
        jobs = self._plan(isolated=False)
        artifact = _cached(jobs)
        if artifact and artifact.toolchain != jobs[0].recipe.toolchain:
            self._report_fallback(jobs[0], artifact, None)
        return artifact or self._build(jobs)

    def other_inputs(self, artifact: Artifact) -> list[tuple[str, str]]:
        """For a bundle: the name and digest of the op's own files that `fingerprint` misses."""
        if _revisions.is_revision(self.fingerprint):
            return []
        folders = _own_folders(self._sources)
        covered = _inputs.reachable(*_inputs.digested_paths(self._sources))
        paths = {os.path.realpath(path) for path, _ in covered}
        return sorted(
            (each.name, each.digest)
            for each in artifact.dependencies
            if each.folder is not None
            and folders[each.folder] != os.path.join(_inputs.INCLUDE_DIR, "")
            and os.path.realpath(folders[each.folder] + each.name) not in paths
        )

    def in_bundles(self) -> Artifact | None:
        """The bundled kernel for exactly this target, whether or not such a device is here."""
        runtime = self.backend.detection.devices[0].runtime if self.backend.detection else ()
        return self._prebuilt(Device(index=0, name=self.target, arch=self.target, runtime=runtime))

    def _prebuilt(self, device: Device | None) -> Artifact | None:
        has_bundles = os.environ.get("OPDOCK_PREBUILT_PATH") or registry.entries("opdock.bundles")
        if device is None or not has_bundles:
            return None
        from opdock.build import _bundle

        folders = _own_folders(self._sources)
        found = _bundle.find(self.backend.name, self.op, self.fingerprint, folders, device)
        if found:
            return Artifact(found[0], "prebuilt", found[1].toolchain, found[1].needs_runtime)
        return None

    def _plan(self, isolated: bool) -> list[Job]:
        name, cache = self.backend.name, _cache.cache_folder()
        folder = cache and _cache.op_folder(cache, name, self.backend.provider, self.op)
        # An entry shows that this hook has passed in a child, so a warm load need start none.
        is_rehearsed = folder is not None and _cache.has_built(folder)
        call = {"sources": self._sources, "target": self.target}
        answer = (
            self._recipes
            or registry.ask_each(name, "opdock_recipes", [call], isolated, is_rehearsed)[0]
        )
        jobs = []
        for recipe in self._usable(answer):
            key = _inputs.build_key(self._content, self._sources, self.target, recipe)
            entry = folder and folder / key
            jobs.append(Job(self.title, recipe, self._sources, self._content, cache, entry))
        return jobs

    def _usable(self, recipes: Sequence[Recipe] | Unavailable | None) -> list[Recipe]:
        if isinstance(recipes, Unavailable):
            raise self._refusal(recipes.reason, recipes.fix)
        if not recipes:
            raise self._refusal(
                "its plugin gives sources, but no recipe to build them",
                f"add an opdock_recipes hook to {self.backend.provider}",
            )
        flaws = [self._device and self._device.misfit(each.needs_runtime) for each in recipes]
        if all(flaws):
            lines = (f"{each.toolchain}: {flaw}" for each, flaw in zip(recipes, flaws, strict=True))
            raise self._refusal("\n".join(lines), "upgrade the driver, or use an older compiler")
        usable = [recipe for recipe, flaw in zip(recipes, flaws, strict=True) if not flaw]
        if flaws[0]:
            first, used = recipes[0].toolchain, usable[0].toolchain
            warn_once(f"{first} is passed over for {used}, since {flaws[0]}")
        for warning in usable[0].warnings:
            warn_once(warning)
        return usable

    def _build(self, jobs: Sequence[Job]) -> Artifact:
        from opdock.build import _compile, _deadline  # a warm load never pays for these imports

        deadline = _deadline.Deadline(self.title, _deadline.FOR_AN_OP, self.cancelled)
        errors: list[BuildError] = []
        for job in jobs:
            try:
                artifact = _compile.build(job, deadline)
            except BuildError as error:
                if deadline.expired:
                    raise
                errors.append(error)
            else:
                if errors:
                    self._report_fallback(jobs[0], artifact, errors[0])
                return artifact
        # The plugin may know a plainer cause than its compilers gave.
        verdict = registry.ask(
            self.backend.name, "opdock_targets", requested=self.target, present=[]
        )
        if isinstance(verdict, Unavailable):
            # A substitute target may have got as far as the source, and its error is the cause.
            last = f"{jobs[-1].recipe.toolchain} said: {errors[-1].found}"
            raise self._refusal(f"{verdict.reason}\n{last}", verdict.fix)
        others = [f"{job.recipe.toolchain} failed too" for job in jobs[1:]]
        fix = registry.version_mismatch(self.backend) or errors[0].fix
        raise BuildError(errors[0].summary, found="\n".join([errors[0].found, *others]), fix=fix)

    def _report_fallback(self, first: Job, artifact: Artifact, error: BuildError | None) -> None:
        from opdock.build._fallback import report

        failed = first.recipe.toolchain, first.entry
        report(self.backend.name, self.op, *failed, artifact.toolchain, error)

    def _refusal(self, found: str, fix: str) -> BuildError:
        return BuildError(f"{self.title} cannot be built.", found=found, fix=fix)


def _cached(jobs: Sequence[Job]) -> Artifact | None:
    return next(filter(None, map(Job.cached, jobs)), None)


def _own_folders(sources: Sources) -> list[str]:
    return _dependencies.own_folders(sources.files, _inputs.search_folders(sources))
