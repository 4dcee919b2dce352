"""Puts questions to plugins, side by side and outside this process where the system allows."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence

from opdock import _settings
from opdock._log import warn
from opdock._text import listing
from opdock.registry import _frames, _interpreter
from opdock.registry._probe import Answer, Question, answer_here

_SAY_WAITING_AFTER = 10.0
# The helper keeps the probes' deadline. This is for its own start, on a slow shared disk.
_HELPER_GRACE = 30.0


class _HelperNeverStarted(OSError):
    pass


class Helper:
    """One helper interpreter, for one round of questions."""

    def __init__(self) -> None:
        import fcntl

        self.channel, theirs = socket.socketpair()
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.channel)
            with theirs:  # moved above 2, for a parent that runs with its standard streams closed
                channel = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, 3)
            try:
                self._process = _interpreter.start(
                    "opdock.registry._helper",
                    [channel, os.getpid()],
                    pass_fds=[channel],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            finally:
                os.close(channel)
            undo.pop_all()

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self.channel.close()


@contextlib.contextmanager
def early_helper(is_wanted: bool) -> Iterator[Helper | None]:
    """Let a helper start while this process finds out what to ask it."""
    with contextlib.ExitStack() as stack:
        helper = None
        if is_wanted and hasattr(os, "fork"):
            with contextlib.suppress(OSError):
                helper = stack.enter_context(contextlib.closing(Helper()))
        yield helper


def ask_apart(questions: Sequence[Question], helper: Helper | None = None) -> list[Answer]:
    timeout = _settings.probe_timeout()
    try:
        if not hasattr(os, "fork"):
            from opdock.registry._spawn import ask_interpreters

            return ask_interpreters(questions, timeout)
        with contextlib.closing(helper or Helper()) as started:
            answers = _converse(started.channel, questions, timeout)
    except OSError:
        return [answer_here(question) for question in questions]
    if len(questions) == 1:
        return [answers.get(0, Answer(fault="it took down the process that ran its probe"))]
    # One plugin can kill the shared helper. Those left unanswered each get another, alone.
    return [answers.get(i) or ask_apart([question])[0] for i, question in enumerate(questions)]


def _converse(
    channel: socket.socket, questions: Sequence[Question], timeout: float
) -> dict[int, Answer]:
    channel.setblocking(True)  # whatever socket.setdefaulttimeout says
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    reader = _frames.Reader()
    answers: dict[int, Answer] = {}
    began = time.monotonic()
    started = said_waiting = False
    while (waited := time.monotonic() - began) < timeout + _HELPER_GRACE:
        if waited > _SAY_WAITING_AFTER and not said_waiting:
            said_waiting = True
            slow = listing(each.backend for i, each in enumerate(questions) if i not in answers)
            warn(f"still waiting for the probe of {slow}, for up to {timeout:g} s")
        if not poller.poll(200):
            if len(answers) == len(questions):
                break
            continue
        try:
            data = channel.recv(1 << 16)
        except ConnectionError:
            break
        if not data:
            break
        for message in reader.feed(data):
            if "started" in message:
                started = True
                path = _interpreter.search_path()
                request = {"questions": questions, "path": path, "timeout": timeout}
                _frames.send(channel.fileno(), request)
            else:
                answers[message["index"]] = Answer(*message["answer"])
    if not started:
        raise _HelperNeverStarted
    return answers
