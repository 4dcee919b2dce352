"""What the benchmarks share."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from opdock.testing._timing import Stopwatch, on_host, race


def chosen_parts(names: Collection[str]) -> list[str]:
    """Those that the command line names, or else all. From here on, no op may fall back."""
    if unknown := set(sys.argv[1:]) - set(names):
        sys.exit(f"unknown part {unknown.pop()!r}; choose from {', '.join(names)}")
    os.environ["OPDOCK_REQUIRE_NATIVE"] = "1"
    return sys.argv[1:] or list(names)


def show(work: str, seconds: dict[str, float], result: str) -> None:
    times = ", ".join(f"{name} {each * 1e3:,.1f} ms" for name, each in seconds.items())
    print(f"{work}\n    {times}\n    {result}", flush=True)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def against(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x (target {target:g}x: {verdict(ratio >= target)})"


def compare(
    title: str,
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    measure: Stopwatch = on_host,
    **goals: float,
) -> None:
    """Ours comes first. A rival's goal is 1 unless it is named."""
    (ours, *others), timings = rivals, race(rivals, rounds, measure)
    verdicts = (f"{x}: {against(timings.ratio(x, ours), goals.get(x, 1))}" for x in others)
    show(title, {name: timings.seconds(name) for name in rivals}, "; ".join(verdicts))


def over_floor(ratio: float, allowed: float) -> str:
    return f"{ratio - 1:+.1%} on streaming (target {allowed:+.0%}: {verdict(ratio - 1 <= allowed)})"


def streamer(name: str, elements: int) -> Callable[[], object]:
    """A function of stream.cpp, on fp32 tensors of its own."""
    import torch

    source = Path(__file__).with_name("stream.cpp")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, source, "-o", f"{folder}/stream.so"], check=True)
        stream = ctypes.CDLL(f"{folder}/stream.so")[name]
    stream.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64, ctypes.c_int]
    tensors = [torch.ones(elements) for _ in range(4)]
    return lambda: stream(*(each.data_ptr() for each in tensors), elements, torch.get_num_threads())
