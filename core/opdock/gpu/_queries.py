"""Queries tools and vendor libraries in a child, since a mismatched library may crash."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from opdock import _settings, _signals, _subprocess
from opdock._text import describe_exception, describe_exit
from opdock.errors import OpdockError

_TOOL_SECONDS = 20


class ChildFailed(OpdockError):
    """A tool, or a function called in a child, failed. The message says why."""


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a child, from a hook that runs in a probe. Its result must be JSON data.

    Where there is no fork, the function and its arguments are pickled.
    """
    seconds = _settings.probe_timeout() / 2  # so that the probe outlives one that hangs
    if _subprocess.can_fork():
        child = _start(_subprocess.fork, _attempt, function, arguments)
    else:
        child = _start(_subprocess.call, _attempt_pickled, _pickled(function, arguments))
    with child:
        child.wait(seconds)
    if failure := child.failure(seconds):
        raise ChildFailed(f"loading it {failure}")
    if "error" in child.result:
        raise ChildFailed(child.result["error"])
    return child.result["value"]


def _attempt(function: Callable[..., Any], arguments: Sequence[Any]) -> dict[str, Any]:
    try:
        return {"value": function(*arguments)}
    except Exception as error:
        is_plain = isinstance(error, ChildFailed | OSError)
        return {"error": str(error) if is_plain else describe_exception(error)}


def _pickled(function: Callable[..., Any], arguments: Sequence[Any]) -> str:
    import pickle

    try:
        return pickle.dumps((function, arguments)).hex()
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise ChildFailed(
            f"this system has no fork, so {function!r} must be defined at the top of a module"
        ) from error


def _attempt_pickled(call: str) -> dict[str, Any]:
    import pickle

    os.environ[_subprocess.IN_PROBE] = "1"  # it imports the plugin again
    return _attempt(*pickle.loads(bytes.fromhex(call)))


def library_version(paths: Sequence[str], read: Callable[[str], str]) -> str | None:
    """Apply `read`, in a child, to the first of these libraries that answers."""
    for path in paths:
        try:
            return str(in_child(read, path))
        except ChildFailed:
            continue
    return None


def output_of(command: Sequence[str]) -> str:
    """All that a tool prints. Raises `ChildFailed` if it fails, hangs or cannot start."""
    with _start(_subprocess.tool, command, {**os.environ, "LC_ALL": "C"}) as child:
        child.wait(_TOOL_SECONDS)
    if child.status is None:
        raise ChildFailed(f"it gave no answer in {_TOOL_SECONDS} s")
    text = child.output()
    if child.status:
        lines = text.splitlines() or [""]
        first = next((line for line in lines if re.search("error|fatal", line, re.I)), lines[0])
        raise ChildFailed(f"it {describe_exit(child.status)}: {first[:400]}")
    return text


def _start(start: Callable[..., _subprocess.Child], *arguments: Any) -> _subprocess.Child:
    try:
        return start(*arguments)
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        raise ChildFailed(f"it cannot be started: {error.strerror or error}") from None
