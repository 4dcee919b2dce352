"""Unpack, check, compile, run, and send the files back whatever happened."""

import contextlib
import json
import os
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

from . import libraries, profilers
from .channel import Channel
from .command import GRACE, Shell
from .file_sender import FileSender
from .processes import adopt_orphans
from .spec import JobRefused, JobSpec

_PROFILER_GRACE = 60  # seconds in which an interrupted profiler may write its report


def main() -> None:
    channel = Channel()
    adopt_orphans()
    try:
        with tempfile.TemporaryDirectory(prefix="opdock-job-", ignore_cleanup_errors=True) as name:
            private = Path(name).resolve()
            end = _work(channel, _unpack(private), private)
    except JobRefused as refusal:
        channel.send("refused", **refusal.fields)
    else:
        channel.send("ended", **end)  # last, as the machine may be released at once


def _unpack(private: Path) -> JobSpec:
    for name in ("work", "reports"):
        (private / name).mkdir()
    with zipfile.ZipFile(sys.argv[0]) as program:
        program.extractall(
            private, [each for each in program.namelist() if each.startswith("site/")]
        )
        with program.open("folder.tar") as member, tarfile.open(fileobj=member, mode="r|") as files:
            # It was made with this very program, and links must stay as the user has them.
            files.extraction_filter = lambda each, _: each
            files.extractall(private / "work")
        spec = JobSpec(**json.loads(program.read("spec.json")))
    with contextlib.suppress(OSError):  # a runner may have put it on a read-only mount
        os.unlink(sys.argv[0])  # it holds the values of the job's variables
    return spec


def _work(channel: Channel, spec: JobSpec, private: Path) -> dict[str, object]:
    if sys.platform == "win32" and "\n" in (spec.compile or "").strip() + spec.run.strip():
        raise JobRefused(
            "a command of several lines cannot run on Windows.",
            found="cmd.exe would run only the first",
            fix="join them with &&, or put them in a .cmd file",
        )
    folder, reports = private / "work", private / "reports"
    env = {"PATH": os.defpath, **os.environ, "PYTHONUNBUFFERED": "1", **spec.env}
    libraries.provide(spec.libraries, env, private)
    run_env = dict(env)
    wrapper = profilers.prepare(spec.profile, run_env, private, reports) if spec.profile else []

    shell = Shell(channel, folder, time.monotonic() + spec.timeout, spec.terminal)
    outcome = None
    if spec.compile:
        channel.note(f"compile: {spec.compile}")
        stage, outcome = "compile", shell.run(spec.compile, env)
    if outcome is None or outcome.status == 0:
        channel.note(f"run: {spec.run}")
        grace = _PROFILER_GRACE if spec.profile else GRACE
        stage, outcome = "run", shell.run(spec.run, run_env, wrapper, grace)

    if spec.profile and stage == "run" and not any(reports.iterdir()):
        channel.note(profilers.explain_no_report(spec.profile))
    FileSender(channel, reports).send(".")
    sender = FileSender(channel, folder)
    for pattern in spec.fetch:
        if not sender.send(pattern):
            channel.note(f"no file matches {pattern}")
    return {"stage": stage, **outcome._asdict()}
