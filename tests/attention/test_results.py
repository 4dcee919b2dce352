"""The CPU kernel beside torch's attention in float64."""

import pytest
import torch

from attention.trials import (
    BOTH_KERNELS,
    assert_right,
    both_passes,
    check,
    draw,
    inputs,
    masks,
    torchs,
)
from opdock import ops

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("kernel_runs")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size"),
    [
        (1, 1, 1, 1),
        (1, 130, 64, 64),
        (17, 3, 7, 33),
        (64, 64, 32, 8),
        (131, 65, 80, 80),
        (65, 200, 9, 5),
        (300, 300, 4, 4),
    ],
)
def test_lengths_and_sizes_around_tiles(launches, queries, keys, size, value_size, causal, dtype):
    check(inputs(queries, keys, size, value_size, dtype=dtype), causal=causal)
    assert launches == BOTH_KERNELS


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("block_size", [1, 5, 16, 64, 100, 128, 1000])
def test_all_masks_together(block_size, causal):
    tensors = inputs(150, 171)
    check(tensors, causal=causal, scale=-0.3, **masks(*tensors[:2], block_size))


@pytest.mark.parametrize("shape", [(5, 5), (1, 5, 5)])
def test_heads_may_share_a_block_mask(shape):
    check(inputs(), block_mask=(draw(*shape) < 0).mT, block_size=16)


def test_causal_is_torchs_is_causal_at_unequal_lengths():
    for tensors in (inputs(5, 70, key_heads=4), inputs(70, 5, key_heads=4)):
        theirs = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
        torch.testing.assert_close(ops.attention(*tensors, causal=True), theirs)


def test_a_query_with_no_key_gives_zeros_as_torch_does():
    key_mask = torch.arange(70) >= torch.tensor([[20], [70]])
    out, grad_q, *_ = both_passes(ops.attention, inputs(), causal=True, key_mask=key_mask)
    assert not any(x.any() for each in (out, grad_q) for x in (each[0, :, :20], each[1]))
    check(inputs(), causal=True, key_mask=key_mask)


def test_padding_and_masked_blocks_are_never_read():
    q, k, v = inputs(64)
    options = {"key_mask": (torch.arange(64) < 50).expand(2, -1), "block_size": 16}
    options["block_mask"] = torch.tensor([True, False, True, True]).expand(4, -1)
    before = both_passes(ops.attention, [q, k, v], **options)
    for each in (k, v):
        each[:, :, 16:32] = each[:, :, 50:] = torch.nan
    assert all(map(torch.equal, both_passes(ops.attention, [q, k, v], **options), before))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_query_spoils_its_own_row_alone(value):
    q, k, v = inputs()
    q[1, 2, 33, 4] = value
    assert torch.equal(ops.attention(q, k, v).isnan(), torchs(q, k, v).isnan())


def test_scores_far_beyond_the_range_of_exp():
    q, k, v = inputs(130)
    q, k = (q * 40).round(), (k * 40).round()  # so that fp32 holds each score exactly
    assert_right([ops.attention(q, k, v)], [torchs(q.double(), k.double(), v.double())])


def test_transposed_tensors_are_read_in_place_and_results_lie_as_they_do(monkeypatch):
    q, k, v = (each.transpose(1, 2) for each in draw(2, 70, 3, 4, 16).unbind(2))
    (launcher,) = ops.load("attention").kernel.args
    monkeypatch.setattr(launcher, "_copies", False)  # so it raises where it would copy
    for each in both_passes(ops.attention, [q, k, v], causal=True):
        assert each.transpose(1, 2).is_contiguous()
    for each in both_passes(ops.attention, [x.contiguous() for x in (q, k, v)], causal=True):
        assert each.is_contiguous()


def test_any_other_strides():
    q, k, v = draw(2, 4, 16, 70).mT, draw(1, 1, 70, 16).expand(2, 4, -1, -1), draw(2, 4, 70, 32)
    check([q, k, v[..., ::2]], key_mask=(draw(70, 2) < 1).T)
    ops.attention(q.requires_grad_(), k, v).sum().backward()  # whose gradient is expanded
    assert_right([q.grad], torch.autograd.grad(torchs(q, k, v).sum(), q))


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_threads_share_one_key_head(set_threads, threads):
    set_threads(threads)
    for dtype in (torch.float32, torch.bfloat16):
        check(inputs(200, key_heads=1, dtype=dtype), causal=True)


def test_memory_is_linear_in_the_length():
    length = 4096
    tensors = inputs(length, size=8, heads=1, key_heads=1, batch=1)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        both_passes(ops.attention, tensors, causal=True, dropout_p=0.1)
    largest = max(each.self_cpu_memory_usage for each in profile.events())
    assert 0 < largest < 2 * length * 512 * torch.get_num_threads()
