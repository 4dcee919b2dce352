import ctypes
import struct
import threading

import psutil
import pytest
import torch

import opdock
from opdock.ops import _libraries
from opdock.ops._multi_tensor import _host

THREADS, SIZE = 3, 1_000_003
Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Parallel = ctypes.CFUNCTYPE(None, Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@pytest.fixture(autouse=True)
def _no_compiler_and_no_reference(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)


def adamw_in_float64(weight, grads, lr, decay):
    weight, mean, square = weight.double(), 0, 0
    for step, grad in enumerate(map(torch.Tensor.double, grads), 1):
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad * grad
        scale = (square / (1 - 0.999**step)).sqrt() + 1e-8
        weight = weight * (1 - lr * decay) - lr * mean / (1 - 0.9**step) / scale
    return weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_adamw_steps_with_the_wheels_kernel_as_float64_does(dtype):
    weights = [torch.randn(size).to(dtype) for size in (SIZE // 4, 17)]
    grads = [[torch.randn_like(each) for _ in range(2)] for each in weights]
    params = [each.clone().requires_grad_() for each in weights]
    optimizer = opdock.optim.AdamW(params, lr=0.1, weight_decay=0.1, state_dtype=torch.float32)
    for step in range(2):
        for param, its_grads in zip(params, grads, strict=True):
            param.grad = its_grads[step]
        optimizer.step()
    assert opdock.ops.load("adam").origin == "prebuilt"
    within = 4 * torch.finfo(dtype).eps
    for param, weight, its_grads in zip(params, weights, grads, strict=True):
        wanted = adamw_in_float64(weight, its_grads, lr=0.1, decay=0.1)
        torch.testing.assert_close(param.detach().double(), wanted, rtol=within, atol=within)


def test_a_kernel_runs_on_each_of_torchs_threads_and_starts_none(monkeypatch):
    entry, count = struct.unpack("Pq", _libraries.torch_threads())
    ran_on = set()

    @Parallel
    def watched(task, data, threads, flags):
        noting = Task(lambda data: ran_on.add(threading.get_native_id()) or task(data))
        Parallel(entry)(noting, data, threads, flags)

    address = ctypes.cast(watched, ctypes.c_void_p).value
    monkeypatch.setattr(_host, "torch_threads", lambda: struct.pack("Pq", address, count))
    param = torch.zeros(SIZE, requires_grad=True)
    param.grad = torch.ones(SIZE) + 1  # torch starts its threads
    torchs_threads = {each.id for each in psutil.Process().threads()}
    opdock.optim.AdamW([param], lr=0.5).step()
    assert len(ran_on) == THREADS
    assert ran_on <= torchs_threads
    torch.testing.assert_close(param.detach(), torch.full((SIZE,), -0.5))


def test_a_block_and_its_gradient_are_float64s():
    x, weight, grad = torch.randn(301, 517), torch.randn(517), torch.randn(301, 517)

    def results(norm, dtype):
        inputs = [each.to(dtype).requires_grad_() for each in (x.clone(), weight.clone())]
        y = norm(*inputs)
        return [each.double() for each in (y, *torch.autograd.grad(y, inputs, grad.to(dtype)))]

    ours = results(lambda x, w: opdock.ops.rms_norm(x, w, eps=1e-6), torch.float32)
    wanted = results(lambda x, w: x * (x.square().mean(1, True) + 1e-6).rsqrt() * w, torch.float64)
    assert opdock.ops.load("rms_norm").origin == "prebuilt"
    torch.testing.assert_close(ours, wanted, rtol=1e-4, atol=1e-4)


def test_the_memory_figures_follow_what_is_allocated(caplog):
    cpu, size = opdock.get_accelerator("cpu"), 256 << 20
    before = cpu.memory_allocated()
    held = torch.ones(size // 4)
    assert before + 0.9 * held.nbytes < cpu.memory_allocated() < before + 2 * size
    del held
    assert cpu.max_memory_allocated() > before + 0.9 * size
    assert 0 < opdock.host.available_memory() < opdock.host.total_memory()
    cpu.reset_peak_memory_stats()
    is_reset = cpu.max_memory_allocated() < before + 0.9 * size
    assert is_reset != ("only Linux can reset" in caplog.text)


@pytest.mark.skipif("sys.platform == 'linux'", reason="Linux builds them")
def test_an_extension_is_refused_with_the_reason(tmp_path):
    (tmp_path / "empty.cpp").touch()
    with pytest.raises(opdock.BuildError, match="extensions are not built on"):
        opdock.load_extension("empty", [tmp_path / "empty.cpp"])
