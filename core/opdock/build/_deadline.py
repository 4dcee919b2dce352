"""The time that one op's or extension's build may take, waiting for another process included."""

import threading
import time
from concurrent.futures import CancelledError

from opdock import _settings
from opdock.errors import BuildError

#: The defaults, in seconds. An op builds in about one, and some well-known extensions in hours.
FOR_AN_OP = 30 * 60
FOR_AN_EXTENSION = 6 * 3600


class Deadline:
    def __init__(self, title: str, default: int, cancelled: threading.Event | None = None) -> None:
        self._title, self._cancelled = title, cancelled
        self._seconds = _settings.build_timeout(default)
        self._end = time.monotonic() + self._seconds

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._end

    def check(self, activity: str) -> None:
        """Raise if the build must stop. `activity` is what it is doing, for the message."""
        if self._cancelled and self._cancelled.is_set():
            raise CancelledError
        if self.expired:
            raise BuildError(
                f"{self._title} was not built in time.",
                found=f"{activity} had not finished after {self._seconds:g} s",
                fix="see whether the compiler hangs, or raise OPDOCK_BUILD_TIMEOUT",
            )
