"""Runs probes with the best isolation that this process can get.

First a helper interpreter, which forks the probes. Then children of this process: forks, or
interpreters where there is no fork. Last, and with a warning, this process itself.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from opdock import _process, _settings, _signals, _subprocess
from opdock._log import warn, warn_once
from opdock._subprocess import Child
from opdock._text import listing
from opdock.registry import _probe
from opdock.registry._probe import Answer, Question

SAY_WAITING_AFTER = 10.0
# The helper enforces the probes' deadline. This is extra time for it to start, on a slow disk.
_HELPER_GRACE = 30.0


@contextlib.contextmanager
def start_helper(is_wanted: bool = True) -> Iterator[Child | None]:
    """Start the helper early, to overlap with finding the plugins. None if it cannot start."""
    helper = None
    if is_wanted and _subprocess.can_fork():
        with _signals.suppress(OSError):
            helper = _subprocess.python(_probe.__name__)
    with helper or contextlib.nullcontext():
        yield helper


def ask_isolated(questions: Sequence[Question], helper: Child | None = None) -> list[Answer]:
    timeout = _settings.probe_timeout()
    with start_helper(helper is None) as new:
        helper = helper or new
        answers = _ask_helper(helper, questions, timeout) if helper else {}
    rest = {i: question for i, question in enumerate(questions) if i not in answers}
    with contextlib.closing(_probe.run_probes(rest, timeout)) as probes:
        for i, answer in probes:
            answers[i] = _probe.answer_here(rest[i]) if _may_be_caused_by_fork(answer) else answer
    for i in sorted(rest.keys() - answers.keys()):
        warn_unguarded(rest[i].target)
        answers[i] = _probe.answer_here(rest[i])
    return [answers[i] for i in range(len(questions))]


def warn_unguarded(target: str) -> None:
    fix = "raise the limits on processes and open files"
    if hasattr(sys, "frozen") and not _subprocess.can_fork():
        fix = "run it with an ordinary Python"
    warn_once(
        f"no child process can be started, so {target} runs unguarded, and a crash in it would "
        f"end this program; {fix}, or name its backend in OPDOCK_DISABLE"
    )


def _ask_helper(helper: Child, questions: Sequence[Question], timeout: float) -> dict[int, Answer]:
    helper.call(_probe.run_probes_for_parent, questions, timeout)
    if not helper.wait(SAY_WAITING_AFTER):
        done = dict(helper.reports)
        slow = listing(each.backend for i, each in enumerate(questions) if i not in done)
        warn(f"still waiting for the probe of {slow}, for up to {timeout:g} s")
        if not helper.wait(_HELPER_GRACE - SAY_WAITING_AFTER) and helper.started:
            helper.wait(timeout)
    answers = {i: Answer(*answer) for i, answer in helper.reports}
    helper.close()
    if helper.answered or not helper.started:
        return answers
    if len(questions) == 1:
        return answers or {0: Answer(fault="it took down the process that ran its probe")}
    # One plugin can kill the shared helper. Those left unanswered each get another, alone.
    return {i: answers.get(i) or ask_isolated([each])[0] for i, each in enumerate(questions)}


def _may_be_caused_by_fork(answer: Answer) -> bool:
    """Whether a `Broken` answer may only mean that a driver, started here, refuses a fork.

    Such a driver has a thread here. The plugin has survived a child, so it is safe to ask it here.
    """
    match answer.value:
        case {"detection": {"__type__": "Broken"}}:
            return _subprocess.can_fork() and len(_process.thread_ids() or ()) > 1
    return False
