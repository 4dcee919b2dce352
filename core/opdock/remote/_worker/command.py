"""Runs one command until it ends, the time is up, or the user stops it."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .channel import Channel
from .processes import ProcessTree

TIMED_OUT, INTERRUPTED = 124, 130
GRACE = 5  # seconds


class CommandResult(NamedTuple):
    status: int
    timed_out: bool = False


class Shell(NamedTuple):
    channel: Channel
    folder: Path
    deadline: float
    terminal: bool

    def run(
        self, line: str, env: Mapping[str, str], wrapper: Sequence[str] = (), grace: float = GRACE
    ) -> CommandResult:
        """`grace` is how long an interrupted command gets to finish writing."""
        if self.channel.stopped:
            return CommandResult(INTERRUPTED)
        stdout, stderr = _terminal() if self.terminal else os.pipe(), os.pipe()
        processes = ProcessTree(
            wrapper,
            line,
            cwd=self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout[1],
            stderr=stderr[1],
        )
        forwarders = []
        for kind, (ours, theirs) in (("stdout", stdout), ("stderr", stderr)):
            os.close(theirs)
            forwarders.append(
                threading.Thread(target=self._forward, args=(kind, ours), daemon=True)
            )
            forwarders[-1].start()
        try:
            outcome = self._wait(processes)
            cut_short = processes.leader.returncode is None
            if cut_short:
                processes.interrupt()
            ended = processes.wait(grace if cut_short else 2)
        finally:
            processes.kill()
        for forwarder in forwarders:
            forwarder.join()
        if not ended:
            self.channel.note("killed the processes that were still running")
        return outcome

    def _wait(self, processes: ProcessTree) -> CommandResult:
        while (status := processes.poll()) is None:
            if self.channel.stopped:
                return CommandResult(INTERRUPTED)
            if time.monotonic() > self.deadline:
                return CommandResult(TIMED_OUT, timed_out=True)
            time.sleep(0.02)
        return CommandResult(status if status >= 0 else 128 - status)

    def _forward(self, kind: str, descriptor: int) -> None:
        with contextlib.suppress(OSError):  # a terminal ends with EIO
            while data := os.read(descriptor, 65536):
                self.channel.send_bytes(kind, data)
        os.close(descriptor)


def _terminal() -> tuple[int, int]:
    """C's stdio holds output back unless it writes to a terminal."""
    if sys.platform == "win32":
        return os.pipe()
    import tty

    try:
        ours, theirs = os.openpty()
    except OSError:  # a container may have none
        return os.pipe()
    tty.setraw(theirs)
    return ours, theirs
