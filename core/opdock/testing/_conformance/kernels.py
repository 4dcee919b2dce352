"""Runs an op's cases on the backend under test, whichever backend would serve its tensors."""

import re
import time
from typing import Any

import torch

from opdock import Accelerator, _signals, ops, registry
from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.ops import _first_use
from opdock.ops._definition import Kernel, definition
from opdock.ops._examples import Case
from opdock.ops._loading import own_kernel
from opdock.testing._cases import cases
from opdock.testing._conformance import capture
from opdock.testing._conformance.subject import Skip, Subject, require

_FORK_GRACE = 10.0  # seconds, on top of a multiple of what the same call took in the parent


def check(subject: Subject, op: str) -> str:
    accelerator = subject.accelerator()
    with registry.routed(subject.backend), _first_use.deferred():
        return "; ".join(_on(accelerator, op, device) for device in subject.torch_devices())


def _on(accelerator: Accelerator, op: str, device: torch.device) -> str:
    backend = accelerator.backend
    loaded = ops.load(op, device)
    require(
        loaded.native
        or not (loaded.name in backend.kernels or own_kernel(definition(op), backend)),
        f"{op} has a kernel that cannot be loaded.",
        found=loaded.reason,
        fix="see the cause above; it may lie in the sources, the recipe or the driver",
    )
    if not (work := list(cases(op, device, 1))):
        require(
            not loaded.native,
            f"{op} has a kernel, and nothing to check it on.",
            fix="give its opdock.Op examples",
        )
        raise Skip("it has no kernel here, and no examples")
    kernel = loaded.kernel
    spy = _KernelSpy(kernel, forks=device.type == "cpu")
    if loaded.native:
        loaded.kernel = spy
    try:
        wrong = [f"{_name_of(case)}: {fault}" for case in work if (fault := spy.fault_in(case))]
    finally:
        loaded.kernel = kernel
    require(
        not wrong,
        f"{op} is wrong in {len(wrong)} of {len(work)} cases on {device} ({loaded.origin}).",
        found="\n".join(wrong),
        fix="correct the kernel; a backend that gives none gets the reference"
        if loaded.native
        else "give the backend a kernel, since torch cannot run the reference on this device",
    )
    served = f"{op} on {device} ({loaded.origin})"
    if not loaded.native:
        return f"{served}: it has no kernel, and plain torch is right in {len(work)} cases"
    spy.check_side_effects(op)
    try:  # its inputs have options that the cases leave out
        _first_use.verify(definition(op), kernel, None, backend, device)
    except _first_use.KernelRejected as error:
        summary = f"{op} is wrong with some options, such as a skipped step or no weight."
        raise OpdockError(summary, found=error.found, fix="correct the kernel") from None
    missed = f"; these did not reach the kernel: {'; '.join(spy.missed)}" if spy.missed else ""
    return f"{served}: {len(work)} cases are right{missed}"


def _name_of(case: Case) -> str:
    """A built-in op's title starts with the sizes that are timed, and a check has its own."""
    return re.sub(r"^[\d,]+ x [\d,]+ ", "", case.title)


class _KernelSpy:
    """Stands in for a kernel, to prove that it ran, was silent, and runs again after a fork."""

    def __init__(self, kernel: Kernel, forks: bool) -> None:
        self._kernel, self._forks = kernel, forks
        self._calls = self._calls_before_case = 0
        self._said: list[str] = []
        self._in_fork = ""
        self.missed: list[str] = []  # the cases that only the reference served

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)  # a block's kernel carries its `backward`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        with capture.capture_output() as said:
            result = self._kernel(*args, **kwargs)
        self._said += said
        if result is NotImplemented:
            return result
        self._calls += 1
        if self._forks and self._calls == self._calls_before_case + 1 and not self._in_fork:

            def again() -> None:
                torch.set_num_threads(1)  # as a DataLoader's worker does
                # On Arm, torch's own products hang in a fork if they go through oneDNN.
                torch._C._set_mkldnn_enabled(False)
                with capture.capture_output():
                    self._kernel(*args, **kwargs)

            seconds = _FORK_GRACE + 20 * min(time.monotonic() - began, 2)
            self._in_fork = capture.failure_in_fork(again, seconds)
        return result

    def fault_in(self, case: Case) -> str:
        self._calls_before_case = self._calls
        try:
            case.check()
        except OpdockError as error:
            return " ".join((error.found or error.summary).split())
        except (Exception, SystemExit) as error:
            _signals.reraise_if_from_handler(error)
            return describe_exception(error)[:500]
        self.missed += [_name_of(case)] * (self._calls == self._calls_before_case)
        return ""

    def check_side_effects(self, op: str) -> None:
        require(
            self._calls,
            f"no case of {op} reached its kernel, so only the reference was checked.",
            fix="give it examples that its kernel takes, in one of its dtypes",
        )
        require(
            not self._said,
            f"the kernel of {op} is not silent.",
            found="\n".join(list(dict.fromkeys(self._said))[:3]),
            fix="use logging",
        )
        require(
            not self._in_fork,
            f"the kernel of {op} fails in a forked child, once it has run in the parent.",
            found=self._in_fork,
            fix="threads do not survive a fork: use torch's, or start yours anew in each process",
        )
