"""The helper interpreter. It forks a probe for each question and relays how each one ended.

It imports no plugin itself, and ends its whole process group when it is done or orphaned.
"""

import contextlib
import os
import resource
import select
import signal
import time
from collections.abc import Callable

from opdock.registry import _frames
from opdock.registry._probe import Answer, Question, answer_and_exit
from opdock.registry._transcript import Transcript

_POLL_MS = 20


class _Probe:
    def __init__(self, question: Question, path: list[str], foreign: list[int]) -> None:
        answers, answer_end = os.pipe()
        output, output_end = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            os.dup2(output_end, 1)
            os.dup2(output_end, 2)
            for descriptor in (*foreign, answers, output, output_end):
                os.close(descriptor)
            answer_and_exit(question, path, answer_end)
        os.close(answer_end)
        os.close(output_end)
        os.set_blocking(answers, False)
        os.set_blocking(output, False)
        self._transcript = Transcript()
        self.pipes: dict[int, Callable[[bytes], None]] = {
            answers: self._transcript.hear,
            output: self._transcript.overhear,
        }

    def poll(self, timeout: float, overdue: bool) -> Answer | None:
        # In this order, all that a dead probe wrote is read before it is judged.
        ended, status = os.waitpid(self._pid, os.WNOHANG)
        self._read()
        if not (ended or overdue or self._transcript.answer):
            return None
        if not ended:
            os.kill(self._pid, signal.SIGKILL)
        for descriptor in self.pipes:
            os.close(descriptor)
        return self._transcript.conclude(
            os.waitstatus_to_exitcode(status) if ended else None, timeout
        )

    def _read(self) -> None:
        for descriptor, listener in list(self.pipes.items()):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(descriptor, 1 << 20):
                    listener(data)
                else:
                    os.close(descriptor)
                    del self.pipes[descriptor]


def main(channel: int, parent: int) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited SIG_IGN hides exit statuses
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.set_inheritable(channel, False)
        _frames.send(channel, {"started": True})
        _serve(channel, parent)
        _reap()
    finally:
        os.killpg(0, signal.SIGKILL)


def _serve(channel: int, parent: int) -> None:
    reader = _frames.Reader()
    requests: list[dict[str, object]] = []
    while not requests:
        if os.getppid() != parent:
            return
        if _wait([channel]):
            data = os.read(channel, 1 << 16)
            if not data:
                return
            requests = reader.feed(data)
    match requests[0]:
        case {"questions": list(questions), "path": list(path), "timeout": float(timeout)}:
            probes: dict[int, _Probe] = {}
            for index, question in enumerate(questions):
                probes[index] = _Probe(Question(*question), path, [channel, *_pipes(probes)])
            _supervise(probes, channel, parent, timeout)


def _supervise(probes: dict[int, _Probe], channel: int, parent: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while probes and os.getppid() == parent:
        _wait(_pipes(probes))
        overdue = time.monotonic() > deadline
        for index, probe in list(probes.items()):
            if answer := probe.poll(timeout, overdue):
                del probes[index]
                _frames.send(channel, {"index": index, "answer": answer})


def _reap() -> None:
    """Leave no zombie where PID 1 reaps none, but never wait for a probe stuck in a driver."""
    give_up = time.monotonic() + 0.2
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < give_up:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.0005)


def _pipes(probes: dict[int, _Probe]) -> list[int]:
    return [descriptor for probe in probes.values() for descriptor in probe.pipes]


def _wait(descriptors: list[int]) -> bool:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(_POLL_MS))
