"""The CPU's engines for matrix products, and the choice between them."""

import time

import pytest
import torch
from torch.nn import functional

import opdock
from opdock import _settings
from opdock.ops import _linear, _products

pytestmark = pytest.mark.cpu_only
FORWARD = _products.LAYOUTS["forward"]


@pytest.fixture
def used(monkeypatch):
    """The engines that ran."""
    names, unrounded = [], _products.Engine.unrounded
    monkeypatch.setattr(_products, "LEAST_MACS", 0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        _products.usable(dtype)
    monkeypatch.setattr(
        _products.Engine, "unrounded", lambda e, *a: names.append(e.name) or unrounded(e, *a)
    )
    return names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_layer_on_onednn_is_torchs_in_both_passes(monkeypatch, used, dtype, is_transposed):
    monkeypatch.setenv("OPDOCK_MATMUL", "onednn")
    x, weight, bias = torch.randn(2, 20, 48)[..., :24], torch.randn(33, 24), torch.randn(66)
    weight = weight.t().contiguous().t() if is_transposed else weight

    def both_passes(function, dtype):
        tensors = [each.to(dtype).detach().requires_grad_() for each in (x, weight, bias)]
        out = function(*tensors[:2], tensors[2][::2]).mul_(2)
        return [out, *torch.autograd.grad(out.sum() + out[0, 0].square().sum(), tensors)]

    found, wanted = both_passes(_linear.linear, dtype), both_passes(functional.linear, torch.double)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).abs().max() < 4 * torch.finfo(dtype).eps * theirs.abs().max()
    assert found[2].stride() == weight.stride()
    assert [name.removesuffix("-fp32") for name in used] == ["onednn"] * 3


def test_second_derivatives(monkeypatch, used):
    monkeypatch.setenv("OPDOCK_MATMUL", "onednn")
    x, weight = (torch.randn(20, 24, requires_grad=True) for _ in range(2))

    def curvature(function):
        (grad,) = torch.autograd.grad(function(x, weight, None).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().mean(), (x, weight))

    torch.testing.assert_close(curvature(_linear.linear), curvature(functional.linear))
    assert used


@pytest.mark.parametrize("shape", [(20, 700), (700, 20)])
def test_a_large_result_is_made_in_tiles(monkeypatch, used, shape):
    monkeypatch.setenv("OPDOCK_MATMUL", "onednn")
    monkeypatch.setattr(_products, "_TILE", 0)
    a, b, out = torch.randn(shape[0], 16), torch.randn(16, shape[1]), torch.full(shape, torch.nan)
    _products.multiply_into(out, a, b)
    _products.multiply_into(out, a, b, adds=True)
    torch.testing.assert_close(out, 2 * a @ b)
    assert used == ["onednn"] * 6


@pytest.mark.parametrize(
    ("seconds", "chosen"), [((1, 0.4), "onednn"), ((1, 0.95), "torch"), ((1, 50), "torch")]
)
def test_the_faster_engine_is_chosen_unless_its_lead_could_be_noise(monkeypatch, seconds, chosen):
    clock, costs = [0.0], dict(zip(("torch", "onednn"), seconds, strict=True))
    _products.usable(torch.float32)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    monkeypatch.setattr(_products.Engine, "__call__", lambda e, *_: clock.append(costs[e.name]))
    monkeypatch.setattr(_products, "_fastest", _products._fastest.__wrapped__)
    assert _products.choose(torch.float32, FORWARD).name == chosen


def test_a_pin_or_deterministic_algorithms_measure_nothing(monkeypatch):
    monkeypatch.setattr(_products, "_fastest", None)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert _products.choose(torch.bfloat16, FORWARD).name == "torch"
    monkeypatch.setenv("OPDOCK_MATMUL", "torch-fp32")
    assert _products.choose(torch.bfloat16, FORWARD).name == "torch-fp32"
    assert _products.choose(torch.float32, FORWARD).name == "torch"
    monkeypatch.setenv("OPDOCK_MATMUL", "mkl")
    with pytest.raises(opdock.OpdockError, match="auto, torch, torch-fp32, onednn, onednn-fp32"):
        _products.choose(torch.float32, FORWARD)


def test_onednn_is_left_out_where_the_program_has_turned_it_off(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_mkldnn_enabled", lambda: False)
    monkeypatch.setattr(_products, "_timed", None)
    assert _products.choose(torch.float32, FORWARD).name == "torch"


def test_the_variable_takes_the_name_of_every_engine():
    assert tuple(each.name for each in _products.ENGINES) == _settings.MATMUL_ENGINES
