"""Runs on a Ray node, which need not have opdock: it is sent by value, with `_process`."""

import tempfile

from opdock.remote.runners._process import Process


class OpdockJob:
    def start(self, program: bytes) -> None:
        descriptor, path = tempfile.mkstemp(prefix="opdock-send-", suffix=".pyz")
        with open(descriptor, "wb") as file:
            file.write(program)
        self._process = Process(path)

    def read(self) -> bytes:
        return self._process.read()

    def stop(self) -> None:
        self._process.stop()
