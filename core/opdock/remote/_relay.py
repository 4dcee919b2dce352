"""Follows a started job to its end. An interrupt stops the job, and its files still come back."""

import base64
import codecs
import contextlib
import json
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from opdock import _signals
from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.remote._console import note, show
from opdock.remote._download import Downloader
from opdock.remote._runner import Connection
from opdock.remote._worker.channel import MARK

#: A worker that is silent for this long past its time limit is gone.
MAX_SILENCE_SECONDS = 120.0


@contextlib.contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """Treat Ctrl-C, `kill` and a closed terminal alike."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) not in (None, signal.SIG_IGN):  # as under nohup
                previous[number] = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Relay:
    def __init__(self, connection: Connection, downloader: Downloader, timeout: float) -> None:
        self._connection, self._downloader, self._timeout = connection, downloader, timeout
        self._chunks: queue.Queue[bytes | Exception] = queue.Queue(maxsize=16)
        self._done = threading.Event()
        decoder = codecs.getincrementaldecoder("utf-8")  # a chunk may end inside a character
        self._decoders = {stream: decoder("replace") for stream in ("stdout", "stderr")}
        self._interrupted_at: float | None = None
        #: Why the job was stopped from this side. The caller raises it once the files are safe.
        self.interruption: BaseException | None = None

    def follow(self) -> dict[str, Any]:
        """Show the output and save the files. Return the worker's last message."""
        threading.Thread(target=self._read, daemon=True).start()
        try:
            with on_interrupt(self._interrupt):
                for line in self._lines():
                    foreign, mark, text = line.partition(MARK)
                    if foreign:  # a login banner, or the worker's own traceback
                        self._show("stderr", foreign + b"\n")
                    if mark and (last := self._handle(json.loads(text))):
                        return last
        finally:
            self._done.set()
            self._downloader.discard()
        raise self.interruption or _lost("the connection closed before the job ended")

    def _handle(self, message: dict[str, Any]) -> dict[str, Any] | None:
        match message["kind"]:
            case "stdout" | "stderr" as stream:
                self._show(stream, base64.b64decode(message["data"]))
            case "note":
                note(message["text"])
            case "file":
                self._downloader.begin(message["name"], message["executable"])
            case "content":
                self._downloader.write(base64.b64decode(message["data"]))
            case "complete":
                self._downloader.finish()
            case "refused":
                raise OpdockError(message["summary"], found=message["found"], fix=message["fix"])
            case "ended":
                return message
        return None

    def _show(self, stream: str, data: bytes) -> None:
        try:
            show(getattr(sys, stream), data, self._decoders[stream])
        except OSError as error:  # as under `| head`
            _signals.reraise_if_from_handler(error)
            self.interruption = self.interruption or error

    def _interrupt(self) -> None:
        if self._interrupted_at is None:
            self._interrupted_at, self.interruption = time.monotonic(), KeyboardInterrupt()
        elif time.monotonic() > self._interrupted_at + 0.5:  # a launcher may repeat one signal
            raise KeyboardInterrupt

    def _stop(self) -> None:
        try:
            self._connection.stop()
        except Exception as error:  # the job may have just ended, with its files on their way
            _signals.reraise_if_from_handler(error)
            note(f"could not ask the job to stop ({describe_exception(error)})")

    def _lines(self) -> Iterator[bytes]:
        rest, stopping = b"", False
        started = heard = time.monotonic()
        while True:
            if self.interruption and not stopping:
                stopping = True
                note("stopping the job and fetching its files; Ctrl-C leaves them behind")
                self._stop()
            try:
                chunk = self._chunks.get(timeout=0.1)
            except queue.Empty:
                if time.monotonic() > max(started + self._timeout, heard) + MAX_SILENCE_SECONDS:
                    raise _lost(
                        f"no answer for {MAX_SILENCE_SECONDS:g} s past the time limit"
                    ) from None
                continue
            if isinstance(chunk, Exception):
                raise _lost(describe_exception(chunk)) from chunk
            if not chunk:
                if MARK not in rest:  # else it is a message cut short
                    yield rest
                return
            *lines, rest = (rest + chunk).split(b"\n")
            yield from lines
            heard = time.monotonic()

    def _read(self) -> None:
        try:
            while not self._done.is_set() and (chunk := self._connection.read()):
                self._put(chunk)
            self._put(b"")
        except Exception as error:
            self._put(error)

    def _put(self, item: bytes | Exception) -> None:
        while not self._done.is_set():
            with contextlib.suppress(queue.Full):
                return self._chunks.put(item, timeout=0.1)
        return None


def _lost(found: str) -> OpdockError:
    return OpdockError(
        "the job was lost.", found=found, fix="check that its machine is up, and run it again"
    )
