"""Runs one backend's checks in a worker process, which is replaced after a failure."""

import contextlib
import math
from collections.abc import Sequence

from opdock import registry
from opdock.testing._conformance import plan
from opdock.testing._conformance.outcome import Outcome, run_here
from opdock.testing._conformance.subject import Subject
from opdock.testing._conformance.worker import Worker

TIMEOUT = 300.0


class CheckRunner:
    def __init__(self, backend: str, use_device: bool, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        self._subject, self._timeout = Subject(backend, use_device), timeout
        if self._subject.backend.state == "disabled":
            raise self._subject.backend.error()
        self._is_isolated = not registry.is_registered(backend)
        self._worker: Worker | None = None

    def run(self, check: str) -> Outcome:
        if not self._is_isolated:
            return run_here(check, self._subject)
        if check in plan.IN_A_NEW_PROCESS:
            with contextlib.closing(self._new_worker()) as worker:
                return worker.run(check, self._timeout)
        worker = self._worker = self._worker or self._new_worker()
        is_reusable = False
        try:
            outcome = worker.run(check, self._timeout)
            # A wrong kernel may have corrupted memory or the device, and the next would be blamed.
            is_reusable = outcome.status != "failed"
            return outcome
        finally:
            if not is_reusable:
                self.close()

    def _new_worker(self) -> Worker:
        return Worker(self._subject.name, self._subject.use_device)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


def check_backend(
    name: str,
    ops: Sequence[str] | None = None,
    *,
    use_device: bool = True,
    timeout: float = TIMEOUT,
) -> list[Outcome]:
    """Make every check of a backend, going on after a failure, and list how each ended.

    Args:
        ops: the ops to check; by default, all.
        use_device: False leaves out what needs the device, and only compiles the kernels.
        timeout: the seconds that one check of an installed backend may take, with its builds.
    """
    checks = plan.check_names(ops)
    with contextlib.closing(CheckRunner(name, use_device, timeout)) as runner:
        return [runner.run(check) for check in checks]
