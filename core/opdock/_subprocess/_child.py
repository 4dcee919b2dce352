"""The parent's view of a child: its output and result, whether it has ended, and how to end it."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Collection
from typing import Any, Protocol

from opdock import _signals
from opdock._subprocess import _messages
from opdock._text import decode, describe_exit

_OUTPUT_LIMIT = 64 << 20
_CHUNK = 1 << 20

#: The parent's ends of its children's lifelines. Take one out before it is closed.
lifelines: set[int] = set()


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    if sys.platform == "win32":

        def kill_all(self) -> None: ...

        def count_running(self) -> int: ...


class Child:
    """Made by `call`, `fork`, `python` or `tool`. It owns the descriptors that it is given."""

    def __init__(
        self,
        process: Process,
        *,
        messages: int | None = None,
        output: int | None = None,
        stdout: int | None = None,
        requests: int | None = None,
        lifeline: int | None = None,
    ) -> None:
        self._process, self._parent = process, os.getpid()
        owned = messages, output, stdout, requests, lifeline
        self._descriptors = [fd for fd in owned if fd is not None]
        self.stdout = bytearray()  # of a tool whose standard output is kept apart
        # Messages first, so that all output from before an answer is read with it.
        readers: list[tuple[int | None, Callable[[bytes], None]]] = [
            (messages, self._take_messages),
            (output, self._take_output),
            (stdout, self.stdout.extend),
        ]
        self._readers = {fd: take for fd, take in readers if fd is not None}
        self._unfinished = set(self._readers)
        self._parser = _messages.Reader()
        self._requests = requests
        self._request: dict[str, Any] | None = None
        self.started = False  # an interpreter is running opdock's code
        self.status: int | None = None  # the return code, once it has ended
        self._reset_call()

    def _reset_call(self) -> None:
        self._output = bytearray()
        self.reports: list[Any] = []  # what the function has passed to `report`
        self.answered = False  # the function has returned or raised
        self.result: Any = None
        self.error: str | None = None  # what it raised

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Have an interpreter call a function of its module. The arguments are JSON data."""
        self._reset_call()
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self._request = {"function": function.__name__, "arguments": arguments, "path": path}

    def wait(self, seconds: float) -> bool:
        """Wait until it answers or ends. Returns False if it does neither in time."""
        return bool(wait_for_any([self], time.monotonic() + seconds))

    def output(self, limit: int = _OUTPUT_LIMIT) -> str:
        """The end of what it wrote to its standard output and error."""
        return decode(bytes(self._output[-limit:]))

    def failure(self, waited: float) -> str | None:
        """Why there is no result, such as "exited with status 1". None if there is a result."""
        if self.answered:
            return self.error and f"raised {self.error}"
        if self.status is None:
            return f"gave no answer within {waited:g} s"
        return describe_exit(self.status)

    def dump_stack(self) -> None:
        """End a Python child that hangs, adding the place where it waits to its output."""
        if not self._poll():
            os.kill(self._process.pid, signal.SIGABRT)
            self.wait(2)

    def close(self, timeout: float = 2.0) -> None:
        """End its process group. One that is stuck in a driver is waited for only so long."""
        descriptors, self._descriptors = self._descriptors, []
        try:
            if descriptors and os.getpid() == self._parent:
                self._kill()
                give_up = time.monotonic() + timeout
                while self._is_running() and time.monotonic() < give_up:
                    time.sleep(0.0002)
        finally:
            lifelines.difference_update(descriptors)
            for descriptor in descriptors:
                os.close(descriptor)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_running(self) -> bool:
        if sys.platform == "win32" and self._process.count_running():
            return True  # its children count, since their open files could not be removed
        return self._process.poll() is None

    def _kill(self) -> None:
        if sys.platform == "win32":
            self._process.kill_all()
            return
        if self._process.poll() is None:  # a new fork may not have its own group yet
            with _signals.suppress(OSError):
                os.kill(self._process.pid, signal.SIGKILL)
        if hasattr(os, "killpg"):
            with _signals.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _poll(self) -> bool:
        # Get the status first: if the child has ended, the reads below then get all that it wrote.
        self.status = self._process.poll()
        for descriptor, take in self._readers.items():
            with contextlib.suppress(BlockingIOError):
                while len(data := os.read(descriptor, _CHUNK)) == _CHUNK:
                    take(data)
                take(data)
                if not data:
                    self._unfinished.discard(descriptor)
        # Only an interpreter that has started reads; a write to any other could block for ever.
        if self._request and self._requests and self.started and self.status is None:
            request, self._request = self._request, None
            with _signals.suppress(OSError):  # it has just ended; Windows gives EINVAL for that
                _messages.send(self._requests, request)
        return self.answered or self.status is not None

    def _take_messages(self, data: bytes) -> None:
        for message in self._parser.feed(data):
            match message:
                case {"started": True}:
                    self.started = True
                case {"report": value}:
                    self.reports.append(value)
                case {"result": value}:
                    self.answered, self.result = True, value
                case {"error": str(error)}:
                    self.answered, self.error = True, error

    def _take_output(self, data: bytes) -> None:
        self._output += data
        del self._output[:-_OUTPUT_LIMIT]


def wait_for_any(children: Collection[Child], deadline: float) -> list[Child]:
    """Those that have answered or ended; none if `time.monotonic()` reaches `deadline` first."""
    while True:
        is_late = time.monotonic() >= deadline
        if (done := [child for child in children if child._poll()]) or is_late:
            return done
        _sleep_until_readable(children)


def _sleep_until_readable(children: Collection[Child]) -> None:
    if not hasattr(select, "poll"):
        time.sleep(0.005)
        return
    poller = select.poll()
    for child in children:
        for descriptor in child._unfinished:
            poller.register(descriptor, select.POLLIN)
    # A grandchild may hold the pipes open, so wake now and then. Closed pipes mean an exit is near.
    poller.poll(20 if all(child._unfinished for child in children) else 1)
