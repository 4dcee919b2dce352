"""Measures what a device reaches at best: in large matrix products, and in a large copy.

Sizes grow only while the work stays short, so a slow device takes no longer than a fast one.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from opdock._torch_state import isolated_torch_state
from opdock.errors import OpdockError
from opdock.ops import _products
from opdock.ops._examples import values

if TYPE_CHECKING:
    from opdock.accelerator._accelerator import Accelerator

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_SIDES = (128, 256, 512, 768, 1024, 1536, 2048, 4096, 8192)
_LONGEST_PRODUCT = 0.08  # seconds
_PRODUCT_SECONDS, _COPY_SECONDS = 0.8, 0.2
_MOST_RUNS = 30
_BRIEF = 0.01  # seconds; the time to launch a run shows in one that is shorter
_COPIED_BYTES = 1 << 28  # with its target, more than the caches hold
_SHARE_OF_MEMORY = 8  # no tensor takes more than this part of what is free


class Peak(NamedTuple):
    """The best rates that were measured."""

    flops: float  # per second, at two for each multiply-accumulate
    bandwidth: float  # bytes per second, read and written together


def measure(accelerator: "Accelerator", dtype: torch.dtype) -> Peak:
    """On the accelerator's `device`."""
    if dtype not in _DTYPES:
        kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise kind(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
    # Where the free memory is not known, it is 0.
    room = accelerator.available_memory() // _SHARE_OF_MEMORY or _COPIED_BYTES
    try:
        with isolated_torch_state():
            return Peak(_flops(accelerator, dtype, room), _bandwidth(accelerator, room))
    except (RuntimeError, TypeError) as error:
        raise OpdockError(
            f"the peak of {dtype} cannot be measured on {accelerator.device}.",
            found=str(error),
            fix="use a dtype that `opdock report` shows for the device, and leave it some memory",
        ) from error


def _flops(accelerator: "Accelerator", dtype: torch.dtype, room: int) -> float:
    device = accelerator.device
    has_choice = device.type == "cpu" and dtype != torch.float64  # the others would round it
    engines = _products.usable(dtype) if has_choice else [_products.TORCH]
    first = values((_SIDES[0],) * 2, dtype, device, 0)
    engines[0](first, first.t())  # a GPU's library takes long to start, which must not cut it short
    give_up = time.monotonic() + _PRODUCT_SECONDS
    rates, best = dict.fromkeys(engines, 0.0), 0.0
    for side, following in zip(_SIDES, [*_SIDES[1:], math.inf], strict=True):
        # Not zeros, which draw less power, so that a GPU would run at a higher clock.
        x, weight = (values((side, side), dtype, device, seed) for seed in range(2))
        for engine in rates:
            run, flops = partial(engine, x, weight.t()), 2 * side**3
            # Twice, since the first run of a shape may prepare a kernel.
            rate = flops / min(_seconds(accelerator, run) for _ in range(2))
            rates[engine] = max(rates[engine], rate)
            if rate > best:
                best, best_run, best_flops = rate, run, flops
        rates = {engine: rate for engine, rate in rates.items() if rate > best / 4}
        next_round = 2 * sum(2 * following**3 / rate for rate in rates.values())
        if (
            2 * following**3 / best > _LONGEST_PRODUCT
            or following**2 * dtype.itemsize > room
            or time.monotonic() + next_round > give_up
        ):
            break
    return max(best, best_flops / _best_seconds(accelerator, best_run, give_up))


def _bandwidth(accelerator: "Accelerator", room: int) -> float:
    elements = min(_COPIED_BYTES, room) // 4
    source = torch.ones(elements, dtype=torch.float32, device=accelerator.device)
    copy = partial(torch.zeros_like(source).copy_, source)
    return 2 * source.nbytes / _best_seconds(accelerator, copy, time.monotonic() + _COPY_SECONDS)


def _best_seconds(accelerator: "Accelerator", run: Callable[[], object], give_up: float) -> float:
    times = [_seconds(accelerator, run)]
    while len(times) < _MOST_RUNS and time.monotonic() + times[-1] < give_up:
        if times[-1] < _BRIEF and accelerator.device_type != "cpu":
            run()  # keeps the device busy while Python queues the timed run
        times.append(_seconds(accelerator, run))
    return min(times)


def _seconds(accelerator: "Accelerator", run: Callable[[], object]) -> float:
    with accelerator.timer() as timer:
        run()
    return max(timer.seconds, 1e-7)  # an event's clock may not have ticked
