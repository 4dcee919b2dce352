"""A process that runs checks, so that a kernel which crashes or hangs fails only its own."""

import contextlib
import dataclasses
import faulthandler
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time

from opdock._text import decode, describe_exit
from opdock.registry import _frames, _interpreter
from opdock.registry._probe import MARKER
from opdock.testing._conformance.gist import gist
from opdock.testing._conformance.outcome import Outcome, run_here
from opdock.testing._conformance.subject import Subject

_OUTPUT_KEPT = 1 << 16
_ORPHAN_GRACE = 30


class Worker:
    def __init__(self, backend: str, use_device: bool) -> None:
        with contextlib.ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile("a+b"))
            self._channel, theirs = map(stack.enter_context, socket.socketpair())
            self._channel.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setblocking(True)
            self._process = _interpreter.start(
                __name__,
                [theirs.fileno(), backend, use_device, _interpreter.search_path()],
                pass_fds=[theirs.fileno()],
                stdout=self._output,
                stderr=self._output,
            )
            theirs.close()
            self._held = stack.pop_all()

    def run(self, check: str, timeout: float) -> Outcome:
        reader, deadline = _frames.Reader(), time.monotonic() + timeout
        self._output.truncate(0)
        with contextlib.suppress(ConnectionError):
            _frames.send(self._channel.fileno(), {"check": check, "timeout": timeout})
        # A child of the worker may hold the channel open, so its end proves nothing.
        while (status := self._process.poll()) is None and time.monotonic() < deadline:
            if select.select([self._channel], [], [], 0.1)[0]:
                with contextlib.suppress(ConnectionError):
                    for message in reader.feed(self._channel.recv(1 << 16)):
                        return Outcome(**message)
                time.sleep(0.001)
        if status is None:
            self._process.send_signal(signal.SIGABRT)  # it answers with the place where it waits
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        cause = f"gave no answer within {timeout:g} s" if status is None else describe_exit(status)
        return Outcome(
            check=check,
            status="failed",
            summary=f"the process that ran this check {cause}.",
            found=self._last_words(),
            fix="look for an endless wait, or allow a longer timeout"
            if status is None
            else "look for a bad pointer, an abort or an exit in what this check runs",
        )

    def _last_words(self) -> str:
        self._output.seek(max(0, os.fstat(self._output.fileno()).st_size - _OUTPUT_KEPT))
        return gist(decode(self._output.read()))

    def close(self) -> None:
        self._held.close()
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def main(channel: int, backend: str, use_device: bool, path: list[str]) -> None:
    del os.environ[MARKER]  # this is no probe, and starts its own
    sys.path[:] = path
    os.set_inheritable(channel, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.enable()
    subject, reader = Subject(backend, use_device), _frames.Reader()
    while data := os.read(channel, 1 << 16):
        for request in reader.feed(data):
            # Ends a check that hangs after the parent was killed.
            signal.alarm(int(min(request["timeout"], 1e6)) + _ORPHAN_GRACE)
            outcome = run_here(request["check"], subject)
            signal.alarm(0)
            _frames.send(channel, dataclasses.asdict(outcome))
