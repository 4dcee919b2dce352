"""Captures what a plugin prints, what it starts or loads, and how it fails in a forked child."""

import contextlib
import functools
import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from opdock import _process, _subprocess
from opdock._text import decode

_LAUNCH_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "ctypes.dlopen")
_audits: list[list[str]] = []


class _Captured(io.BytesIO):
    """A buffer that survives code which asks sys.stdout for its descriptor, or closes it."""

    def fileno(self) -> int:
        return 1

    def close(self) -> None:
        pass


@contextlib.contextmanager
def capture_output() -> Iterator[list[str]]:
    """Collect Python's prints and warnings, by the end of the block. Logging is allowed."""
    said: list[str] = []
    captured, handler = _Captured(), logging.NullHandler()
    stream = io.TextIOWrapper(captured, "utf-8", "replace", write_through=True)
    logging.root.addHandler(handler)  # or a logged warning would go to sys.stderr
    try:
        with (
            contextlib.redirect_stdout(stream),
            contextlib.redirect_stderr(stream),
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            yield said
    finally:
        logging.root.removeHandler(handler)
    if printed := decode(captured.getvalue()[:200]):
        said.append(f"it printed {printed!r}")
    said += [f"it warned {str(each.message)[:200]!r}" for each in warned[:3]]


@contextlib.contextmanager
def capture_launches() -> Iterator[list[str]]:
    """Collect the processes that are started and the libraries that ctypes loads."""
    _add_audit_hook()
    _audits.append([])
    try:
        yield _audits[-1]
    finally:
        _audits.pop()


@functools.cache
def _add_audit_hook() -> None:
    def record(event: str, arguments: tuple[Any, ...]) -> None:
        # Importing ctypes opens the running program, under the name None.
        if _audits and event in _LAUNCH_EVENTS and arguments != (None,):
            _audits[-1].append(f"{event} {arguments[0]!r}" if arguments else event)

    sys.addaudithook(record)  # for good: Python cannot remove one


def thread_ids() -> set[str]:
    return _process.thread_ids() or {str(each.native_id) for each in threading.enumerate()}


def failure_in_fork(function: Callable[[], object], seconds: float) -> str:
    """Call it in a forked child, and say what went wrong there, if anything did."""
    if not _subprocess.can_fork():
        return ""

    def call() -> None:
        function()  # its result need not be JSON data

    with _subprocess.fork(call) as child:
        child.wait(seconds)
    failure = child.failure(round(seconds, 1))
    return f"it {failure}" if failure else ""
