"""The lock that keeps processes from building the same thing. Results are right without it.

It is an `flock`, or on Windows a locked byte, so it is released when its process dies. There is no
fallback to a marker file, since a killed build would leave that behind and hang the next.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from opdock import _signals
from opdock.build._deadline import Deadline
from opdock.build._progress import Progress

#: A holder can be stopped or stuck. After this many seconds the waiter builds for itself.
MAX_WAIT_SECONDS = 600.0

if sys.platform == "win32":
    import msvcrt

    _HELD = PermissionError

    def _set_lock(descriptor: int, locked: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    _HELD = BlockingIOError

    def _set_lock(descriptor: int, locked: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)


@contextlib.contextmanager
def try_lock(lock: Path) -> Iterator[bool]:
    """Gives False if another process holds the lock, and True also where there are no locks."""
    if sys.platform == "win32" and lock.is_dir():  # a folder cannot be opened there
        try:
            with try_lock(lock / ".lock") as is_ours:
                yield is_ours
        finally:
            with _signals.suppress(OSError):
                os.unlink(lock / ".lock")  # refused while another process has it open
        return
    descriptor = os.open(lock, os.O_RDONLY if lock.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        is_ours = True
        try:
            _set_lock(descriptor, True)
        except OSError as error:
            _signals.reraise_if_from_handler(error)
            is_ours = not isinstance(error, _HELD)
        yield is_ours
    finally:
        with _signals.suppress(OSError):
            _set_lock(descriptor, False)  # closing is not enough if a fork shares it
        os.close(descriptor)


@contextlib.contextmanager
def wait_for_lock(
    lock: Path, progress: Progress, deadline: Deadline | None = None
) -> Iterator[None]:
    give_up = time.monotonic() + MAX_WAIT_SECONDS
    while True:
        with try_lock(lock) as is_ours:
            if is_ours or time.monotonic() > give_up:
                yield
                return
        if deadline:
            deadline.check("another process's build of it")
        progress.show("waiting for another process to build")
        time.sleep(0.02)
