import functools
import traceback
from dataclasses import dataclass
from typing import Literal

from opdock.errors import OpdockError
from opdock.testing._conformance import plan
from opdock.testing._conformance.subject import Skip, Subject, last_lines


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one check ended."""

    check: str  # "silence", "hook:opdock_detect", "capability:bf16", "op:adam"
    status: Literal["passed", "failed", "skipped"]
    summary: str  # what was seen, what is wrong, or why it cannot be checked here
    found: str = ""
    fix: str = ""

    def __str__(self) -> str:
        return str(OpdockError(self.summary, found=self.found, fix=self.fix))


def run_here(check: str, subject: Subject) -> Outcome:
    outcome = functools.partial(Outcome, check=check)
    try:
        return outcome(status="passed", summary=plan.run(check, subject))
    except Skip as skip:
        return outcome(status="skipped", summary=str(skip))
    except OpdockError as error:
        fix = error.fix or "mend the cause above"
        return outcome(status="failed", summary=error.summary, found=error.found, fix=fix)
    except (Exception, SystemExit):
        return outcome(
            status="failed",
            summary="the check could not be finished.",
            found=last_lines(traceback.format_exc()),
            fix="mend the cause above",
        )
