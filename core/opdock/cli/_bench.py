"""`opdock bench`: check each op, then time it beside torch and beside the memory's bound."""

import argparse
import contextlib
import gc
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import opdock
from opdock import registry
from opdock._log import warn
from opdock._table import table
from opdock._text import describe_exception
from opdock.build._progress import Progress
from opdock.cli._arguments import positive
from opdock.cli._chart import Bar, chart
from opdock.errors import OpdockError
from opdock.ops import _first_use
from opdock.ops._examples import Case
from opdock.registry._op_names import op_names, require_known
from opdock.testing._bound import share_of_bound, streams
from opdock.testing._cases import cases
from opdock.testing._timing import race, stopwatch

_LARGEST = 1 << 26
_BYTES_FOR_AN_ELEMENT = 128  # two optimizers and the streams, with room to spare
_HEADINGS = ("op", "work", "kernel", "opdock", "torch", "speed-up", "share of the bound")

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--chart", type=_svg_file, metavar="FILE.svg", help="draw the speed-ups")
    parser.add_argument("--backend", help="default: the current accelerator")
    parser.add_argument("--elements", type=positive, help="size of the large tensor")
    parser.add_argument("--rounds", type=positive, default=15, help="default: %(default)s")


def _svg_file(text: str) -> Path:
    """Checked now, and not after minutes of timing."""
    path = Path(text).expanduser()
    if path.suffix.lower() != ".svg":
        raise argparse.ArgumentTypeError(f"must end in .svg, not {text!r}")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written")
    return path


def run(arguments: argparse.Namespace) -> int:
    require_known(arguments.ops)
    accelerator = opdock.get_accelerator(arguments.backend)
    elements = arguments.elements or default_elements(accelerator)
    names = list(dict.fromkeys(arguments.ops or op_names()))
    device = accelerator.torch_device()
    titles = [case.title for name in names for case in cases(name, device, elements)]
    hardware = accelerator.devices[device.index or 0].name
    setting = {"device": hardware, "torch": torch.__version__, "threads": torch.get_num_threads()}
    facts = [f"{name}: {value}" for name, value in setting.items()]

    show = None if arguments.json else _start_table(facts, names, titles)
    work = ((name, case) for name in names for case in cases(name, device, elements))
    results = []
    with serving_ops(accelerator):
        for result in measure(accelerator, work, arguments.rounds, len(titles)):
            results.append(result)
            if show:
                show(result)
    if arguments.json:
        print(json.dumps({"backend": accelerator.name, **setting, "results": results}, indent=2))
    else:
        print(f"\nAll results were checked first. Times are medians of {arguments.rounds} rounds.")
    if arguments.chart:
        _draw(arguments.chart, facts, results)
    return 0


def default_elements(accelerator: opdock.Accelerator) -> int:
    return min(_LARGEST, accelerator.available_memory() // _BYTES_FOR_AN_ELEMENT or _LARGEST)


def serving_ops(accelerator: opdock.Accelerator) -> contextlib.AbstractContextManager[None]:
    """In this block its kernels run, even if another backend serves the same device type."""
    serves = registry.backend_for(accelerator.device_type) is accelerator.backend
    return contextlib.nullcontext() if serves else registry.routed(accelerator.backend)


def timing_cells(result: Result) -> tuple[str, str, str]:
    """Our time, torch's, and the speed-up."""
    ours = f"{result['seconds'] * 1e3:.2f} ms"
    if result["speedup"] is None:
        return ours, "-", "-"
    return ours, f"{result['torch_seconds'] * 1e3:.2f} ms", f"{result['speedup']:.2f}x"


def _start_table(facts: list[str], names: list[str], titles: list[str]) -> Callable[[Result], None]:
    """Print the headings. Widths are fixed now, so that each row can follow as it is measured."""
    widest = [(name, "", "reference", *["1000.00 ms"] * 2, "", "") for name in names]
    widest += [("", title, "", "", "", "", "") for title in titles]

    def print_row(row: Sequence[str]) -> None:
        print(*table([row], right=(3, 4, 5, 6), sized_for=[_HEADINGS, *widest]), flush=True)

    def show(result: Result) -> None:
        share = f"{result['share_of_bound']:.0%}"
        print_row([result["op"], result["case"], result["origin"], *timing_cells(result), share])

    print(*table([facts]), "", sep="\n")
    print_row(_HEADINGS)
    return show


def _draw(path: Path, facts: list[str], results: list[Result]) -> None:
    notes = {"reference": " (reference)"}
    bars = [
        Bar(each["op"], each["case"] + notes.get(each["origin"], ""), each["speedup"])
        for each in results
        if each["speedup"] is not None
    ]
    try:
        path.write_text(chart("Speed-up over torch", ", ".join(facts), bars), encoding="utf-8")
    except OSError as error:
        raise OpdockError(
            "the chart cannot be written.", found=str(error), fix="give --chart another file"
        ) from error


def measure(
    accelerator: opdock.Accelerator,
    work: Iterable[tuple[str, Case]],
    rounds: int,
    total: int,
    with_bound: bool = True,
) -> Iterator[Result]:
    """Check and then time each case. Its name is an op's, unless it runs a whole model."""
    progress = Progress("bench")
    for done, (name, case) in enumerate(work, 1):
        with progress, _first_use.deferred():
            progress.show("running", f", case {done} of {total} ({name})")
            loaded = accelerator.load_op(name) if name in op_names() else None
            case.check()
            times = _time(accelerator, name, case, rounds, with_bound)
            gc.collect()  # optimizers and autograd graphs hold their tensors in cycles
            accelerator.empty_cache()
        yield {"op": name, "case": case.title, "origin": loaded and loaded.origin, **times}


def _time(
    accelerator: opdock.Accelerator, op: str, case: Case, rounds: int, with_bound: bool
) -> Result:
    ours, theirs, read, written = case.prepare()
    timed = streams(read, written, accelerator.torch_device()) if with_bound else {}
    rivals = {"ours": ours, **{name: each.run for name, each in timed.items()}}
    try:
        theirs()
        rivals["torch"] = theirs
    except Exception as error:
        cause = describe_exception(error).partition("\n")[0]
        warn(f"torch's form of {op} cannot run on {case.title}, so it is not timed: {cause}")
    timings = race(rivals, rounds, stopwatch(accelerator))
    result: Result = {
        "seconds": timings.seconds("ours"),
        "torch_seconds": timings.seconds("torch") if "torch" in rivals else None,
        "speedup": timings.ratio("torch", to="ours") if "torch" in rivals else None,
    }
    if with_bound:
        result["share_of_bound"] = share_of_bound(timings, "ours", read, written, timed)
        result["share_of_copy_bandwidth"] = timings.ratio("copy", to="ours")
    return result
