"""Runs a recipe under ninja.

No user's text enters the ninja file. Each command is a script of quoted words, and ninja sees
only those scripts' numbers and the plain names of outputs.

ninja gives each step a process group whose id we never learn. So each script watches a
pipe of ours, and kills its own group when that closes: at the deadline, or because we have died.
Windows has no such shell. There the scripts are Python, and end with the job that holds ninja.
"""

import contextlib
import errno
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from opdock import _settings, _signals, _subprocess, host
from opdock._text import decode
from opdock.build._deadline import Deadline
from opdock.build._progress import Progress
from opdock.errors import BuildError
from opdock.hookspecs import Recipe

_MEMORY_FOR_A_JOB = 2 << 30
_LINES_SHOWN = 12
_NEARLY_FULL = 1 << 20
_SECONDS_TO_EXIT = 5
# The command's first word is always quoted, or a name like `a=b` would be read as an assignment.
# The last lines kill what the command left running, but not the script itself.
_SCRIPT = """\
(trap '' HUP TERM; read -r line <&3; kill -s KILL -- -$$) >/dev/null 2>&1 &
if ''{command} >.{n}.log 2>&1 3<&-; then : >.{n}.done; else echo $? >.{n}.status; fi
trap '' TERM
kill -s TERM -- -$$; kill -s KILL $!; wait
[ -e .{n}.done ]
"""
_WINDOWS_SCRIPT = """\
import pathlib, subprocess, sys
with open(".{n}.log", "wb") as log:
    try:
        status = subprocess.call({command!a}, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    except OSError as error:
        status = 127
        log.write(str(error).encode())
pathlib.Path(".{n}.status" if status else ".{n}.done").write_text(str(status))
sys.exit(bool(status))
"""


def job_count() -> int:
    by_memory = host.available_memory() // _MEMORY_FOR_A_JOB
    return _settings.max_jobs() or max(1, min(host.usable_cores(), by_memory))


def run(
    title: str, recipe: Recipe, work: Path, log: Path, progress: Progress, deadline: Deadline
) -> Path:
    """Return the artifact, in `work`. On failure, leave the compiler's whole output in `log`."""
    _write_files(recipe, work)
    with _start_ninja(work, len(recipe.steps)) as ninja:
        deadline.check(recipe.toolchain)
        while not ninja.wait(0.25):
            deadline.check(recipe.toolchain)
            progress.show("building", f", {_steps_done(work)} of {len(recipe.steps)} steps done")
    artifact = work / recipe.steps[-1].output
    # Not ninja's exit status, which reads as 0 in a program that ignores SIGCHLD.
    if _steps_done(work) == len(recipe.steps) and artifact.is_file():
        return artifact
    errors = "\n".join(line for line in ninja.output().splitlines() if line.startswith("ninja:"))
    raise _failure(title, recipe, work, log, errors or f"ninja {ninja.failure(0)}")


@contextlib.contextmanager
def _start_ninja(work: Path, steps: int) -> Iterator[_subprocess.Child]:
    """When the context is left, for whatever reason, ninja and every step have been ended."""
    command = [_find_ninja(), "-j", str(job_count())]
    # TMPDIR is not the folder's path, since nvcc hands its files' names to a shell.
    # Messages are in English, so that the first error and a full disk can be recognised.
    variables = {**os.environ, "NINJA_STATUS": "", "TMPDIR": ".", "LC_ALL": "C"}
    if os.name == "nt":
        with _subprocess.tool(command, variables, cwd=work) as ninja:
            yield ninja
        return
    # Steps do not inherit ninja's standard input, so the pipe reaches them as descriptor 3.
    command = ["/bin/sh", "-c", 'exec "$@" 3<&0', "sh", *command]
    reader, writer = os.pipe()
    with (
        open(reader, "rb"),
        open(writer, "wb", buffering=0) as pipe,
        _subprocess.tool(command, variables, stdin=reader, cwd=work) as ninja,
    ):
        try:
            yield ninja
        finally:
            pipe.write(b"\n" * steps)  # a fork of ours may hold the pipe open
            pipe.close()
            ninja.wait(_SECONDS_TO_EXIT)


def _find_ninja() -> str:
    """Prefer the package's own, which is not on PATH in an environment that is not activated."""
    with contextlib.suppress(ImportError):
        import ninja

        if packaged := shutil.which("ninja", path=ninja.BIN_DIR):
            return packaged
    if found := shutil.which("ninja"):
        return os.path.abspath(found)
    raise BuildError("nothing can be built.", found="ninja is missing", fix="pip install ninja")


def _write_files(recipe: Recipe, work: Path) -> None:
    if os.name == "nt" and hasattr(sys, "frozen"):
        raise BuildError(
            "a frozen program cannot build kernels on Windows.",
            found="its build steps need a Python interpreter",
            fix="ship a bundle with it, from `opdock build`",
        )
    python = f'"{sys.executable.replace("$", "$$")}" -I -S'  # no quote can be in a Windows path
    command = f"{python} .$n.py" if os.name == "nt" else "exec /bin/sh .$n.sh"
    lines = ["rule step", f"  command = {command}", "  description = step"]
    for n, step in enumerate(recipe.steps):
        if os.name == "nt":
            name, script = f".{n}.py", _WINDOWS_SCRIPT.format(command=list(step.command), n=n)
        else:
            name, script = f".{n}.sh", _SCRIPT.format(command=shlex.join(step.command), n=n)
        (work / name).write_bytes(os.fsencode(script))
        lines += [f"build {step.output}: step {' '.join(step.needs)}", f"  n = {n}"]
    (work / "build.ninja").write_bytes(os.fsencode("\n".join(lines) + "\n"))


def _steps_done(work: Path) -> int:
    return sum(name.endswith(".done") for name in os.listdir(work))


def _failure(title: str, recipe: Recipe, work: Path, log: Path, ninja_said: str) -> BuildError:
    if shutil.disk_usage(work).free < _NEARLY_FULL:  # then even the log may be cut short
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fspath(work))
    found = f"{recipe.toolchain} wrote no {recipe.steps[-1].output} ({ninja_said})"
    for n, step in enumerate(recipe.steps):
        if (work / f".{n}.status").exists():
            output = decode((work / f".{n}.log").read_bytes())
            if "No space left on device" in output or "Disk quota exceeded" in output:
                raise OSError(output.splitlines()[-1])
            status = decode((work / f".{n}.status").read_bytes())
            command = shlex.join(step.command)
            found = f"{recipe.toolchain} failed with status {status}"
            found += f":\n{first_errors(output)}" if output else ""
            found += f"\ncommand: {command}"
            with _signals.suppress(OSError):
                log.write_text(f"{command}\n{output}\n", "utf-8", "backslashreplace")
                found += f"\nlog: {log}"
            break
    return BuildError(
        f"{title} failed to build.",
        found=found,
        fix="correct what the compiler reports, or choose another; `opdock report` lists them",
    )


def transcript(recipe: Recipe, work: Path) -> str:
    """The commands that ran in `work`, each followed by what it printed."""
    lines = []
    for n, step in enumerate(recipe.steps):
        with _signals.suppress(OSError):
            lines += [shlex.join(step.command), decode((work / f".{n}.log").read_bytes())]
    return "\n".join(filter(None, lines))


def first_errors(output: str) -> str:
    """The output from its first error on, cut to what fits a screen."""
    lines = output.splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"\berror\b", line, re.I)), 0)
    shown = [line[:300] for line in lines[first : first + _LINES_SHOWN]]
    rest = len(lines) - first - len(shown)
    return "\n".join(shown + ([f"({rest} more lines)"] if rest else []))
