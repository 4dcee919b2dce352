"""Runs a question to a vendor library in a fork, since a mismatched one may end its process."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from opdock._text import decode, describe_exception, describe_exit
from opdock.errors import OpdockError

_TOOL_SECONDS = 20


class ChildFailed(OpdockError):
    """A tool, or a question put in a fork, gave no answer. The message says why."""


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """For hooks that run in a probe. The result must be JSON data."""
    if not hasattr(os, "fork"):
        raise ChildFailed("this system cannot fork")
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            try:
                answer = {"value": function(*arguments)}
            except Exception as error:
                is_plain = isinstance(error, ChildFailed | OSError)
                answer = {"error": str(error) if is_plain else describe_exception(error)}
            with open(writer, "w", encoding="ascii") as pipe:
                pipe.write(json.dumps(answer) + "\n")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answers:
        line = answers.readline()
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except ChildProcessError:  # SIGCHLD is ignored here, so the status is lost
        status = 0
    if not line:
        raise ChildFailed(f"loading it {describe_exit(status)}")
    answer = json.loads(line)
    if "error" in answer:
        raise ChildFailed(answer["error"])
    return answer["value"]


def library_version(paths: Sequence[str], read: Callable[[str], str]) -> str | None:
    """Apply `read`, in a fork, to the first of these libraries that answers."""
    for path in paths:
        try:
            return str(in_child(read, path))
        except ChildFailed:
            continue
    return None


def output_of(command: Sequence[str]) -> str:
    """All that a tool prints. Raises `ChildFailed` if it fails, hangs or cannot start."""
    import subprocess

    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "LC_ALL": "C"},
            timeout=_TOOL_SECONDS,
            check=False,
        )
    except OSError as error:
        raise ChildFailed(f"it cannot be started: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ChildFailed(f"it gave no answer in {_TOOL_SECONDS} s") from None
    text = decode(done.stdout)
    if done.returncode:
        lines = text.splitlines() or [""]
        first = next((line for line in lines if re.search("error|fatal", line, re.I)), lines[0])
        raise ChildFailed(f"it {describe_exit(done.returncode)}: {first[:400]}")
    return text
