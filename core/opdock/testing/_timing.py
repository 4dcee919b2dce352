"""Times rivals in turn, so that a change in the machine's load touches all of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping


class Timings:
    def __init__(self, seconds: Mapping[str, list[float]]) -> None:
        self._seconds = seconds

    def seconds(self, name: str) -> float:
        return statistics.median(self._seconds[name])

    def ratio(self, name: str, to: str) -> float:
        """The median, over the rounds, of one rival's time divided by another's."""
        pairs = zip(self._seconds[name], self._seconds[to], strict=True)
        return statistics.median(first / second for first, second in pairs)


def race(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    wait: Callable[[], None] = lambda: None,
) -> Timings:
    """Each round runs every rival once, in a new order. `wait` lets a device finish."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    order = list(rivals)
    shuffler = random.Random(0)
    for _ in range(1 + rounds):
        shuffler.shuffle(order)
        for name in order:
            wait()
            began = time.perf_counter()
            rivals[name]()
            wait()
            seconds[name].append(time.perf_counter() - began)
    return Timings({name: each[1:] for name, each in seconds.items()})  # the first warms up
