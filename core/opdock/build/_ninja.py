"""Runs a recipe under ninja.

No user's text enters the ninja file. Each command is a script of quoted words, and ninja sees
only those scripts' numbers and the plain names of outputs.
"""

import contextlib
import errno
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from opdock import _settings, host
from opdock._text import decode, describe_exit
from opdock.build._progress import Progress
from opdock.errors import BuildError
from opdock.hookspecs import Recipe

_MEMORY_FOR_A_JOB = 2 << 30
_LINES_SHOWN = 12
_NEARLY_FULL = 1 << 20


def job_count() -> int:
    by_memory = host.available_memory() // _MEMORY_FOR_A_JOB
    return _settings.max_jobs() or max(1, min(host.usable_cores(), by_memory))


def run(title: str, recipe: Recipe, work: Path, log: Path, progress: Progress) -> Path:
    """Return the artifact, in `work`. On failure, leave the compiler's whole output in `log`."""
    _write_files(recipe, work)
    with subprocess.Popen(
        [_find_ninja(), "-j", str(job_count())],
        cwd=work,
        # TMPDIR is not the folder's path, since nvcc hands its temporary files' names to a shell.
        # Messages are in English, so that the first error and a full disk can be recognised.
        env={**os.environ, "NINJA_STATUS": "", "TMPDIR": ".", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as ninja:
        try:
            said = _follow(ninja, recipe, work, progress)
        except BaseException:
            ninja.send_signal(signal.SIGINT)  # ninja passes this on to its compilers
            raise
    artifact = work / recipe.steps[-1].output
    # Not ninja's exit status, which reads as 0 in a program that ignores SIGCHLD.
    if _steps_done(work) == len(recipe.steps) and artifact.is_file():
        return artifact
    raise _failure(title, recipe, work, log, said or f"ninja {describe_exit(ninja.returncode)}")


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
    lines = ["rule step", "  command = /bin/sh .$n.sh", "  description = step"]
    for n, step in enumerate(recipe.steps):
        # The first word is always quoted, or a name like `a=b` would be read as an assignment.
        command = "''" + shlex.join(step.command)
        script = f"{command} >.{n}.log 2>&1 || {{ echo $? >.{n}.status; exit 1; }}\n: >.{n}.done\n"
        (work / f".{n}.sh").write_bytes(os.fsencode(script))
        lines += [f"build {step.output}: step {' '.join(step.needs)}", f"  n = {n}"]
    (work / "build.ninja").write_text("\n".join(lines) + "\n", encoding="ascii")


def _follow(
    ninja: "subprocess.Popen[bytes]", recipe: Recipe, work: Path, progress: Progress
) -> str:
    assert ninja.stdout is not None
    poller = select.poll()
    poller.register(ninja.stdout, select.POLLIN)
    said = b""
    while ninja.poll() is None:
        if not poller.poll(250):
            progress.show("building", f", {_steps_done(work)} of {len(recipe.steps)} steps done")
        elif data := os.read(ninja.stdout.fileno(), 1 << 16):
            said += data
        else:
            break
    return "\n".join(line for line in decode(said).splitlines() if line.startswith("ninja:"))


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
            with contextlib.suppress(OSError):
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
        with contextlib.suppress(OSError):
            lines += [shlex.join(step.command), decode((work / f".{n}.log").read_bytes())]
    return "\n".join(filter(None, lines))


def first_errors(output: str) -> str:
    """The output from its first error on, cut to what fits a screen."""
    lines = output.splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"\berror\b", line, re.I)), 0)
    shown = [line[:300] for line in lines[first : first + _LINES_SHOWN]]
    rest = len(lines) - first - len(shown)
    return "\n".join(shown + ([f"({rest} more lines)"] if rest else []))
