"""Makes a finished build's dependency list, from the depfiles that its compilers wrote."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opdock import _signals
from opdock.build import _cache, _dependencies, _flags, _inputs
from opdock.build._dependencies import Dependency
from opdock.hookspecs import Recipe, Sources

if TYPE_CHECKING:
    from opdock.build._builder import Job

# Matches more than `_inputs.INCLUDE`, which cannot change because bundles store its digests.
_ANY_INCLUDE = re.compile(
    rb'(?m)^[ \t]*#[ \t]*(?:include(?:_next)?|import|embed)\b[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\S))'
)
_COARSEST_FILE_TIME = 2 * 10**9


def collect(job: Job, recipe: Recipe, work: Path, began: int) -> list[Dependency] | None:
    """Return None if a file has changed since the build `began`, a time in nanoseconds."""
    paths = [
        path for step in recipe.steps if step.depfile for path in _read_depfile(work, step.depfile)
    ]
    if not _is_complete(paths, job.sources, recipe):
        paths += _scan(job.sources)
    paths += [path for step in recipe.steps for path in _flags.input_files(step.command)]

    folders = [str(work), *job.versioned, *([str(job.cache / _cache.LAYOUT)] if job.cache else [])]
    left_out = tuple(os.path.join(each, "") for each in (*folders, *map(os.path.realpath, folders)))
    paths = [path.replace("/", os.sep) for path in paths]  # clang writes either on Windows
    kept = {path for path in paths if not path.startswith(left_out) and os.path.isfile(path)}
    try:
        # The newest is the likeliest to change again, and a look-up stops at the first change.
        newest_first = sorted(kept, key=_changed_at, reverse=True)
        dependencies = [_describe(path, job.folders, began) for path in newest_first]
        changes = list(map(_changed_at, kept))
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        return None
    now = time.time_ns()  # a change in the future only shows that a file server's clock is wrong
    return None if any(began < change <= now for change in changes) else dependencies


def _changed_at(path: str) -> int:
    status = os.stat(path)
    # On Windows, ctime is the time of creation.
    return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns


def _read_depfile(work: Path, name: str) -> Iterator[str]:
    """The prerequisites of its one rule, in make's syntax."""
    rule = os.fsdecode((work / name).read_bytes()) if (work / name).exists() else ""
    words = rule.replace("\r\n", "\n").replace("\\\n", " ").partition(": ")[2]
    for word in re.findall(r"(?:\\[ \t]|[^ \t\n])+", words):
        path = re.sub(r"\\([ \t#])|\$(\$)", r"\1\2", word)
        first, slash, rest = path.partition("/")
        if first and os.path.islink(work / first):  # nvcc is shown links with plain names
            path = os.readlink(work / first) + slash + rest
        yield os.path.join(work, path) if first != ".." else os.path.realpath(work / path)


def _is_complete(paths: Sequence[str], sources: Sources, recipe: Recipe) -> bool:
    return (
        set(map(os.path.realpath, sources.files)) <= set(map(os.path.realpath, paths))
        and all(map(os.path.exists, paths))  # make's syntax cannot hold every name
        and not any("-MMD" in step.command for step in recipe.steps)  # it wins over -MD
    )


def _scan(sources: Sources) -> list[str]:
    """Stands in for a depfile: every header that the sources might include."""
    folders = _inputs.search_folders(sources)
    for variable in ("CPATH", "CPLUS_INCLUDE_PATH"):
        folders += filter(os.path.isabs, os.environ.get(variable, "").split(os.pathsep))
    files = [os.fspath(file) for file in sources.files]
    forced = _flags.values_of(sources.flags, *_flags.FORCED_OPTIONS)
    places = [*map(os.path.dirname, files), *folders]
    files += filter(
        os.path.isfile, (os.path.join(each, name) for name in forced for each in places)
    )
    return [path for path, _ in _inputs.reachable(files, folders, _ANY_INCLUDE)]


def _describe(path: str, folders: Sequence[str], began: int) -> Dependency:
    # A second edit within one tick of the file system's clock would keep the stamp.
    is_settled = _changed_at(path) < began - _COARSEST_FILE_TIME
    stamp = _dependencies.stamp_of(path) if is_settled else None
    holder = max(filter(path.startswith, folders), key=len, default="")
    index = folders.index(holder) if holder else None
    return Dependency(index, path.removeprefix(holder), _cache.digest_of(path), stamp)
