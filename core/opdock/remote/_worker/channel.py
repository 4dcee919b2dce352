"""The connection to the user. It sends lines of JSON after MARK, and stops at the end of input."""

import base64
import contextlib
import json
import os
import signal
import threading

MARK = b"@opdock "


class Channel:
    def __init__(self) -> None:
        self.stopped = False  # no Event: a signal handler must take no lock
        self._lock = threading.Lock()
        # A handler also gives our children the default action where we inherited "ignore".
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._stop)
        threading.Thread(target=self._watch_input, daemon=True).start()

    def send(self, kind: str, **fields: object) -> None:
        line = MARK + json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with self._lock:
            try:
                while line:
                    line = line[os.write(1, line) :]
            except OSError:  # the user is gone
                self._stop()

    def send_bytes(self, kind: str, data: bytes) -> None:
        self.send(kind, data=base64.b64encode(data).decode())

    def note(self, text: str) -> None:
        self.send("note", text=text)

    def _watch_input(self) -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        self._stop()

    def _stop(self, *_: object) -> None:
        self.stopped = True
