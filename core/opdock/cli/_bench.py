"""`opdock bench`: check each op, then time it beside torch and beside a plain copy."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import torch

import opdock
from opdock._text import listing
from opdock.cli._table import table
from opdock.errors import OpdockError
from opdock.ops._op import op_names
from opdock.testing._cases import Case, cases, serving
from opdock.testing._timing import race

_LARGEST = 1 << 26
_BYTES_FOR_AN_ELEMENT = 128  # two optimizers and a copy, with room to spare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--backend", help="default: the current accelerator")
    parser.add_argument("--elements", type=_positive, help="size of the large tensor")
    parser.add_argument("--rounds", type=_positive, default=15, help="default: %(default)s")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    if unknown := [name for name in arguments.ops if name not in op_names()]:
        raise OpdockError(
            f"there is no op {unknown[0]!r}.", fix=f"choose from {listing(op_names())}"
        )
    accelerator = opdock.get_accelerator(arguments.backend)
    room = accelerator.available_memory() // _BYTES_FOR_AN_ELEMENT
    elements = arguments.elements or min(_LARGEST, room or _LARGEST)
    results = list(_results(accelerator, arguments.ops or op_names(), elements, arguments.rounds))
    device = accelerator.devices[accelerator.current_device()].name
    setting = {"device": device, "torch": torch.__version__, "threads": torch.get_num_threads()}
    if arguments.json:
        print(json.dumps({"backend": accelerator.name, **setting, "results": results}, indent=2))
        return 0
    rows = [("op", "work", "kernel", "opdock", "torch", "speed-up", "bandwidth of a copy")]
    rows += [
        (
            each["op"],
            each["case"],
            each["origin"],
            f"{each['seconds'] * 1e3:.2f} ms",
            f"{each['torch_seconds'] * 1e3:.2f} ms",
            f"{each['speedup']:.2f}x",
            f"{each['share_of_copy_bandwidth']:.0%}",
        )
        for each in results
    ]
    print(*table([[f"{name}: {value}" for name, value in setting.items()]]), "", sep="\n")
    print(*table(rows, right=(3, 4, 5, 6)), sep="\n")
    print(f"\nAll results were checked first. Times are medians of {arguments.rounds} rounds.")
    return 0


def _results(
    accelerator: opdock.Accelerator, names: list[str] | tuple[str, ...], elements: int, rounds: int
) -> Iterator[dict[str, Any]]:
    device = accelerator.torch_device()
    for name in names:
        origin = serving(accelerator, name, device).origin
        for case in cases(name, device, elements):
            case.check()
            times = _time(accelerator, case, rounds)
            yield {"op": name, "case": case.title, "origin": origin, **times}


def _time(accelerator: opdock.Accelerator, case: Case, rounds: int) -> dict[str, float]:
    ours, theirs, bytes_moved = case.prepare()
    # A copy that reads and writes as many bytes as the op must.
    source = torch.ones(bytes_moved // 8 + 1, device=accelerator.torch_device())
    target = torch.zeros_like(source)
    rivals = {"ours": ours, "torch": theirs, "copy": lambda: target.copy_(source)}
    timings = race(rivals, rounds, accelerator.synchronize)
    return {
        "seconds": timings.seconds("ours"),
        "torch_seconds": timings.seconds("torch"),
        "speedup": timings.ratio("torch", to="ours"),
        "share_of_copy_bandwidth": timings.ratio("copy", to="ours"),
    }
