"""`opdock check`: checks a backend's hooks, its claimed capabilities and its kernels."""

import argparse
import math
from collections import Counter
from contextlib import closing

import opdock
from opdock import registry
from opdock._table import table
from opdock._text import listing, printable
from opdock.accelerator._selection import forced
from opdock.testing._conformance.check_runner import TIMEOUT, CheckRunner
from opdock.testing._conformance.plan import check_names

_MARKS = {"passed": "ok  ", "failed": "FAIL", "skipped": "skip"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", nargs="?", help="default: the current accelerator")
    parser.add_argument(
        "--op",
        action="append",
        metavar="LIST",
        help="ops to check, with commas between; default: all",
    )
    parser.add_argument(
        "--no-device",
        action="store_true",
        help="leave out what needs the device, and only compile the kernels",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=TIMEOUT,
        metavar="SECONDS",
        help="for one check, with its builds; default: %(default)g",
    )


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def run(arguments: argparse.Namespace) -> int:
    checks = check_names(arguments.op and [op.strip() for op in ",".join(arguments.op).split(",")])
    name = arguments.backend
    if name is None:
        name = forced()
        # A backend's name is taken as it is, since a broken one can be checked too.
        if name not in registry.names():
            name = opdock.get_accelerator().name
    widest = [("", check, "") for check in checks]
    outcomes = []
    with closing(CheckRunner(name, not arguments.no_device, arguments.timeout)) as runner:
        for outcome in map(runner.run, checks):
            outcomes.append(outcome)
            row = _MARKS[outcome.status], outcome.check, str(outcome)
            print(*table([row], sized_for=widest), flush=True)
    counts = Counter[str](outcome.status for outcome in outcomes)
    totals = ", ".join(f"{counts[status]} {status}" for status in _MARKS if counts[status])
    print(printable(f"\n{name}: {totals}"))
    if failed := [outcome.check for outcome in outcomes if outcome.status == "failed"]:
        print(printable(f"failed: {listing(failed)}"))
    return 1 if failed else 0
