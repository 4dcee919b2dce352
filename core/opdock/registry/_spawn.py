"""Probing where there is no fork: an interpreter for each plugin, answering through a file."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opdock.registry import _interpreter
from opdock.registry._probe import Answer, Question, answer_and_exit
from opdock.registry._transcript import Transcript


def ask_interpreters(questions: Sequence[Question], timeout: float) -> list[Answer]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        probes = []
        for index, question in enumerate(questions):
            answers, output = folder / f"{index}.answers", folder / f"{index}.output"
            answers.touch()
            arguments = [question, _interpreter.search_path(), str(answers)]
            with output.open("wb") as sink:
                process = _interpreter.start(__name__, arguments, stdout=sink, stderr=sink)
            stack.enter_context(process)
            stack.callback(process.kill)
            probes.append((process, answers, output))
        deadline = time.monotonic() + timeout
        return [_collect(*probe, deadline, timeout) for probe in probes]


def _collect(
    process: "subprocess.Popen[bytes]", answers: Path, output: Path, deadline: float, timeout: float
) -> Answer:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0.0, deadline - time.monotonic()))
    status = process.poll()
    process.kill()
    transcript = Transcript()
    transcript.hear(answers.read_bytes())
    transcript.overhear(output.read_bytes())
    return transcript.conclude(status, timeout)


def main(question: list[Any], path: list[str], answers: str) -> None:
    answer_and_exit(Question(*question), path, os.open(answers, os.O_WRONLY))
