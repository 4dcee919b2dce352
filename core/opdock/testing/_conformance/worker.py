"""A process that runs checks, so that a kernel which crashes or hangs fails only its own."""

import dataclasses
import functools
from typing import Any

from opdock import _signals, _subprocess
from opdock.errors import OpdockError
from opdock.registry._output import summarize_output
from opdock.testing._conformance.outcome import Outcome, run_here
from opdock.testing._conformance.subject import Subject

_OUTPUT_KEPT = 1 << 16
_subject = functools.cache(Subject)


class Worker:
    def __init__(self, backend: str, use_device: bool) -> None:
        self._backend, self._use_device = backend, use_device
        try:
            self._child = _subprocess.python(__name__)
        except OSError as error:
            _signals.reraise_if_from_handler(error)
            raise OpdockError(
                "the checks of an installed backend need a process of their own.",
                found=str(error),
                fix="run them with an ordinary Python, or give the plugin to register_backend",
            ) from error

    def run(self, check: str, timeout: float) -> Outcome:
        self._child.call(_run_check, self._backend, self._use_device, check)
        hangs = not self._child.wait(timeout)
        failure = self._child.failure(timeout)
        if failure is None:
            return Outcome(**self._child.result)
        if hangs:
            self._child.dump_stack()
        return Outcome(
            check=check,
            status="failed",
            summary=f"the process that ran this check {failure}.",
            found=summarize_output(self._child.output(_OUTPUT_KEPT)),
            fix="look for an endless wait, or allow a longer timeout"
            if hangs
            else "look for a bad pointer, an abort or an exit in what this check runs",
        )

    def close(self) -> None:
        self._child.close()


def _run_check(backend: str, use_device: bool, check: str) -> dict[str, Any]:
    return dataclasses.asdict(run_here(check, _subject(backend, use_device)))
