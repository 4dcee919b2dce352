import pytest
import torch

from opdock.ops import _rounding
from support.training import adamw, parameters, train


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.bfloat16, 1.0), (torch.float16, -1.0), (torch.float16, 2.0**-20)]
)
def test_a_small_decay_rounds_away_unless_it_is_on(kernel_calls, dtype, start):
    means = []
    for stochastic in (False, True):
        param = torch.full((50_000,), start, dtype=dtype)
        param.grad = torch.zeros_like(param)
        optimizer = adamw([param], lr=1e-4, weight_decay=1.0, stochastic_rounding=stochastic)
        for _ in range(200):
            optimizer.step()
        means.append(param.double().mean().item() / start)
    assert means[0] == 1
    assert means[1] == pytest.approx((1 - 1e-4) ** 200, abs=1e-3)
    assert kernel_calls["reference"] == 0


def test_it_leaves_torchs_generator_alone_and_replicas_equal():
    results = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        params = parameters([999], torch.bfloat16)
        results += train(adamw(params, stochastic_rounding=True), range(3))
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*results)


def test_noise_differs_between_tensors_steps_and_neighbours():
    like = torch.empty(100_000)
    draws = [_rounding.noise(like, *key) >> 16 for key in [(0, 1), (1, 1), (0, 2)]]
    draws += [draws[0].roll(1), _rounding.noise(like, 0, 1) & 0xFFFF]
    correlation = torch.corrcoef(torch.stack(draws).double()) - torch.eye(len(draws))
    assert correlation.abs().max() < 0.02


def test_noise_follows_a_parameters_place_in_the_optimizer(kernel_calls):
    def stepped(turns):
        params = [torch.ones(999, dtype=torch.bfloat16) for _ in range(3)]
        optimizer = adamw(
            [{"params": params[:2]}, {"params": params[2:]}], stochastic_rounding=True
        )
        for turn in turns:
            for index, param in enumerate(params):
                param.grad = torch.ones_like(param) if index in turn else None
            optimizer.step()
        return [tuple(param.tolist()) for param in params]

    together = stepped([{0, 1, 2}] * 2)
    assert len(set(together)) == 3
    assert stepped([{0}, {1}, {0}, {1}, {2}, {2}]) == together
    assert kernel_calls["reference"] == 0
