"""Runs one job from start to end. Every check comes before a machine is requested."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from opdock import _signals
from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.remote._console import note
from opdock.remote._discovery import load_runner
from opdock.remote._download import Downloader, check_writable
from opdock.remote._job import Job
from opdock.remote._relay import Relay, on_interrupt
from opdock.remote._runner import Runner
from opdock.remote._upload import describe_size, list_upload
from opdock.remote._zipapp import write_program

DEFAULT_OUT = "opdock-out"


@dataclass(frozen=True, kw_only=True)
class Result:
    status: int  # as a shell gives it: 128 + N after signal N; 124 after the time limit
    stage: Literal["compile", "run"]  # the command that gave the status
    timed_out: bool
    files: tuple[Path, ...]  # those brought back


class JobPlan(NamedTuple):
    runner: Runner
    starts: Mapping[str, str]
    folder: Path
    files: Mapping[str, int]

    def describe_upload(self) -> str:
        count = f"{len(self.files)} file{'' if len(self.files) == 1 else 's'}"
        return f"{count} ({describe_size(sum(self.files.values()))}) from {self.folder}"


def make_plan(job: Job, on: str | Runner, out: Path) -> JobPlan:
    if not isinstance(job, Job):
        raise TypeError(f"job must be an opdock.remote.Job, not {job!r}")
    if not isinstance(on, str | Runner):
        raise TypeError(f"on must be a runner's name or an opdock.remote.Runner, not {on!r}")
    runner = load_runner(on) if isinstance(on, str) else on
    with _explain_errors_of(runner):
        starts = {str(label): str(text) for label, text in runner.plan(job).items()}
    if job.fetch or job.profile:
        check_writable(out)
    folder = Path(job.folder).resolve()
    return JobPlan(runner, starts, folder, list_upload(folder, job.max_upload))


def run(job: Job, *, on: str | Runner, out: str | os.PathLike[str] = DEFAULT_OUT) -> Result:
    """Run `job`, stream its output to ours, and bring its files back into the folder `out`.

    A command that fails gives a `Result`. A job that is refused or lost raises `OpdockError`.
    Ctrl-C stops the job, brings back its files, and then raises `KeyboardInterrupt`.
    """
    plan = make_plan(job, on, Path(out))
    downloader = Downloader(Path(out))
    note(f"sending {plan.describe_upload()}")
    for link in _links_leaving(plan):
        note(f"{link} links to something outside the folder's copy; only the link is sent")
    if caveat := plan.starts.get("caveat"):
        note(caveat)
    with (
        on_interrupt(_raise_interrupt),
        tempfile.TemporaryDirectory(prefix="opdock-send-") as private,
    ):
        program = Path(private, "job.pyz")
        write_program(program, job, plan.folder, plan.files, sys.stdout.isatty())
        try:
            with _explain_errors_of(plan.runner), plan.runner.start(job, program) as connection:
                relay = Relay(connection, downloader, job.timeout)
                end = relay.follow()
        finally:
            _list_saved(downloader.saved, Path(out))
    if caveat and end["status"] and not relay.interruption:
        note(caveat)  # by now the first has scrolled away
    if downloader.failures:
        raise OpdockError(
            f"the job ended with status {end['status']}, but some of its files were not saved.",
            found="\n".join(downloader.failures),
            fix="name a new folder with --out, on a disk with room",
        )
    if relay.interruption:
        raise relay.interruption
    return Result(
        status=end["status"],
        stage=end["stage"],
        timed_out=end["timed_out"],
        files=(*downloader.saved,),
    )


def _raise_interrupt() -> NoReturn:
    raise KeyboardInterrupt


def _links_leaving(plan: JobPlan) -> Iterator[str]:
    for name in plan.files:
        path = plan.folder / name
        if path.is_symlink():
            is_inside = Path(os.path.realpath(path)).is_relative_to(plan.folder)
            if path.readlink().is_absolute() or not is_inside:
                yield name


def _list_saved(saved: list[Path], out: Path) -> None:
    if len(saved) > 10:
        note(f"saved {len(saved)} files in {out}")
    else:
        for path in saved:
            note(f"saved {path}")


@contextlib.contextmanager
def _explain_errors_of(runner: Runner) -> Iterator[None]:
    try:
        yield
    except OpdockError:
        raise
    except (Exception, SystemExit) as error:
        _signals.reraise_if_from_handler(error)
        raise OpdockError(
            f"{type(runner).__name__} failed.",
            found=describe_exception(error),
            fix="fix the cause above and run it again, or use another runner",
        ) from error
