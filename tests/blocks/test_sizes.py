"""Small calls go to torch, large ones are threaded and streamed, and sizes are 64-bit."""

import pytest
import torch

import opdock
from blocks.trials import OPS, arguments, both_passes, trial
from opdock import ops
from opdock.ops._launch import Launcher
from opdock.testing._cases import cases
from support.large import aliased_tensor


@pytest.mark.parametrize("op", ["layer_norm", "bias_gelu", "swiglu"])
@pytest.mark.cpu_only
def test_torch_does_small_calls_and_the_kernel_larger_ones(monkeypatch, op):
    loaded, sizes = opdock.ops.load(op), []
    kernel = loaded.kernel
    monkeypatch.setattr(loaded, "kernel", lambda x, *rest: sizes.append(len(x)) or kernel(x, *rest))
    for seed in range(0, 60, 3):  # fp32, since torch's own 16-bit gradients are rougher
        trial(op, seed, (5, 33))
    getattr(ops, op)(torch.ones(1024, 1024))
    assert sizes == [1024]


@pytest.mark.parametrize("op", OPS)
def test_the_cases_of_opdock_check_reach_both_kernels(monkeypatch, op):
    names, launch = [], Launcher.rows
    monkeypatch.setattr(Launcher, "rows", lambda *a, **k: names.append(launch(*a, **k)))
    for case in cases(op, torch.get_default_device(), 1):
        names.clear()
        case.check()
        # The first of three finds the shapes of the results. A GPU also gets aligned rows.
        assert len(names) == (3 if torch.get_default_device().type == "cpu" else 6)


@pytest.mark.parametrize("op", OPS)
def test_results_that_bypass_the_cache_are_right(launches, op):
    trial(op, 0, (2, 520, 2056))  # fp32, and only every other row starts on a cache line
    assert len(launches) == 2


@pytest.mark.parametrize("op", OPS)
def test_the_number_of_threads_changes_no_bit(launches, op):
    given, found, threads = arguments(op, 3, (3, 111, 300)), [], torch.get_num_threads()
    grads = [torch.ones(3, 111, 300).cumsum(1)] * (1 + (given.get("residual") is not None))
    for count in (1, 3):
        torch.set_num_threads(count)
        try:
            found.append(both_passes(getattr(ops, op), given, grads))
        finally:
            torch.set_num_threads(threads)
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert len(launches) == 4


def test_rows_may_lie_more_than_2_to_the_32_bytes_apart(launches):
    """One tensor serves every op, since the simulated device fills all of a new one."""
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16)
    x = memory.as_strided((2, 64), (2**31, 1)).copy_(torch.arange(128).view(2, 64) % 7)
    for op in OPS:
        launches.clear()
        others = [torch.full((32,), 0.5)] * 2 if op == "rotary_embedding" else []
        function = getattr(ops, op)
        assert torch.equal(function(x, *others), function(x.contiguous(), *others)), op
        assert len(launches) == 2, op


@pytest.mark.slow
def test_the_last_of_more_than_2_to_the_31_elements_is_right(launches, monkeypatch):
    shape = (2**19 + 1, 4096)
    x, out = (aliased_tensor(shape[0] * shape[1], torch.float16).view(shape) for _ in range(2))
    x[-1], out[-2] = 3, 5
    monkeypatch.setattr("opdock.ops._builtin._norm.empty", lambda like: out)
    assert ops.rms_norm(x) is out
    assert out[-2:].unique(dim=1).tolist() == [[0], [1]]
    assert launches


@pytest.mark.parametrize("width", [64, 67])
def test_the_registered_rms_norm_gives_a_bias_its_gradient(launches, width):
    x, weight, bias = (torch.ones(n, requires_grad=True) for n in ((9, width), width, width))
    grad = torch.arange(9.0 * width).view(9, width)
    ops.load("rms_norm", x.device)
    torch.ops.opdock.rms_norm(x, weight, bias, None, 1e-6)[0].backward(grad)
    assert torch.equal(bias.grad, grad.sum(0))
    assert len(launches) == 2
