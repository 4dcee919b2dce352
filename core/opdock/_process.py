"""Facts about this process, some of them noted when opdock is first imported."""

import functools
import os
import sys
import time

IMPORTED_AT = time.time()
_IMPORTED_BY = os.getpid()
_TORCH_CAME_FIRST = "torch" in sys.modules
_FORKED_WITHOUT_EXEC = 0x40


def is_forked() -> bool:
    """Whether this may be a fork of a process that had imported torch, whose threads it lacks."""
    return os.getpid() != _IMPORTED_BY or (_TORCH_CAME_FIRST and _began_as_fork())


def thread_ids() -> set[str] | None:
    """The ids of all threads, native ones included. None where the system does not list them."""
    if sys.platform != "linux":
        return None
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError as error:
        _reraise_if_from_handler(error)
        return None


@functools.cache
def _began_as_fork() -> bool:
    if sys.platform != "linux":
        return False
    try:
        with open("/proc/self/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError) as error:
        _reraise_if_from_handler(error)
        return False


def _reraise_if_from_handler(error: BaseException) -> None:
    from opdock import _signals  # `import opdock` must stay light

    _signals.reraise_if_from_handler(error)
