"""Starts a command, and ends all that it started, even what left its process group."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    from .job_object import JobProcess

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """A process whose parent ends then stays among our descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


class ProcessTree:
    """A shell line in a session of its own, or on Windows a job object, and its descendants."""

    def __init__(self, wrapper: Sequence[str], line: str, **options: Any) -> None:
        if sys.platform == "win32":
            # With /s, cmd takes all between the outer quotes as it stands.
            shell = [*wrapper, os.environ.get("COMSPEC", "cmd.exe"), "/d", "/s", "/c"]
            command = f'{subprocess.list2cmdline(shell)} "{line}"'
            group = subprocess.CREATE_NEW_PROCESS_GROUP
            self.leader = JobProcess(command, creationflags=group, **options)
        else:
            words = [*wrapper, shutil.which("bash") or "/bin/sh", "-c", line]
            self.leader = subprocess.Popen(words, start_new_session=True, **options)

    def poll(self) -> int | None:
        """Give the leader's status. Reap adopted orphans too, or they would seem alive."""
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
                while (end := os.waitid(os.P_ALL, 0, peek)) and end.si_pid != self.leader.pid:
                    os.waitpid(end.si_pid, 0)
        return self.leader.poll()

    def interrupt(self) -> None:
        """Send SIGINT, on which profilers write their reports and launchers stop their ranks."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self.leader.interrupt()
            else:
                os.killpg(self.leader.pid, signal.SIGINT)

    def wait(self, seconds: float) -> bool:
        """Say whether all have ended within that time."""
        deadline = time.monotonic() + seconds
        while self._living():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def kill(self) -> None:
        deadline = time.monotonic() + 10  # a process that is stuck in a driver cannot be killed
        while (living := self._living()) and time.monotonic() < deadline:
            for pid in living:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if sys.platform == "win32":
                        self.leader.kill_all()
                    else:
                        os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)

    def _living(self) -> list[int]:
        self.poll()
        if sys.platform == "linux":
            return _descendants()
        if sys.platform == "win32":
            return [self.leader.pid] if self.leader.count_running() else []
        try:
            os.killpg(self.leader.pid, 0)
        except (ProcessLookupError, PermissionError):
            return []
        return [-self.leader.pid]


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    ended = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):  # it ended meanwhile
            state, parent = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            children.setdefault(int(parent), []).append(int(name))
            if state == b"Z":
                ended.add(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return [pid for pid in found[1:] if pid not in ended]
