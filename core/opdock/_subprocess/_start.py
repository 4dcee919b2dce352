"""Starts children. Each function raises OSError where its kind of child cannot be made."""

import contextlib
import os
import select
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opdock import _signals
from opdock._subprocess import _in_child
from opdock._subprocess._child import Child, lifelines

if sys.platform == "linux":
    import fcntl  # here, since a new child may have no descriptor to import it with

_OPDOCK_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_FLAGS = {
    "isolated": "-I",
    "ignore_environment": "-E",
    "no_user_site": "-s",
    "no_site": "-S",
    "dont_write_bytecode": "-B",
}
# `-c` puts the working folder first on sys.path, so that goes before anything is imported.
_BOOTSTRAP = f"""\
import sys
sys.path[:] = sys.argv[2:]
from {_in_child.__name__} import serve
serve(sys.argv[1])
"""


def can_fork() -> bool:
    """Apple's libraries abort in a fork, so there only a program with no interpreter forks."""
    return hasattr(os, "fork") and (sys.platform != "darwin" or hasattr(sys, "frozen"))


def call(function: Callable[..., Any], *arguments: Any, close_fds: bool = False) -> Child:
    """Call a module's function on JSON data: in a fork, or where there is none, an interpreter."""
    if can_fork():
        return fork(function, *arguments, close_fds=close_fds)
    child = python(function.__module__)
    child.call(function, *arguments)
    return child


def fork(function: Callable[..., Any], *arguments: Any, close_fds: bool = False) -> Child:
    """Call `function` in a copy of this process. Two free descriptors are enough."""
    if not can_fork():
        raise OSError("this system cannot fork")
    # Python and some libraries warn that forking with threads can deadlock. We have a deadline.
    # Unlike `catch_warnings`, a filter for this one module is safe beside other threads.
    warnings.filterwarnings("ignore", module=__name__)
    with _Pipes() as pipes:
        messages = pipes.from_child("messages")
        output = lifeline = None
        with _signals.suppress(OSError):
            lifeline = pipes.lifeline()
            output = pipes.from_child("output")
        with _signals_blocked() as mask:  # the program's handlers must never run in the child
            try:
                pid = os.fork()
            except RuntimeError as error:  # in a subinterpreter, or at exit
                _signals.reraise_if_from_handler(error)
                raise OSError(str(error)) from error
            if pid == 0:
                try:
                    os.setsid()
                    _end_with_parent(lifeline, os.getpid())
                    # Two threads' forks would otherwise keep each other's lifeline open.
                    for descriptor in {*pipes.ours.values(), *lifelines}:
                        os.closerange(descriptor, descriptor + 1)  # the program may have closed it
                    lifelines.clear()
                    _in_child.enter_fork(messages, output, mask)
                    if close_fds:
                        _in_child.close_inherited(keep=lifeline)
                    _in_child.answer(function, arguments)
                    # The lifeline ends with this process, and the parent may yet be killed.
                    os.killpg(os.getpid(), signal.SIGKILL)
                finally:
                    os._exit(1)  # runs no exit handlers, and waits for no threads
            return pipes.hand_over(_Fork(pid))


def python(module: str) -> Child:
    """Start an interpreter that can import what this one can, for `Child.call`."""
    # Elsewhere `sys.executable` is the program itself, or a server that embeds Python.
    name = os.path.basename(sys.executable or "").lower()
    if getattr(sys, "frozen", False) or not ("python" in name or "pypy" in name):
        raise OSError("there is no Python interpreter to start")
    here = ""
    with _signals.suppress(OSError):
        here = os.getcwd()
    path = [entry for entry in sys.path if isinstance(entry, str) and entry not in ("", ".", here)]
    flags = [flag for field, flag in _FLAGS.items() if getattr(sys.flags, field)]
    command = [sys.executable, *flags, "-u", "-W", "ignore", "-c", _BOOTSTRAP, module]
    with _Pipes() as pipes:
        streams = pipes.to_child("requests"), *map(pipes.from_child, ("messages", "output"))
        variables = {**os.environ, _in_child.IN_PROBE: "1"}
        return _spawn([*command, *path, _OPDOCK_HOME], variables, streams, pipes)


def tool(
    command: Sequence[str],
    variables: Mapping[str, str],
    stdout_apart: bool = False,
    *,
    stdin: int | None = None,
    cwd: os.PathLike[str] | None = None,
) -> Child:
    """Start a program with these environment variables. By default it has no input."""
    import subprocess

    with _Pipes() as pipes:
        output = pipes.from_child("output")
        stdout = pipes.from_child("stdout") if stdout_apart else output
        streams = subprocess.DEVNULL if stdin is None else stdin, stdout, output
        return _spawn(command, variables, streams, pipes, cwd)


def _spawn(
    command: Sequence[str],
    variables: Mapping[str, str],
    streams: Sequence[int],
    pipes: "_Pipes",
    cwd: os.PathLike[str] | None = None,
) -> Child:
    import subprocess  # slow to import, and the helper interpreter never needs it

    options: dict[str, Any] = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
    options.update(cwd=cwd, env=variables)
    if sys.platform == "win32":
        from opdock._subprocess._job_object import JobProcess

        # A hidden console of its own: it misses the program's Ctrl-C, and opens no window.
        hidden = subprocess.CREATE_NO_WINDOW
        return pipes.hand_over(JobProcess(command, creationflags=hidden, **options))
    lifeline = pipes.lifeline()
    kept = [] if lifeline is None else [lifeline]
    process = subprocess.Popen(command, pass_fds=kept, start_new_session=True, **options)
    _end_with_parent(lifeline, process.pid)  # sooner would need `preexec_fn`, which can deadlock
    return pipes.hand_over(process)


def _end_with_parent(lifeline: int | None, group: int) -> None:
    """Have Linux kill the group when this pipe's writer closes, however the parent ends."""
    if lifeline is not None:
        with _signals.suppress(OSError):  # some sandboxes lack this
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[set[int | signal.Signals]]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Fork:
    """The part of `subprocess.Popen` that a `Child` uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            try:
                ended, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # the program ignores SIGCHLD, or has reaped it
                ended, status = self.pid, 0
            self._status = os.waitstatus_to_exitcode(status) if ended else None
        return self._status


class _Pipes:
    """A new child's pipes. Each method keeps the parent's end, and returns the child's."""

    def __init__(self) -> None:
        self.ours: dict[str, int] = {}
        self._theirs: list[int] = []
        self._child: Child | None = None

    def from_child(self, name: str) -> int:
        if hasattr(select, "poll"):
            reader, writer = _pipe()
            os.set_blocking(reader, False)
        else:
            reader, writer = _shared_file()
        return self._keep(name, reader, writer)

    def to_child(self, name: str) -> int:
        reader, writer = _pipe()
        return self._keep(name, writer, reader)

    def lifeline(self) -> int | None:
        """A pipe that only closes: when the parent ends, `_end_with_parent` kills the child."""
        if sys.platform != "linux":
            return None
        reader = self.to_child("lifeline")
        lifelines.add(self.ours["lifeline"])
        return reader

    def _keep(self, name: str, ours: int, theirs: int) -> int:
        self.ours[name] = ours
        self._theirs.append(theirs)
        return theirs

    def hand_over(self, process: Any) -> Child:
        self._child, self.ours = Child(process, **self.ours), {}
        return self._child

    def __enter__(self) -> "_Pipes":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error and self._child:  # a blocked signal has arrived, and its handler has raised
            self._child.close()
        lifelines.difference_update(self.ours.values())
        for descriptor in (*self.ours.values(), *self._theirs):
            os.close(descriptor)


def _pipe() -> tuple[int, int]:
    """A pipe whose descriptors are above 2, even if the standard streams are closed."""
    ends = os.pipe()
    if min(ends) > 2:
        return ends
    try:
        return _pipe()
    finally:
        for descriptor in ends:
            os.close(descriptor)


def _shared_file() -> tuple[int, int]:
    """Stands in for a pipe on Windows, where reading an empty one would block."""
    import tempfile

    flags = getattr(os, "O_TEMPORARY", 0) | getattr(os, "O_BINARY", 0)
    with tempfile.NamedTemporaryFile() as file:
        return os.open(file.name, flags | os.O_RDONLY), os.open(file.name, flags | os.O_WRONLY)
