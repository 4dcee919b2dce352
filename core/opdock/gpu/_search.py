"""Finds kernels and libraries by their files."""

import glob
import os
import sys

from opdock import _signals
from opdock.hookspecs import Sources


def find_files(root: str, *patterns: str) -> list[str]:
    """Paths below `root`, which is itself no pattern: by pattern, and then by name."""
    base = glob.escape(root)
    return [path for each in patterns for path in sorted(glob.glob(os.path.join(base, each)))]


def kernel_sources(folder: str) -> dict[str, Sources]:
    """For `opdock_kernels`: each file `NAME.cu` in the folder is the op `NAME`.

    So is each `common/NAME.cpp` that has no such file. It may include the folder's headers.
    """
    folder = os.path.realpath(folder)
    found = {
        _stem(path): Sources(files=[path], include_dirs=[folder])
        for path in find_files(folder, "common/*.cpp")
    }
    found |= {_stem(path): Sources(files=[path]) for path in find_files(folder, "*.cu")}
    return dict(sorted(found.items()))


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]  # pathlib is slow to import in a probe


def mapped_library(name: str) -> str | None:
    """The file behind a library that this process has loaded, given the start of its name."""
    if sys.platform != "linux":
        return None
    try:
        with open("/proc/self/maps", "rb") as maps:
            paths = (os.fsdecode(line.rstrip(b"\n").split(None, 5)[-1]) for line in maps)
            return next((path for path in paths if os.path.basename(path).startswith(name)), None)
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        return None
