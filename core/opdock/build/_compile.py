"""Builds what is not cached: take the lock, compile in a work folder, publish by atomic rename."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from opdock import _signals
from opdock._log import warn_once
from opdock.build import _cache, _dependencies, _depfiles, _failures, _inputs, _ninja
from opdock.build._build_lock import wait_for_lock
from opdock.build._deadline import Deadline
from opdock.build._dependencies import Dependency
from opdock.build._progress import Progress
from opdock.errors import BuildError

if TYPE_CHECKING:
    from opdock.build._builder import Artifact, Job

_ABANDONED_AFTER = 24 * 3600


def build(job: Job, deadline: Deadline) -> Artifact:
    with Progress(job.title) as progress:
        if job.cache and job.entry:
            try:
                _cache.make_folder(job.cache, job.entry.parent)
                return _build_shared(job, job.entry, progress, deadline)
            except OSError as error:
                _signals.reraise_if_from_handler(error)
                _warn_of_unwritable(job.cache, error)
        try:
            return _build_private(job, progress, deadline)
        except OSError as error:
            _signals.reraise_if_from_handler(error)
            raise BuildError(
                f"{job.title} cannot be built.",
                found=f"no folder can hold the build: {error}",
                fix="set OPDOCK_CACHE_DIR to a writable folder with free space",
            ) from error


def _warn_of_unwritable(cache: Path | None, error: OSError) -> None:
    warn_once(
        f"the cache {cache} cannot be written ({error}), so builds are not kept. "
        "Set OPDOCK_CACHE_DIR to a writable folder with free space",
        key=f"unwritable {cache}",
    )


def _build_shared(job: Job, entry: Path, progress: Progress, deadline: Deadline) -> Artifact:
    with wait_for_lock(entry.with_suffix(".lock"), progress, deadline):
        if artifact := job.cached():
            return artifact
        _failures.raise_if_just_failed(entry)
        _remove_abandoned(entry.parent)
        work = Path(tempfile.mkdtemp(_cache.WORK_SUFFIX, f"{entry.name}.", entry.parent))
        try:
            built, dependencies = _run_recipe(
                job, work, entry.with_suffix(".log"), progress, deadline
            )
            return job.artifact(
                _publish(job, built, dependencies, entry), dependencies or (), "built"
            )
        except BuildError as error:
            _signals.reraise_if_from_handler(error)
            _failures.record(entry, error)
            raise
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _build_private(job: Job, progress: Progress, deadline: Deadline) -> Artifact:
    work = _private_folder()
    built, dependencies = _run_recipe(job, work, work / "failure.log", progress, deadline)
    return job.artifact(built, dependencies or (), "built")


def _run_recipe(
    job: Job, work: Path, log: Path, progress: Progress, deadline: Deadline
) -> tuple[Path, list[Dependency] | None]:
    """The dependencies are None if a source was edited meanwhile: the result must not be cached."""
    began = time.time_ns()
    with job.stage(work) if job.stage else contextlib.nullcontext(job.recipe) as recipe:
        built = _ninja.run(job.title, recipe, work, log, progress, deadline)
    built = built.rename(work / (_cache.digest_of(built) + built.suffix))
    if _inputs.source_digest(job.sources) != job.content:
        return built, None
    return built, _depfiles.collect(job, recipe, work, began)


def _publish(job: Job, built: Path, dependencies: list[Dependency] | None, entry: Path) -> Path:
    """Return the path to load: the cache's if it can be read back, else a copy of our own."""
    own_copy = built.read_bytes()  # not kept open, since Windows renames no open file
    if dependencies is not None:
        try:
            entry.mkdir(exist_ok=True)
            if not _cache.is_whole(entry / built.name):  # Windows cannot replace a loaded library
                os.replace(built, entry / built.name)
            _dependencies.store(entry / built.name, dependencies)
            _failures.forget(entry)
        except OSError as error:
            _signals.reraise_if_from_handler(error)
            _warn_of_unwritable(job.cache, error)
        if _cache.is_whole(entry / built.name):
            return entry / built.name
    private = _private_folder() / built.name
    private.write_bytes(own_copy)
    private.chmod(0o700)  # it may be a program
    return private


def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="opdock-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked child that exits first
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _remove_abandoned(folder: Path) -> None:
    """Clear up after killed builds. A younger folder may be in use on another node."""
    for work in folder.glob(f"*{_cache.WORK_SUFFIX}"):
        with _signals.suppress(OSError):
            if time.time() - work.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(work)
