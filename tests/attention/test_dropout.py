"""Dropout in the CPU kernel."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attention.trials import assert_right, both_passes, check_dropout, inputs
from opdock import ops

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("kernel_runs")]


def seeded(seed, function, *args, **kwargs):
    torch.manual_seed(seed)
    return function(*args, **kwargs)


def kept(p, length=256):
    """All weights are equal and v is the identity, so the result shows each weight's factor."""
    q = torch.zeros(2, 2, length, 8)
    return ops.attention(q, q, torch.eye(length).expand(2, 2, -1, -1), dropout_p=p) * length


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_weights_are_dropped_at_that_rate_and_the_rest_are_scaled_up(p):
    factors = seeded(0, kept, p)
    assert factors.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert float((factors == 0).float().mean()) == pytest.approx(p, abs=0.004)


def test_no_two_queries_keys_heads_or_calls_are_alike():
    signs = torch.stack([seeded(0, kept, 0.5), kept(0.5), seeded(1, kept, 0.5)]).round() - 1
    for rows in (signs.view(-1, 256), signs.mT.reshape(-1, 256), signs.view(12, -1)):
        deviations = (rows @ rows.T).fill_diagonal_(0) / rows.size(1) ** 0.5
        assert deviations.abs().max() < 6
    assert signs.sum(-1).std() == pytest.approx(16, rel=0.05)


@pytest.mark.parametrize("p", [1e-12, 0.3, 1.0])
def test_both_passes_drop_what_the_reference_drops(p):
    check_dropout(inputs(150, 171), p, 48)


def test_it_follows_torchs_seed_on_any_number_of_threads(set_threads):
    tensors, found = inputs(200), []
    for seed, threads in ((1, 1), (1, 3), (2, 3)):
        set_threads(threads)
        found.append(seeded(seed, both_passes, ops.attention, tensors, dropout_p=0.2))
    assert torch.equal(found[0][0], found[1][0])
    assert_right(found[0], found[1])
    assert not torch.equal(found[1][0], found[2][0])


def test_without_it_no_random_number_is_drawn():
    before = torch.get_rng_state()
    ops.attention(*inputs())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_it_repeats_under_checkpointing(launches, use_reentrant):
    def block(*tensors):
        return ops.attention(*tensors, causal=True, dropout_p=0.3).square()

    def gradients(function):
        tensors = [each.requires_grad_() for each in inputs()]
        seeded(3, function, *tensors).sum().backward()
        return [each.grad for each in tensors]

    found = gradients(lambda *tensors: checkpoint(block, *tensors, use_reentrant=use_reentrant))
    assert launches.count("opdock_attention") == 2
    assert all(map(torch.equal, found, gradients(block)))
