"""`opdock overview`: one screen, in under a minute, on what is here and what opdock gains on it."""

import argparse
import itertools
import platform
import time
from collections.abc import Iterator, Sequence

import opdock
from opdock import host, registry
from opdock._table import size, table
from opdock._text import listing
from opdock.errors import OpdockError

# A few ops of different kinds: the row's label, the op, and which of its cases.
_ROWS = (
    ("AdamW", "adam", 0),
    ("AdamW", "adam", -1),
    ("RMS norm", "rms_norm", 0),
    ("SwiGLU", "swiglu", 0),
    ("quantize", "quantize", 0),
    ("attention", "attention", 0),
)
_MODEL = "optimize"  # the label of the last row, which is a whole model
_ELEMENTS = 1 << 24
_ROUNDS = 7
_LAST_START = 40.0  # seconds; on a slow machine, later rows are left to `opdock bench`
_LABELS = [("accelerator", "")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="default: the current accelerator")


def run(arguments: argparse.Namespace) -> int:
    began = time.monotonic()
    accelerator = opdock.get_accelerator(arguments.backend)
    _print_facts(list(_machine(accelerator)))  # before torch's import, which takes seconds
    if host.torch_build() is None:
        raise OpdockError("torch is not installed.", fix="install it with `pip install torch`")
    _print_facts([("peak", _peak(accelerator))])
    _print_gains(accelerator, began + _LAST_START)
    print("\nEach result was checked against torch before it was timed.")
    print("`opdock bench` times every op, and `opdock report` explains every backend.")
    return 0


def _print_facts(rows: list[tuple[str, str]]) -> None:
    print(*table(rows, sized_for=_LABELS), sep="\n", flush=True)


def _machine(accelerator: opdock.Accelerator) -> Iterator[tuple[str, str]]:
    torch = host.torch_build()
    versions = [f"opdock {opdock.__version__}", f"torch {torch.version if torch else 'missing'}"]
    yield "versions", listing([*versions, f"Python {platform.python_version()}"])
    yield "accelerator", accelerator.name
    for facts, alike in itertools.groupby(accelerator.devices, _describe):
        count = len(list(alike))
        yield "device", f"{count} x {facts}" if count > 1 else facts
    yield "native", listing(filter(accelerator.supports, accelerator.capabilities()))
    for each in registry.backends():
        if each.state in ("unavailable", "broken"):
            yield "not used", f"{each.name}: {each.reason}"
            # Most are absent because their hardware is, and that needs no fix.
            if each.state == "broken" or "pip install" in each.fix:
                yield "fix", each.fix


def _describe(device: opdock.Device) -> str:
    cores = f"{device.cores} cores" if device.cores else ""
    return listing(filter(None, (device.name, device.arch, size(device.total_memory), cores)))


def _peak(accelerator: opdock.Accelerator) -> str:
    import torch

    name, dtype = ("bf16", torch.bfloat16) if accelerator.supports("bf16") else ("fp32", None)
    peak = accelerator.peak(dtype)
    return (
        f"{peak.flops / 1e9:,.0f} GFLOP/s in {name}, {peak.bandwidth / 1e9:,.0f} GB/s, as measured"
    )


def _print_gains(accelerator: opdock.Accelerator, last_start: float) -> None:
    from opdock.cli import _bench
    from opdock.testing._cases import cases
    from opdock.testing._model_case import model_case

    device = accelerator.device
    elements = _bench.default_elements(accelerator)
    if device.type == "cpu":  # a GPU would finish these before Python had queued them
        elements = min(elements, _ELEMENTS)
    work = [(op, list(cases(op, device, elements))[index]) for _, op, index in _ROWS]
    work.append((_MODEL, model_case(device, elements)))
    left = [*(label for label, _, _ in _ROWS), _MODEL]
    headings = ("", "opdock", "torch", "speed-up", "on")
    widest = [headings, *((label, "100.00 ms", "100.00 ms", "", "") for label in left)]

    def print_row(row: Sequence[str]) -> None:
        print(*table([row], right=(1, 2, 3), sized_for=widest), flush=True)

    print()
    print_row(headings)
    in_time = itertools.takewhile(lambda _: time.monotonic() < last_start, work)
    with _bench.serving_ops(accelerator):
        for result in _bench.measure(accelerator, in_time, _ROUNDS, len(work), with_bound=False):
            note = " (no kernel)" if result["origin"] == "reference" else ""
            print_row((left.pop(0), *_bench.timing_cells(result), result["case"] + note))
    if left:
        print(f"Left out, to keep this short: {listing(dict.fromkeys(left))}.")
