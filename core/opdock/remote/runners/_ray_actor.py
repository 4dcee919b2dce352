"""Runs on a Ray node, which need not have opdock: it is sent by value, with `_process`."""

import os
import tempfile

from opdock.remote.runners._process import Process


class OpdockJob:
    def start(self, program: bytes, gpu_count: int) -> None:
        descriptor, path = tempfile.mkstemp(prefix="opdock-send-", suffix=".pyz")
        with open(descriptor, "wb") as file:
            file.write(program)
        # Ray hides other jobs' GPUs only from an actor that has some of its own.
        hidden = {} if gpu_count else {"CUDA_VISIBLE_DEVICES": ""}
        self._process = Process(path, {**os.environ, **hidden})

    def read(self) -> bytes:
        return self._process.read()

    def stop(self) -> None:
        self._process.stop()
