"""Attention under the rest of torch, and where torch's own attention serves."""

import logging

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import opdock
from attention.trials import (
    BOTH_KERNELS,
    assert_right,
    both_passes,
    check,
    dense_mask,
    inputs,
    masks,
    torchs,
)
from opdock import ops
from opdock.ops._builtin import _attention_in_torch
from opdock.ops._definition import definition
from support.devices import GPUS
from support.manual import code_blocks

cpu_only = pytest.mark.cpu_only
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.(script|trace)")  # torch's own


@cpu_only
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck's own doing
def test_opcheck(launches):
    tensors = inputs(20, value_size=8)
    options = True, 0.2, 0.5, *masks(*tensors[:2], 8).values(), torch.tensor(7)
    out, log_sums = torch.ops.opdock.attention(*tensors, *options)
    torch.library.opcheck(
        torch.ops.opdock.attention_backward.default, (out, out, log_sums, *tensors, *options)
    )
    leaves = [each.detach().requires_grad_() for each in tensors]
    torch.library.opcheck(torch.ops.opdock.attention.default, (*leaves, *options))
    assert set(launches) == set(BOTH_KERNELS)


@cpu_only
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_is_whole_and_drops_the_same_weights(launches, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for length in (70, 90):
        tensors, found = inputs(length), []
        options = {"causal": True, "dropout_p": 0.2, **masks(*tensors[:2], 16)}
        for function in (compiled, ops.attention):
            torch.manual_seed(0)
            found.append(both_passes(function, tensors, **options))
        assert all(map(torch.equal, *found))
    assert launches == BOTH_KERNELS * 4


@cpu_only
def test_autocast_lowers_it_as_it_does_torchs(kernel_runs):
    q, k, v = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out, grad_q, *_ = both_passes(ops.attention, [q, k, v.bfloat16()], causal=True)
    assert (out.dtype, grad_q.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(out, ops.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True))


def curvature(function, q, k, v):
    q = q.detach().requires_grad_()
    out = function(q, k, v, causal=True)
    (slope,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), q)[0]


@cpu_only
def test_where_torch_serves_its_plain_form_gives_second_derivatives():
    q, k, v = inputs(20)
    with sdpa_kernel(SDPBackend.MATH):
        found = curvature(ops.attention, q, k, v)
    assert_right([found], [curvature(torchs, q.double(), k.double(), v.double())])


@cpu_only
def test_second_derivatives_and_transforms(kernel_runs):
    q, k, v = inputs(20)
    exact = curvature(torchs, q.double(), k.double(), v.double())
    assert_right([curvature(ops.attention, q, k, v)], [exact])
    mapped = torch.vmap(lambda x: ops.attention(x, k, v, causal=True))(torch.stack([q, -q]))
    assert_right([mapped[1]], [torchs(-q, k, v, causal=True)])


@cpu_only
def test_flops_are_counted_as_for_torchs_attention(kernel_runs):
    def macs(function):
        tensors = inputs(64, size=64, heads=12, key_heads=12, batch=1)
        return opdock.flops.profile(torch.enable_grad()(both_passes), (function, tensors)).macs

    sdpa = torch.nn.functional.scaled_dot_product_attention
    assert macs(ops.attention) == macs(sdpa) == 3 * 6_291_456


@cpu_only
@pytest.mark.parametrize("causal", [False, True])
def test_torch_serves_one_query_and_float64(launches, causal):
    tensors = inputs(1, 70)
    check(tensors, causal=causal)
    check(tensors, causal=causal, key_mask=masks(*tensors[:2], 16)["key_mask"])
    exact = inputs(dtype=torch.float64)
    options = {"causal": causal, **masks(*exact[:2], 16)}
    torch.testing.assert_close(ops.attention(*exact, **options), torchs(*exact, **options))
    assert launches == []


@cpu_only
def test_the_kernel_serves_where_torch_would_do_needless_work(launches):
    tensors = inputs(256)
    check(tensors)
    check(inputs(), causal=True)
    assert launches == []
    check(tensors, causal=True)
    check(tensors, causal=True, key_mask=masks(*tensors[:2], 16)["key_mask"])
    check(inputs(256, value_size=24))
    assert launches == BOTH_KERNELS * 3


@cpu_only
def test_torch_serves_16_bits_only_with_instructions_for_them(launches):
    check(inputs(256, dtype=torch.bfloat16))
    assert launches == ([] if opdock.get_accelerator("cpu").supports("bf16") else BOTH_KERNELS)


@cpu_only
def test_torch_serves_where_no_kernel_can_be_built(monkeypatch, launches):
    monkeypatch.setattr(ops.load("attention"), "kernel", definition("attention").reference)
    tensors = inputs()
    check(tensors, causal=True, **masks(*tensors[:2], 16))
    assert launches == []


@pytest.mark.parametrize("device", GPUS)
def test_torch_serves_a_gpu_in_silence(monkeypatch, caplog, device):
    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")
    tensors = [each.to(device) for each in inputs(150)]
    given = masks(*tensors[:2], 32)
    check(tensors, causal=True)
    given |= {name: given[name].to(device) for name in ("key_mask", "block_mask")}
    check(tensors, causal=True, **given)
    assert "torch's own attention" in ops.load("attention", device).reason
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


@cpu_only
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("causal", "block_size"), [(False, 128), (True, 100), (True, 16)])
def test_flex_attentions_mask_is_ours_and_skips_all_that_it_can(causal, block_size):
    q, k, v = inputs(300, 390)
    given = masks(q, k, block_size)
    mask = _attention_in_torch.flex_mask(q, k, causal, *given.values())
    found = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    assert_right([found], [torchs(q.double(), k.double(), v.double(), causal=causal, **given)])
    blocks_alone = dense_mask(q, k, block_mask=given["block_mask"], block_size=block_size)
    needed = torch.nn.functional.max_pool2d(blocks_alone.float(), 128, ceil_mode=True).bool()
    assert torch.equal(mask.to_dense().bool(), needed.tril() if causal else needed)


@cpu_only
def test_a_flex_attention_that_fails_costs_only_speed(monkeypatch, caplog):
    """It is sent to the CPU, where it has no backward pass."""
    monkeypatch.setattr(ops.load("attention"), "kernel", definition("attention").reference)
    monkeypatch.setattr(_attention_in_torch, "_flex_serves", lambda q, v: True)
    monkeypatch.setattr(_attention_in_torch, "_refused", set())
    tensors = inputs()
    for _ in range(2):
        check(tensors, **masks(*tensors[:2], 16))
    assert sum("since FlexAttention failed" in each for each in caplog.messages) == 1


@cpu_only
def test_the_manuals_examples_run(launches):
    exec("\n".join(code_blocks("attention", "python")), {})
    assert launches.count("opdock_attention") == 3
