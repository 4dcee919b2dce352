"""Times a call in runs of its own, so that counting does not slow what is timed."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from opdock.flops._backward import next_node_number, prepare_backward
from opdock.flops._call import Call, uncompiled
from opdock.flops._state import State
from opdock.flops._tracker import Tracker
from opdock.flops._tree import Row

_RUNS = 3


class Timings(NamedTuple):
    """Median seconds. A module that never ran has no entry."""

    forward: Mapping[Row, float]
    backward: float | None


def measure(call: Call, root: Row, state: State, backward: bool, warm_up: int) -> Timings:
    def clock() -> float:
        for device in state.accelerators:
            torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    def timed(function: Callable[[], object]) -> tuple[object, float]:
        start = clock()
        return function(), clock() - start

    def whole() -> tuple[float, float]:
        state.restore()
        first_node = next_node_number()
        output, seconds = timed(call)
        return seconds, timed(prepare_backward(output, first_node))[1] if backward else 0.0

    def by_module() -> Mapping[Row, float]:
        state.restore()
        tracker = Tracker(root, clock)
        with uncompiled(), tracker.hooks():
            call()
        return {row: account.seconds for row, account in tracker.accounts.items() if account.calls}

    totals = [whole() for _ in range(warm_up + _RUNS)][warm_up:]
    forward_total, backward_total = map(statistics.median, zip(*totals, strict=True))
    runs = [by_module() for _ in range(_RUNS)] if root.children else [{}]
    forward = {row: statistics.median(run.get(row, 0.0) for run in runs) for row in runs[0]}
    return Timings(forward | {root: forward_total}, backward_total if backward else None)
