"""`peak`, against a clock that only its own work advances."""

import time

import pytest
import torch

import opdock
from opdock.accelerator import _peak


@pytest.fixture
def machine(monkeypatch):
    """Gives the peak and the seconds that it took, where the CPU's engines have these FLOP/s."""
    now, sides, start_up = [0.0], [], []

    def engine(rate):
        def multiply(a, b):
            sides.append(len(a))
            now[0] += start_up.pop() if start_up else 0
            now[0] += 2 * a.size(0) * a.size(1) * b.size(1) / rate

        return multiply

    def copy(target, source):
        now[0] += (target.nbytes + source.nbytes) / 5e9

    def measure(*rates, free=1 << 30, first_call=0):
        start_up.append(first_call)
        with monkeypatch.context() as patch:
            patch.setattr(_peak._products, "usable", lambda dtype: [*map(engine, rates)])
            patch.setattr(_peak, "values", lambda shape, *_: torch.empty(shape, device="meta"))
            patch.setattr(opdock.host, "available_memory", lambda: free)
            patch.setattr(torch.Tensor, "copy_", copy)
            for clock in ("monotonic", "perf_counter"):
                patch.setattr(time, clock, lambda: now[0])
            return opdock.get_accelerator("cpu").peak(), now[0], max(sides)

    return measure


@pytest.mark.parametrize(
    "rates", [[1e8], [1e11, 2.5e11], [2.5e11, 1e11], [2e8, 9e10, 1e11, 3e10], [1e13]]
)
def test_it_is_the_fastest_engines_rate_and_is_quick_on_any_machine(machine, rates):
    peak, seconds, _ = machine(*rates)
    assert (peak.flops, peak.bandwidth) == pytest.approx((max(rates), 5e9))
    assert seconds < 1.3


def test_fp64_is_not_measured_by_an_engine_that_rounds_to_fp32(monkeypatch):
    monkeypatch.setattr(_peak._products, "usable", lambda dtype: pytest.fail("it asked"))
    monkeypatch.setattr(_peak, "_SIDES", (64,))
    assert _peak._flops(opdock.get_accelerator("cpu"), torch.float64, 1 << 20) > 0


def test_a_library_that_is_slow_to_start_does_not_cut_it_short(machine):
    assert machine(1e14, free=80 << 30, first_call=3)[2] == 8192


def test_its_matrices_leave_room_on_a_full_device(machine):
    assert machine(1e15, free=40 << 20)[2] == 1024


@pytest.mark.parametrize(("dtype", "kind"), [("bf16", TypeError), (torch.int8, ValueError)])
def test_a_wrong_dtype_lists_the_right_ones(dtype, kind):
    with pytest.raises(kind, match=r"torch\.float32, torch\.bfloat16"):
        opdock.get_accelerator("cpu").peak(dtype)


def test_a_dtype_that_the_device_refuses_is_explained(monkeypatch):
    def refuse(*arguments):
        raise TypeError("this device has no float64")

    monkeypatch.setattr(_peak, "values", refuse)
    with pytest.raises(opdock.OpdockError, match=r"(?s)float64 cannot be measured on cpu.*has no"):
        opdock.get_accelerator("cpu").peak(torch.float64)
