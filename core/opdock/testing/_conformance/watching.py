"""Ways to watch what foreign code does: what it says, what it starts, and how it takes a fork."""

import contextlib
import functools
import io
import logging
import os
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from opdock._text import decode, describe_exception, describe_exit

_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "ctypes.dlopen")
_audits: list[list[str]] = []


@contextlib.contextmanager
def speech() -> Iterator[list[str]]:
    """Collect Python's prints and warnings, by the end of the block. Logging is allowed."""
    said: list[str] = []
    stream, handler = io.TextIOWrapper(io.BytesIO(), "utf-8", "replace"), logging.NullHandler()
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
    stream.seek(0)
    if printed := decode(stream.buffer.read(200)):
        said.append(f"it printed {printed!r}")
    said += [f"it warned {str(each.message)[:200]!r}" for each in warned[:3]]


@contextlib.contextmanager
def starts() -> Iterator[list[str]]:
    """Collect the processes that are started and the libraries that ctypes loads."""
    _listen()
    _audits.append([])
    try:
        yield _audits[-1]
    finally:
        _audits.pop()


@functools.cache
def _listen() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        # Importing ctypes opens the running program, under the name None.
        if _audits and event in _STARTS and arguments != (None,):
            _audits[-1].append(f"{event} {arguments[0]!r}" if arguments else event)

    sys.addaudithook(hear)  # for good: Python cannot remove one


def threads() -> set[str]:
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return {str(each.native_id) for each in threading.enumerate()}


def failure_in_fork(function: Callable[[], object], seconds: float) -> str:
    """Call it in a forked child, and say what went wrong there, if anything did."""
    if not hasattr(os, "fork"):
        return ""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # forking beside threads is the point
        child = os.fork()
    if child == 0:
        try:
            function()
            os._exit(0)
        except BaseException as error:
            os.write(writer, describe_exception(error).encode(errors="replace")[:2000])
        finally:
            os._exit(1)
    try:
        status = _status(child, seconds)
        if status is None:
            return f"it gave no answer within {seconds:.0f} s"
        if select.select([reader], [], [], 0)[0]:
            return f"it raised {decode(os.read(reader, 2000))}"
        return f"it {describe_exit(status)}" if status else ""
    finally:
        os.close(reader)
        os.close(writer)


def _status(child: int, seconds: float) -> int | None:
    deadline, ended = time.monotonic() + seconds, 0
    try:
        while time.monotonic() < deadline:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.002)
        return None
    finally:
        if not ended:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
