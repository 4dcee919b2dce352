"""A probe: one hook call, or one detection, of one plugin, in a child that then exits."""

import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from opdock import _signals, _subprocess
from opdock._subprocess import Child
from opdock.registry._plugin import Plugin, PluginFault, import_target
from opdock.registry._serialize import serialize

OUTPUT_KEPT = 4000
_REAP_SECONDS = 0.2  # short: a driver can delay its process's exit, and start-up waits for it

_thread = threading.local()


class Question(NamedTuple):
    backend: str
    target: str
    hook: str | None  # None asks for `Plugin.detect`
    arguments: dict[str, Any]  # serialized


class Answer(NamedTuple):
    value: Any = None  # serialized
    fault: str | None = None
    output: str = ""


def answer_here(question: Question, load: Callable[[], Plugin] | None = None) -> Answer:
    """Answer in this process. `load` gives the plugin; by default it is imported."""
    outer, _thread.probe = getattr(_thread, "probe", None), sys._getframe()
    try:
        plugin = load() if load else Plugin(import_target(question.target))
        if question.hook is None:
            return Answer(plugin.detect(**question.arguments))
        return Answer(serialize(plugin.call(question.hook, question.arguments)))
    except PluginFault as fault:
        cause = fault.__cause__
        trace = "".join(traceback.format_exception(cause)) if cause else ""
        return Answer(None, str(fault), trace[-OUTPUT_KEPT:])
    finally:
        _thread.probe = outer


def is_inside_probe() -> bool:
    """Whether the caller is a plugin under probe, and not another thread or a signal handler."""
    frame = getattr(_thread, "probe", None)
    return _subprocess.IN_PROBE in os.environ or bool(frame and not _signals.has_interrupted(frame))


def load_in_child(target: str) -> Plugin:
    """Reports each stage before it runs, so that the parent can say where a crash happened."""
    _subprocess.report(f"importing {target}")
    return Plugin(import_target(target), _subprocess.report)


def describe_failure(child: Child, timeout: float, limit: str = "OPDOCK_PROBE_TIMEOUT") -> str:
    stage = child.reports[-1] if child.reports else "starting its probe"
    is_late = child.status is None and not child.answered
    return f"{stage} {child.failure(timeout)}" + (f" ({limit})" if is_late else "")


def run_probes(
    questions: Mapping[int, Question], timeout: float
) -> Generator[tuple[int, Answer], None, None]:
    """Probe in parallel, as far as children can be started. A question with none is left out."""
    waiting = deque(questions)
    running: dict[Child, tuple[int, float]] = {}
    with ExitStack() as everyone:
        while waiting or running:
            with _signals.suppress(OSError):
                while waiting:
                    child = _subprocess.call(_probe, *questions[waiting[0]], close_fds=True)
                    everyone.callback(child.close, _REAP_SECONDS)
                    running[child] = waiting.popleft(), time.monotonic() + timeout
            if not running:
                return
            oldest = next(iter(running))
            for child in _subprocess.wait_for_any(running, running[oldest][1]) or [oldest]:
                index, _ = running.pop(child)
                if child.reports or child.status is None:  # else it ended before it began
                    yield index, _answer_from(child, timeout)
                if waiting or not child.answered:
                    child.close(_REAP_SECONDS)


def _probe(*fields: Any) -> Answer:
    os.environ[_subprocess.IN_PROBE] = "1"
    question = Question(*fields)
    return answer_here(question, lambda: load_in_child(question.target))


def _answer_from(child: Child, timeout: float) -> Answer:
    output = child.output(OUTPUT_KEPT)
    match child.result:
        case [value, str() | None as fault, str(trace)]:
            return Answer(value, fault, f"{output}\n{trace}".strip())
    return Answer(None, describe_failure(child, timeout), output)


def run_probes_for_parent(questions: list[list[Any]], timeout: float) -> None:
    """The helper interpreter's whole job. It imports no plugin itself."""
    for each in run_probes({i: Question(*each) for i, each in enumerate(questions)}, timeout):
        _subprocess.report(each)
