"""A missing wait is caught, and a program that has all of its waits is left alone."""

import threading

import pytest
import torch

import opdock

pytestmark = pytest.mark.sim


@pytest.fixture(autouse=True)
def _idle_devices():
    yield
    for index in range(torch.sim.device_count()):
        torch.sim.synchronize(index)


@pytest.fixture
def side():
    return torch.sim.Stream()


def ones(*shape, device="sim"):
    return torch.ones(shape or (4,), device=device)


def missing_wait(words=""):
    return pytest.raises(RuntimeError, match=f"a wait is missing: .*{words}")


def gather(x):
    return x[ones(1).long()]


def kernel_reads(x):
    opdock.ops.grad_norm([x])


def kernel_writes(x):
    grad, sums, step = ones(4), ones(4), ones(1)[0]
    opdock.ops.adagrad([x], [grad], [sums], [step])


READS = [torch.sum, gather, kernel_reads]
WRITES = [torch.Tensor.neg_, lambda x: torch.add(ones(), 1, out=x), kernel_writes]
# Each makes `side` come after the current stream's work.
WAITS = {
    "wait_stream": lambda side: side.wait_stream(torch.sim.current_stream()),
    "wait_event": lambda side: side.wait_event(torch.sim.current_stream().record_event()),
    "the host, for the stream": lambda side: torch.sim.current_stream().synchronize(),
    "the host, for an event": lambda side: torch.sim.current_stream().record_event().synchronize(),
    "the host, for the device": lambda side: torch.sim.synchronize(),
    "the host, for a value": lambda side: ones(1).item(),
    "the host, by asking": lambda side: torch.sim.current_stream().record_event().query(),
}
HOST_WAITS = [name for name in WAITS if "host" in name]


@pytest.mark.parametrize("first", READS + WRITES)
@pytest.mark.parametrize("second", READS + WRITES)
def test_two_streams_race_unless_both_read(first, second, side):
    x = ones()
    first(x.clone()), second(x.clone())  # a kernel's first use may wait
    torch.sim.synchronize()
    first(x)
    is_unknown = {first, second} == {gather, kernel_writes}  # neither says which bytes it uses
    with torch.sim.stream(side):
        if (first in READS and second in READS) or is_unknown:
            second(x)
            return
        with missing_wait(f"on stream {side.stream_id} of sim:0 .* the default stream"):
            second(x)


@pytest.mark.parametrize("wait", WAITS)
def test_any_kind_of_wait_orders_streams(wait, side):
    x = ones()
    WAITS[wait](side)
    with torch.sim.stream(side):
        assert x.add_(1).tolist() == [2] * 4


def test_an_op_that_races_is_stopped_before_it_runs(side):
    x = ones()
    with torch.sim.stream(side), missing_wait("aten::add_? .* writes memory that aten::fill_"):
        x.add_(1)
    assert x.tolist() == [1] * 4


def test_an_event_covers_only_the_work_before_it_and_waits_add_up(side):
    early, third = ones(), torch.sim.Stream()
    side.wait_event(torch.sim.current_stream().record_event())
    late = ones()
    third.wait_stream(side)
    with torch.sim.stream(third):
        early.neg_()
        with missing_wait():
            late.neg_()


def test_waiting_for_the_wrong_stream_or_device_does_not_help(side):
    x = ones()
    side.synchronize()
    torch.sim.synchronize(1)
    torch.sim.current_stream().wait_stream(side)
    with torch.sim.stream(side), missing_wait():
        x.cpu()


@pytest.mark.parametrize(
    "half",
    [
        lambda x, which: x[which].neg_(),
        lambda x, which: x[:, which].neg_(),
        lambda x, which: x.index_fill_(0, ones(1).long() * which, 5),
        lambda x, which: kernel_writes(x[which]),
    ],
)
def test_streams_may_share_a_tensor_if_each_has_its_own_elements(half, side):
    x = ones(2, 4)
    half(x, 1)
    torch.sim.synchronize()
    half(x, 0)
    with torch.sim.stream(side):
        half(x, 1)
        x.view(4, 2).t().as_strided((2,), (1,)).detach()  # views read nothing
        with missing_wait():
            x.zero_()


def test_a_copy_between_devices_orders_their_current_streams_and_no_other():
    x, side = ones(), torch.sim.Stream(1)
    y = ones(device="sim:1").copy_(x)
    y.add_(1)
    with torch.sim.stream(side), missing_wait("sim:1"):
        y.sum()


def test_backward_follows_the_streams_of_forward(side):
    weight = ones(4, 4).requires_grad_()
    side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        hidden = weight.tanh()
    torch.sim.current_stream().wait_stream(side)
    hidden.record_stream(torch.sim.current_stream())
    (hidden.square().sum() + hidden.sum()).backward()
    assert weight.grad.isfinite().all()


@pytest.mark.parametrize("cure", [None, "record_stream", "wait_stream"])
def test_freed_memory_is_reused_on_its_own_stream(cure, side):
    x = ones(123)
    side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        total = x.sum()
    if cure == "record_stream":
        x.record_stream(side)
    del x
    if cure == "wait_stream":
        torch.sim.current_stream().wait_stream(side)
    if cure is None:
        with missing_wait("has been freed. Call record_stream"):
            ones(123)
    else:
        ones(123)
    side.synchronize()
    assert total.item() == 123


@pytest.mark.parametrize("wait", HOST_WAITS)
def test_a_copy_to_pinned_memory_arrives_when_the_host_has_waited(wait, side):
    pinned = torch.zeros(6).pin_memory()
    pinned[1:5].copy_(ones(), non_blocking=True)
    side.synchronize()
    assert pinned.isnan().tolist() == [False, *[True] * 4, False]
    WAITS[wait](side)
    assert pinned.tolist() == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("doing", ["reading", "writing"])
def test_the_host_may_not_change_pinned_memory_under_a_copy(doing):
    pinned, x = torch.zeros(4).pin_memory(), ones()
    to, source = (x, pinned) if doing == "reading" else (pinned, x)
    to.copy_(source, non_blocking=True)
    pinned[2] = 7
    with missing_wait(f"the host changed pinned memory .* {doing}"):
        torch.sim.synchronize()
    to.copy_(source, non_blocking=True)
    torch.sim.synchronize()
    pinned[2] = 8
    torch.sim.synchronize()


def test_a_buffer_that_is_refilled_too_soon_is_caught_at_its_next_copy():
    pinned, x = torch.zeros(4).pin_memory(), ones()
    x.copy_(pinned, non_blocking=True)
    with missing_wait("the host changed"):
        x.copy_(pinned.add_(1), non_blocking=True)


def test_copies_through_pinned_memory_need_no_host_on_one_stream_but_a_wait_on_two(side):
    pinned, x, y = torch.zeros(4).pin_memory(), ones(), ones()
    pinned.copy_(x * 3, non_blocking=True)
    x.copy_(pinned, non_blocking=True)
    side.wait_stream(torch.sim.current_stream())
    pinned.copy_(x * 2, non_blocking=True)
    with torch.sim.stream(side), missing_wait("aten::copy_ .* reads memory that aten::copy_"):
        y.copy_(pinned, non_blocking=True)
    assert (x.tolist(), pinned.tolist()) == ([3] * 4, [6] * 4)


def test_what_a_gpu_copies_at_once_may_be_used_at_once():
    pageable, strided = torch.zeros(4), torch.zeros(8).pin_memory()[::2]
    for host in (pageable, strided):
        assert host.copy_(ones(), non_blocking=True).tolist() == [1] * 4
        x = host.to("sim", non_blocking=True)
        host.zero_()
        assert x.tolist() == [1] * 4
    x = torch.full((4,), 2.0).pin_memory().to("sim", non_blocking=True)  # torch keeps its memory
    torch.zeros(4).pin_memory()
    assert x.tolist() == [2] * 4


def test_one_threads_wait_serves_the_others(side):
    x = ones()
    thread = threading.Thread(target=torch.sim.current_stream().record_event().synchronize)
    thread.start()
    thread.join()
    with torch.sim.stream(side):
        assert x.sum().item() == 4
