"""Device-agnostic code, run on the CPU and, where there is one, on the GPU."""

import contextlib
import ctypes
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opdock


@pytest.fixture(
    params=[
        *(pytest.param(name, marks=pytest.mark.cpu_only) for name in ("cpu", "generic")),
        pytest.param("sim", marks=pytest.mark.sim),
        pytest.param(None, marks=pytest.mark.gpu, id="gpu"),
    ]
)
def acc(request):
    return opdock.get_accelerator(request.param)


def test_tensors_land_on_the_current_device(acc):
    device = acc.set_device()
    assert torch.ones(1, device=device).device == device == acc.torch_device()
    with acc.use_device(0) as used:
        assert used == acc.torch_device(acc.current_device())


def test_streams_and_events_order_work(acc):
    main, side = acc.current_stream(), acc.stream()
    side.wait_stream(main)
    with acc.use_stream(side):
        assert acc.current_stream() == side != main
        ones = acc.pin_memory(torch.ones(4)).to(acc.torch_device(), non_blocking=True)
        ready = side.record_event()
    assert acc.current_stream() == main
    main.wait_event(ready)
    acc.record_stream(ones, main)
    total = ones.sum()
    acc.synchronize()
    assert (ready.query(), side.query(), total.item()) == (True, True, 4)
    assert acc.is_pinned(acc.pin_memory(torch.ones(1)))


def test_a_timer_measures_its_block(acc):
    began = time.perf_counter()
    with acc.timer() as timer:
        acc.synchronize()
        time.sleep(0.05)
        with pytest.raises(opdock.OpdockError, match="no time yet"):
            _ = timer.seconds
    assert 0.04 < timer.seconds <= time.perf_counter() - began


def test_events_without_timing_refuse_to_time(acc):
    start, end = acc.event(), acc.event()
    start.record()
    end.record()
    with pytest.raises((ValueError, RuntimeError), match="timing"):
        start.elapsed_time(end)


def test_memory_figures_follow_a_tensor(acc):
    ctypes.CDLL(None).malloc_trim(0)  # or the tensor may land in what earlier tests left resident
    acc.reset_peak_memory_stats()
    before = acc.memory_allocated()
    tensor = torch.ones(128 << 20, dtype=torch.uint8, device=acc.torch_device())
    assert acc.memory_reserved() - before > 100 << 20
    del tensor
    acc.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    assert acc.max_memory_allocated() - acc.memory_allocated() > 100 << 20
    acc.reset_peak_memory_stats()
    assert acc.max_memory_allocated() - acc.memory_allocated() < 20 << 20
    assert 0 < acc.available_memory() <= acc.total_memory()


def test_seeds_and_rng_state_repeat_numbers(acc):
    def draw():
        return torch.rand(3, device=acc.torch_device()).tolist()

    acc.manual_seed(7)
    first, state, second = draw(), acc.get_rng_state(), draw()
    acc.manual_seed(7)
    assert draw() == first != second
    draw()
    acc.set_rng_state(state)
    assert draw() == second


def test_autocast_lowers_precision(acc):
    x = torch.ones(2, 2, device=acc.torch_device())
    with acc.autocast(torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16


def test_a_graph_runs_for_its_warmup_and_each_replay(acc):
    count = torch.zeros((), device=acc.torch_device())
    graph = acc.capture_graph(lambda: count.add_(1) * 10, warmup=2)
    graph.replay()
    assert (graph.replay().item(), count.item()) == (40, 4)
    assert graph.native == acc.supports("graphs")


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_profiler_range_reaches_the_profiler(acc):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profile, acc.profiler_range("my {part}"):
        torch.ones(1)
    assert "my {part}" in [event.name for event in profile.events()]


def test_torch_has_the_communication_backend(acc):
    if acc.name == "sim":
        with pytest.raises(opdock.OpdockError, match="use 'gloo' with CPU tensors"):
            _ = acc.communication_backend
    else:
        assert torch.distributed.is_backend_available(acc.communication_backend)


def test_the_peak_can_be_reset_before_torch_has_started_the_device(monkeypatch):
    class Card:
        @opdock.hookimpl
        def opdock_detect(self):
            return opdock.Detection(device_type="cuda", devices=[opdock.Device(index=0, name="a")])

    resets = []
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", resets.append)
    with opdock.register_backend("card", Card()):
        for started in (False, True):  # torch raises for an index until then
            monkeypatch.setattr(torch.cuda, "is_initialized", lambda started=started: started)
            opdock.get_accelerator("card").reset_peak_memory_stats()
    assert resets == [0]


def test_the_cpu_talks_over_the_gloo_that_torch_brings():
    cpu = opdock.get_accelerator("cpu")
    assert (cpu.communication_backend, cpu.communication_backend_version()) == (
        "gloo",
        torch.__version__,
    )


def test_a_graph_is_captured_on_a_stream_of_the_current_device(acc, monkeypatch):
    streams = []

    def graph(recording, stream=None):
        streams.append(stream)
        return contextlib.nullcontext()

    monkeypatch.setitem(vars(acc._runtime), f"{acc.device_type.upper()}Graph", object)
    monkeypatch.setitem(vars(acc._runtime), "graph", graph)
    with acc.use_device(acc.device_count() - 1) as device:
        acc.capture_graph(lambda: None)
    assert [each.device for each in streams] == [device]


def test_a_tensors_accelerator_works_on_that_tensors_device(acc):
    last = acc.torch_device(acc.device_count() - 1)
    tensor = torch.ones(1 << 20, device=last)
    named = opdock.get_accelerator(tensor)
    assert named.device == named.stream().device == named.current_stream().device == last
    assert named.memory_allocated() >= tensor.nbytes
    with named.timer() as timer:
        tensor.add_(1)
    assert timer.seconds >= 0
    assert getattr(timer._end, "device", last) == last
    assert named.current_device() == 0
    with acc.use_device(0):
        assert named.set_device() == acc.device == last


def test_a_device_is_picked_and_not_made_current(acc):
    assert acc.pick_device(1 << 20) in map(acc.torch_device, acc.devices)
    assert acc.current_device() == 0
    held = [torch.ones(8, device=acc.torch_device(each)) for each in acc.devices]
    with pytest.raises(opdock.OpdockError, match=r"device has .* free"):
        acc.pick_device(max(each.total_memory for each in acc.devices) - held[0].nbytes + 1)


@pytest.mark.sim
def test_the_programs_own_tensors_count_against_a_simulated_device():
    sim = opdock.get_accelerator("sim")
    first = sim.pick_device()
    tensor = torch.ones(64 << 20, dtype=torch.uint8, device=first)
    assert sim.pick_device() != tensor.device


def test_the_peak_is_measured_apart_from_the_program(acc):
    last = acc.device_count() - 1
    before = torch.get_rng_state(), acc.get_rng_state(last)
    counter = FlopCounterMode(display=False)
    with acc.autocast(torch.bfloat16), counter:
        peak = acc.peak(torch.float32, last)
    assert min(peak.flops, peak.bandwidth) > 0
    assert (counter.get_total_flops(), acc.current_device()) == (0, 0)
    assert all(map(torch.equal, before, (torch.get_rng_state(), acc.get_rng_state(last))))
