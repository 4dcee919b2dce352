"""The inside of a probe: one question to one plugin, in a process that then ends."""

import contextlib
import faulthandler
import io
import os
import sys
import traceback
from typing import Any, NamedTuple, NoReturn

from opdock.registry import _frames
from opdock.registry._plain import flatten
from opdock.registry._plugin import Announce, Fault, Plugin, import_target

#: Set in a probe's environment, so that a plugin which asks opdock cannot start probes for ever.
MARKER = "_OPDOCK_IN_PROBE"


class Question(NamedTuple):
    backend: str
    target: str
    hook: str | None  # None asks for `Plugin.survey`
    arguments: dict[str, Any]  # flattened


class Answer(NamedTuple):
    value: Any = None  # flattened
    fault: str | None = None
    output: str = ""


def put(question: Question, plugin: Plugin) -> Any:
    if question.hook is None:
        return plugin.survey(**question.arguments)
    return flatten(plugin.call(question.hook, question.arguments))


def answer_here(question: Question, announce: Announce = lambda stage: None) -> Answer:
    try:
        announce(f"importing {question.target}")
        return Answer(put(question, Plugin(import_target(question.target), announce)))
    except Fault as fault:
        cause = fault.__cause__
        return Answer(None, str(fault), "".join(traceback.format_exception(cause)) if cause else "")


def answer_and_exit(question: Question, path: list[str], channel: int) -> NoReturn:
    """Answer on `channel`. Each stage is announced first, so that a crash can be placed."""
    try:
        faulthandler.enable(2)
        sys.path[:] = path
        # The user's process may import this plugin too, where a print would spoil its output.
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as stdout:
            answer = answer_here(question, lambda stage: _frames.send(channel, {"stage": stage}))
            stdout.seek(0)
            printed = stdout.buffer.read(200).decode(errors="replace").strip()
        if printed and not answer.fault:
            answer = Answer(fault=f"it printed {printed!r}; a plugin must use logging instead")
        _frames.send(channel, {"answer": answer})
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # runs none of the plugin's exit handlers, and waits for none of its threads
