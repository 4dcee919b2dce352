"""Runs inside a Python child: detaches from the program, calls a function, sends its result."""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opdock._subprocess import _messages
from opdock._text import describe_exception

#: Set in a probe's environment, so that a plugin which asks opdock cannot start probes for ever.
#: An interpreter has it while it starts too, since a `sitecustomize` module could ask.
IN_PROBE = "_OPDOCK_IN_PROBE"

_channel: int | None = None
_inherited: list[object] = []


def is_child() -> bool:
    """Whether this process is one of opdock's own, so that a crash here harms no program."""
    return _channel is not None


def report(value: Any) -> None:
    """Add JSON data to the parent's `Child.reports`, which keeps it even if this child crashes."""
    _send({"report": value})


def answer(function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    try:
        _send({"result": function(*arguments)})
    except BaseException as error:
        _send({"error": describe_exception(error)[:2000]})


def _send(message: dict[str, Any]) -> None:
    assert _channel is not None
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # foreign code may have replaced or closed it
            stream.flush()
    _messages.send(_channel, message)


def serve(module: str) -> None:
    """A new interpreter's main loop. Requests come on standard input, and answers go to output."""
    requests, parser = os.dup(0), _messages.Reader()
    _prepare(channel=os.dup(1), output=2)
    functions = importlib.import_module(module)
    del os.environ[IN_PROBE]
    _send({"started": True})
    while data := os.read(requests, 1 << 16):
        for request in parser.feed(data):
            sys.path[:] = request["path"]
            answer(getattr(functions, request["function"]), request["arguments"])


def enter_fork(channel: int, output: int | None, mask: Iterable[int]) -> None:
    """Cut a fork off from the program's handlers, finalizers, logs and unflushed output."""
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if logging := sys.modules.get("logging"):
        logging.disable()
    _inherited.extend((sys.stdout, sys.stderr))
    _prepare(channel, output)
    sys.stdout, sys.stderr = (
        open(stream, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for stream in (1, 2)
    )


def close_inherited(keep: int | None) -> None:
    """Close the parent's files, which may have used up nearly every descriptor."""
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor not in (0, 1, 2, _channel, keep):
                os.closerange(descriptor, descriptor + 1)  # ignores the listing's own, now closed


def _prepare(channel: int, output: int | None) -> None:
    global _channel
    _channel = channel
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    for stream in (1, 2):
        os.dup2(nowhere if output is None else output, stream)
    if nowhere > 2:
        os.close(nowhere)
    faulthandler.enable(2)
    if sys.platform == "win32":
        import msvcrt

        # A crash or a missing DLL would otherwise wait for somebody to close its dialog.
        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited SIG_IGN hides exit statuses
