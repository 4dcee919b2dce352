"""What must hold across a fork: no direct read is under way, and the child keeps no file open."""

import contextlib
import os
import threading
from collections.abc import Iterator

_descriptors: set[int] = set()


def open_descriptor(path: str, flags: int, mode: int = 0o666) -> int:
    descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), mode)
    _descriptors.add(descriptor)
    return descriptor


def close_descriptor(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


class _ForkLock:
    """On older kernels, a fork during a direct read can hand the pages being filled to the child.

    The parent then misses the data (see O_DIRECT in open(2)), so a fork waits for reads.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._reads = self._forks = 0

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._reads += 1
        try:
            yield
        finally:
            with self._changed:
                self._reads -= 1
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._reads)

    def after_fork(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


def _reset_in_child() -> None:
    _fork_lock.reset()
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.pop())


_fork_lock = _ForkLock()
no_fork = _fork_lock.reading
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_lock.before_fork,
        after_in_parent=_fork_lock.after_fork,
        after_in_child=_reset_in_child,
    )
