"""Drives `opdock run` as a user does: as a process, in a folder of its own."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time

#: Only a failing test waits this long.
DEADLINE = 120


def eventually(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


class Project:
    def __init__(self, folder, on="local"):
        self.folder, self.on = folder, on
        self.out = folder / "opdock-out"
        self.env = dict(os.environ)
        self.prefix = []
        self.started = []

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def git(self, *words, within="."):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        subprocess.run(
            ["git", *identity, *words], cwd=self.folder / within, check=True, capture_output=True
        )

    def start(self, *words, stdout=subprocess.PIPE):
        process = subprocess.Popen(
            [*self.prefix, sys.executable, "-m", "opdock", "run", "--on", self.on, *words],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            errors="surrogateescape",
            preexec_fn=_hear_signals,
        )
        self.started.append(process)
        return process

    def run(self, *words):
        return finish(self.start(*words))

    def close(self):
        for process in self.started:
            with process:
                process.kill()


def _hear_signals():
    """Tests that run in the background, or under nohup, would pass on "ignore"."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def finish(process):
    stdout, stderr = process.communicate(timeout=DEADLINE)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class Sleeper:
    """A command that prints "ready" and sleeps. A lock shows its life in any PID namespace."""

    def __init__(self, lock):
        self._lock = lock

    def command(self, setup="pass"):
        script = (
            f"import fcntl, os, signal, time; {setup}; lock = open({str(self._lock)!r}, 'w'); "
            f"fcntl.flock(lock, fcntl.LOCK_EX); print('ready'); time.sleep({3 * DEADLINE})"
        )
        return shlex.join(["python", "-c", script])

    def alive(self):
        with self._lock.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def install(site, name, entry_points, modules):
    """Lay out a distribution as pip would."""
    info = site / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)
    for module, source in modules.items():
        (site / f"{module}.py").write_text(source)
