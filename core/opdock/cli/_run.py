"""`opdock run`: compile, run and profile the working folder, here or on another machine."""

import argparse
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from opdock import remote
from opdock._table import table
from opdock._text import listing
from opdock.cli._arguments import positive
from opdock.errors import OpdockError
from opdock.remote._console import note
from opdock.remote._submit import DEFAULT_OUT, make_plan
from opdock.remote._upload import describe_size
from opdock.remote._worker.libraries import LIBRARIES
from opdock.remote._worker.profilers import PROFILERS

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_GIGABYTES = {"": 1, "g": 1, "gb": 1}
_BYTES = {"": 1e6, "k": 1e3, "kb": 1e3, "m": 1e6, "mb": 1e6, "g": 1e9, "gb": 1e9}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--on", required=True, metavar="RUNNER", help="local, ray, modal, or a plugin's runner")
    add("--compile", metavar="CMD", help="a shell line to run first; its failure ends the job")
    add("--run", required=True, metavar="CMD", help="a shell line, whose exit status is ours")
    add("--profile", choices=PROFILERS, help="profile --run, and bring the report back")
    add(
        "--timeout",
        type=_quantity(_SECONDS, "90s, 10m or 2h"),
        default=remote.Job.timeout,
        metavar="TIME",
        help="the limit for both commands together (default: 30m)",
    )
    add("--dry-run", action="store_true", help="show what would be sent and started, and stop")

    add = parser.add_argument_group("the machine").add_argument
    add("--gpu", metavar="KIND", help="such as L4, A100 or H100")
    add(
        "--gpu-memory",
        type=_quantity(_GIGABYTES, "24 or 80GB"),
        metavar="GB",
        help="the least memory of each GPU",
    )
    add("--gpu-count", type=positive, default=0, metavar="N", help="how many, on one machine")
    add(
        "--library",
        action="append",
        default=[],
        metavar="NAME",
        help=f"one that the job needs: {listing(LIBRARIES)}; may be repeated",
    )

    add = parser.add_argument_group("what travels").add_argument
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a variable to send, as no other is; may be repeated",
    )
    add(
        "--fetch",
        action="append",
        default=[],
        metavar="PATTERN",
        help="a file, folder or glob to bring back; may be repeated",
    )
    add(
        "--out",
        type=Path,
        default=DEFAULT_OUT,
        metavar="DIR",
        help=f"where files come back to (default: {DEFAULT_OUT})",
    )
    add(
        "--max-upload",
        type=_quantity(_BYTES, "500MB or 2GB"),
        default=remote.Job.max_upload,
        metavar="SIZE",
        help="refuse to send more than this (default: 100MB)",
    )


def run(arguments: argparse.Namespace) -> int:
    job = _job(arguments)
    if arguments.dry_run:
        print("\n".join(_describe(job, arguments.on, arguments.out)))
        return 0
    result = remote.run(job, on=arguments.on, out=arguments.out)
    skipped = "; --run was not started" if result.stage == "compile" else ""
    if result.timed_out:
        note(f"--{result.stage} was stopped at the time limit of {job.timeout:g} s{skipped}")
    elif result.status:
        note(f"--{result.stage} failed with status {result.status}{skipped}")
    return result.status


def _job(arguments: argparse.Namespace) -> remote.Job:
    try:
        return remote.Job(
            run=arguments.run,
            compile=arguments.compile,
            gpu=arguments.gpu,
            gpu_memory=arguments.gpu_memory,
            gpu_count=arguments.gpu_count,
            libraries=arguments.library,
            profile=arguments.profile,
            fetch=arguments.fetch,
            env=dict(map(_variable, arguments.env)),
            timeout=arguments.timeout,
            max_upload=round(arguments.max_upload),
        )
    except ValueError as error:
        raise OpdockError(str(error)) from error


def _describe(job: remote.Job, on: str, out: Path) -> list[str]:
    plan = make_plan(job, on, out)
    own = "\nand the installed opdock, with its plugins" if "opdock" in job.libraries else ""
    rows = [
        ("runner", on),
        *plan.starts.items(),
        ("libraries", listing(job.libraries)),
        ("compile", job.compile or "none"),
        ("run", job.run),
        ("profile", job.profile or "none"),
        ("time limit", f"{job.timeout:g} s"),
        ("variables", listing(job.env)),  # names only: the values may be secrets
        ("fetch", listing(job.fetch)),
        ("out", str(out)),
        ("upload", plan.describe_upload() + own),
    ]
    files = [(describe_size(size), name) for name, size in plan.files.items()]
    return [*table(rows), *table(files, indent=2, right=[0]), "Nothing was sent or started."]


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise OpdockError(
            f"--env names {name!r}, which is not set.", fix="export it, or write --env NAME=VALUE"
        )
    return name, value if equals else os.environ[name]


def _quantity(units: Mapping[str, float], examples: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(r"(\d*\.?\d+) ?([a-z]*)", text.lower())
        if not match or match[2] not in units or not float(match[1]):
            raise argparse.ArgumentTypeError(f"expected an amount like {examples}, not {text!r}")
        return float(match[1]) * units[match[2]]

    return parse
