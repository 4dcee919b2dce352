"""What only a real GPU can show. `make test-gpu` runs these."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opdock
from support.training import adamw, checked_step, give_gradients, parameters, train

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _native_only(monkeypatch):
    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")


def test_detection_agrees_with_torch_and_leaves_cuda_untouched(site):
    site.run("""
        import opdock, warnings
        warnings.simplefilter("ignore")
        acc = opdock.get_accelerator()
        acc.capabilities(), acc.libraries, acc.load_op("adam"), acc.torch_device()
        import torch
        assert acc.name in ("cuda", "rocm") and not torch.cuda.is_initialized()
        assert len(acc.devices) == torch.cuda.device_count()
        for device in acc.devices:
            theirs = torch.cuda.get_device_properties(device.index)
            assert (device.name, device.uuid) == (theirs.name, str(theirs.uuid))
            assert device.total_memory == theirs.total_memory
    """)


def test_the_management_library_reads_each_card_and_picking_starts_none(site):
    site.run("""
        import opdock, warnings
        warnings.simplefilter("ignore")
        acc = opdock.get_accelerator()
        acc.pick_device(1 << 20)
        import torch
        assert not torch.cuda.is_initialized()
        for device in acc.devices:
            def free():
                usages = opdock.registry.ask(acc.name, "opdock_usage", devices=acc.devices)
                return usages[device.index].free_memory
            if not device.shares_host_memory:
                before = free()
                held = torch.ones(1 << 30, dtype=torch.uint8, device=acc.torch_device(device))
                assert before - free() >= held.nbytes
    """)


def test_every_device_from_a_new_thread_on_a_side_stream():
    def step(index):
        with torch.cuda.stream(torch.cuda.Stream(index)):
            params = parameters([1 << 20], device=f"cuda:{index}")
            give_gradients(params, 0)
            final = params[0].grad.clone()
            params[0].grad.fill_(torch.nan)
            torch.cuda._sleep(200_000_000)  # a launch on another stream would overtake the copy
            params[0].grad.copy_(final)
            adamw(params).step()
            return params[0].isfinite().all().item()

    with ThreadPoolExecutor(1) as pool:
        assert all(pool.map(step, [0, *range(torch.cuda.device_count())]))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_scaled_and_clipped_step_never_synchronises():
    (param,) = parameters([5000], device="cuda")
    optimizer, scaler = adamw([param], max_grad_norm=1.0, fused=True), torch.amp.GradScaler("cuda")
    scaler.scale(param.square().sum()).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[param]["step"].item() == 1


def test_a_captured_step_follows_its_rate_and_count():
    results = []
    for captured in (False, True):
        params, rate = parameters([5000], device="cuda"), torch.tensor(0.125, device="cuda")
        optimizer = adamw(params, lr=rate, max_grad_norm=1.0)
        train(optimizer, [0])
        step = optimizer.step
        if captured:
            step = opdock.get_accelerator().capture_graph(step, warmup=0).replay
        for _ in range(3):
            rate.mul_(0.5)
            step()
        results += params
    assert torch.equal(*results)


def test_a_large_tensor_is_right():
    params = parameters([(1 << 25) + 5], device="cuda")
    give_gradients(params, 0)
    checked_step(adamw(params, max_grad_norm=100.0))


def test_the_last_of_more_than_2_to_the_31_elements_is_updated():
    if torch.cuda.mem_get_info()[0] < 18 << 30:
        pytest.skip("needs 18 GiB of free GPU memory")
    param = torch.ones(2**31 + 77, dtype=torch.bfloat16, device="cuda")
    param.grad = torch.ones_like(param)
    adamw([param], lr=0.5, weight_decay=0).step()
    assert (param.min().item(), param.max().item()) == (0.5, 0.5)
