"""Threads that exist only while there is work.

They are not daemons, so the interpreter and `multiprocessing` both finish the queue before they
exit. Unlike `ThreadPoolExecutor`, the pool still works after a fork and in an `atexit` handler.
"""

import threading
from collections import deque
from collections.abc import Callable

from opdock._log import warn

_IDLE_SECONDS = 0.1  # also the longest that an idle thread delays the exit


class Pool:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._tasks: deque[Callable[[], None]] = deque()
        self._has_work = threading.Condition()
        self._threads = self._idle = 0

    def submit(self, task: Callable[[], None], *, first: bool = False) -> None:
        """Queue a task, or run it now if there can be no thread."""
        with self._has_work:
            if len(self._tasks) >= self._idle and self._threads < self.limit:
                self._try_to_add_thread()
            if self._threads:
                (self._tasks.appendleft if first else self._tasks.append)(task)
                self._has_work.notify()
                return
        task()

    def _try_to_add_thread(self) -> None:
        if not threading.main_thread().is_alive():  # nothing would wait for a new thread
            return
        try:
            threading.Thread(target=self._work, name="opdock.io", daemon=False).start()
        except RuntimeError:  # the limit on threads is reached
            return
        self._threads += 1

    def _work(self) -> None:
        while task := self._next_task():
            try:
                task()
            except BaseException as error:  # futures let a callback's SystemExit through
                warn(f"a transfer's callback raised {error!r}")
            del task  # and with it the tensor, before this thread sleeps

    def _next_task(self) -> Callable[[], None] | None:
        with self._has_work:
            self._idle += 1
            self._has_work.wait_for(lambda: self._tasks, _IDLE_SECONDS)
            self._idle -= 1
            if self._tasks:
                return self._tasks.popleft()
            self._threads -= 1
            return None
