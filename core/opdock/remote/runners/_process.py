"""The job's program as a child process. Ray sends this module by value: import no opdock."""

import subprocess
import sys
import threading
from collections.abc import Mapping


class Process:
    def __init__(self, program: str, env: Mapping[str, str]) -> None:
        # The program must outlive us to end the job's processes, so it gets a session of its own,
        # and a shell for a parent: Ray kills the children of a worker that exits.
        command, flags = [sys.executable, program], 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW  # a console of its own, which our Ctrl-C misses
        else:
            command = ["/bin/sh", "-c", '"$@"; exit', "opdock", *command]
        self._child = subprocess.Popen(
            command,
            creationflags=flags,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )

    def read(self) -> bytes:
        assert self._child.stdout
        return self._child.stdout.read(2**20) or b""

    def stop(self) -> None:
        assert self._child.stdin
        self._child.stdin.close()

    def close(self) -> None:
        assert self._child.stdout
        self.stop()
        self._child.stdout.close()
        try:
            self._child.wait(timeout=1)
        except subprocess.TimeoutExpired:  # it is still ending the job, and will finish alone
            threading.Thread(target=self._child.wait, daemon=True).start()
