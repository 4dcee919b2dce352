"""Tests that each of two ranks runs. test_torchrun.py starts them."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

import opdock.distributed
from opdock.ops._multi_tensor import _step
from support.training import VISIBLE, make, randn

# torch 2.6 gives these about its own code.
pytestmark = pytest.mark.filterwarnings(
    "ignore:TypedStorage is deprecated", "ignore:DTensor random operators may not"
)


@pytest.fixture(autouse=True)
def _native_only(monkeypatch, mesh):
    monkeypatch.setattr(_step, "values_of", lambda *_: pytest.fail("a reference ran"))


@pytest.fixture(autouse=True)
def _fsdp2_on_the_cpu(monkeypatch):
    """In torch 2.6 it wants a stream's events, and an average that gloo lacks."""
    if not hasattr(torch.cpu.Stream, "record_event"):
        for name in ("record_event", "wait_event"):
            monkeypatch.setattr(torch.cpu.Stream, name, lambda *_: torch.cpu.Event(), raising=False)
        monkeypatch.setattr(
            "torch.distributed.fsdp._fully_shard._fsdp_collectives._get_gradient_divide_factors",
            lambda *_: (1, dist.get_world_size()),
        )


def network():
    """Over two ranks, the first layer's shards are uneven, and one of the last's is empty."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(7, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1))


def fit(model, optimizer, steps, share=None):
    norms = []
    for seed in steps:
        batch = randn((2, 8, 7), seed=seed)
        optimizer.zero_grad()
        (model(batch if share is None else batch[share]) - 3).square().mean().backward()
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return [whole(param) for param in model.parameters()], norms


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def hybrid(shape):
    return lambda model, _: fully_shard(
        model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
    )


WRAPPERS = {
    "ddp": lambda model, mesh: torch.nn.parallel.DistributedDataParallel(model),
    "fsdp2": lambda model, mesh: fully_shard(model, mesh=mesh),
    "two replicas of one shard": hybrid((2, 1)),
    "one replica of two shards": hybrid((1, 2)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", VISIBLE)
def test_two_ranks_train_as_one_process_does(mesh, kind, wrapper):
    alone, shared = network(), WRAPPERS[wrapper](network(), mesh)
    expected = fit(alone, make(kind, alone.parameters(), max_grad_norm=0.5), range(4))
    result = fit(
        shared, make(kind, shared.parameters(), max_grad_norm=0.5), range(4), dist.get_rank()
    )
    assert expected[1][0] > 0.5
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("kind", VISIBLE)
def test_a_distributed_checkpoint_resumes_exactly_and_on_one_process(mesh, kind):
    def start(is_sharded):
        model = fully_shard(network(), mesh=mesh) if is_sharded else network()
        return model, make(kind, model.parameters(), max_grad_norm=0.5, state_dtype=torch.float32)

    def state_of(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    def resumed(is_sharded, share):
        pair = start(is_sharded)
        state = state_of(pair)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return fit(*pair, range(2, 4), share)

    folder, first = os.path.join(os.environ["SHARED_FOLDER"], kind), start(True)
    fit(*first, range(2), dist.get_rank())
    for param, state in first[1].state.items():
        assert state["step"] == 2
        assert all(state[name].placements == param.placements for name in state.keys() - {"step"})
    dcp.save(state_of(first), checkpoint_id=folder)
    expected = fit(*first, range(2, 4), dist.get_rank())
    torch.testing.assert_close(resumed(True, dist.get_rank()), expected, rtol=0, atol=0)
    torch.testing.assert_close(resumed(False, None), expected)


def start_8_bit(mesh, bits=8):
    """Over two ranks, no shard ends at a block's end. One large tensor leaves a rank nothing."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 4099), torch.nn.Tanh(), torch.nn.Linear(4099, 1))
    model = model if mesh is None else fully_shard(model, mesh=mesh)
    return model, make("AdamW", model.parameters(), lr=1e-3, max_grad_norm=0.5, state_bits=bits)


def test_8_bit_state_trains_shards_as_fp32_trains_the_whole(mesh):
    model, optimizer = start_8_bit(mesh)
    result = fit(model, optimizer, range(4), dist.get_rank())
    torch.testing.assert_close(result, fit(*start_8_bit(None, 32), range(4)), rtol=0.01, atol=1e-4)
    for param in (model[0].weight, model[0].bias, model[2].weight):
        codes = optimizer.state[param]["exp_avg"]
        assert (codes.dtype, len(codes)) == (torch.uint8, -(-param.to_local().numel() // 256))


@pytest.mark.parametrize("flatten", [False, True])
def test_a_checkpoint_of_8_bit_shards_resumes_exactly_and_on_one_process(mesh, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(pair):
        return dict(zip(("model", "optim"), get_state_dict(*pair, options=options), strict=True))

    def resumed(pair):
        state = state_of(pair)
        dcp.load(state, checkpoint_id=folder)
        model, optim = state["model"], state["optim"]
        set_state_dict(*pair, model_state_dict=model, optim_state_dict=optim, options=options)
        return pair

    folder, first = os.path.join(os.environ["SHARED_FOLDER"], f"8-{flatten}"), start_8_bit(mesh)
    fit(*first, range(2), dist.get_rank())
    dcp.save(state_of(first), checkpoint_id=folder)
    expected = fit(*first, range(2, 4), dist.get_rank())
    result = fit(*resumed(start_8_bit(mesh)), range(2, 4), dist.get_rank())
    torch.testing.assert_close(result, expected, rtol=0, atol=0)

    model, optimizer = resumed(start_8_bit(None, bits=None))
    optimizer.param_groups[0]["state_bits"] = 8
    torch.testing.assert_close(fit(model, optimizer, range(2, 4)), expected, rtol=0.01, atol=1e-4)
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.uint8


def test_whole_8_bit_state_is_sharded_by_way_of_fp32(mesh):
    alone, in_fp32, shared = start_8_bit(None), start_8_bit(None, bits=None), start_8_bit(mesh)
    fit(*alone, range(2))
    with pytest.raises(ValueError, match="are for a whole tensor, and cannot be sharded"):
        shared[1].load_state_dict(alone[1].state_dict())
    for ours, theirs in zip(in_fp32, alone, strict=True):
        ours.load_state_dict(theirs.state_dict())
    model, optim = get_state_dict(*in_fp32)
    options = StateDictOptions(full_state_dict=True)
    set_state_dict(*shared, model_state_dict=model, optim_state_dict=optim, options=options)
    result = fit(*shared, range(2, 4), dist.get_rank())
    torch.testing.assert_close(result, fit(*alone, range(2, 4)), rtol=0.01, atol=1e-4)
    assert shared[1].state[shared[0][0].weight]["exp_avg"].dtype == torch.uint8


@pytest.mark.parametrize("kind", ["AdamW", "Lamb"])
def test_one_group_may_mix_shards_replicas_partial_gradients_and_plain_tensors(mesh, kind):
    placements = [Shard(1), None, Replicate(), Shard(0), Shard(0)]

    def spread(tensor, placement):
        return tensor if placement is None else distribute_tensor(tensor, mesh, [placement])

    plain = [randn((3, 5), seed=seed) for seed in range(5)]
    params = [spread(each.clone(), how) for each, how in zip(plain, placements, strict=True)]
    # On one rank alone, a shard is strided and must go through a copy.
    local = params[3].to_local()
    strided = torch.stack([local, local], -1)[..., 0] if dist.get_rank() else local
    params[3] = DTensor.from_local(strided, mesh, [Shard(0)], shape=(3, 5), stride=(5, 1))
    optimizers = [make(kind, each, max_grad_norm=1.0) for each in (plain, params)]
    for step in range(4):
        for index, (one, many) in enumerate(zip(plain, params, strict=True)):
            one.grad = randn((3, 5), seed=10 * step + index + 5)
            many.grad = spread(one.grad, placements[index])
        if step == 2:
            params[2].grad = DTensor.from_local(plain[2].grad / 2, mesh, [Partial()])
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(*(each.grad_norm for each in optimizers))
    torch.testing.assert_close(list(map(whole, params)), plain)
    torch.testing.assert_close(
        *(opdock.ops.grad_norm([p.grad for p in each]) for each in (params, plain))
    )


def test_shards_are_checked_once_and_autograd_sees_the_change(mesh, monkeypatch):
    model = fully_shard(network(), mesh=mesh)
    optimizer = make("AdamW", model.parameters(), stochastic_rounding=True)
    fit(model, optimizer, [0], dist.get_rank())
    monkeypatch.setattr(
        "opdock.ops._multi_tensor._rows.check_row", lambda *_: pytest.fail("checked again")
    )
    fit(model, optimizer, [1], dist.get_rank())
    loss = (model[0].weight * model[0].weight).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.to_local(), r"the exp_avg of parameter 0 .* has shape"),
        (lambda state: state.full_tensor(), "has device_mesh None"),
        (lambda state: state.redistribute(placements=[Shard(1)]), "has placements"),
    ],
)
def test_state_that_is_not_sharded_like_its_parameter_is_refused(mesh, spoil, message):
    model = fully_shard(network(), mesh=mesh)
    optimizer = make("AdamW", model.parameters())
    before, _ = fit(model, optimizer, [0], dist.get_rank())
    state = optimizer.state[model[0].weight]
    state["exp_avg"] = spoil(state["exp_avg"])
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert all(map(torch.equal, before, map(whole, model.parameters())))


def test_a_partial_parameter_is_refused(mesh):
    param = DTensor.from_local(torch.ones(3), mesh, [Partial()])
    param.grad = distribute_tensor(torch.ones(3), mesh, [Replicate()])
    with pytest.raises(ValueError, match="is a partial DTensor"):
        make("AdamW", [param]).step()


def test_a_rank_outside_a_mesh_steps_but_cannot_clip(mesh):
    first, plain = DeviceMesh("cpu", [0]), randn((3, 5))
    params = [distribute_tensor(plain.clone(), where, [Shard(0)]) for where in (first, mesh)]
    plain.grad = randn((3, 5), seed=1)
    for param in params:
        param.grad = distribute_tensor(plain.grad, param.device_mesh, [Shard(0)])
    for each in (params, [plain]):
        make("Lamb", each).step()
    torch.testing.assert_close(whole(params[1]), plain)
    if dist.get_rank() == 0:
        torch.testing.assert_close(params[0].to_local(), plain)
    else:
        with pytest.raises(opdock.OpdockError, match="rank 1 is outside"):
            make("Lamb", params, max_grad_norm=1.0).step()
    torch.testing.assert_close(whole(params[1]), plain)


def test_state_saved_whole_does_not_load_into_shards_nor_the_reverse(mesh):
    models = network(), fully_shard(network(), mesh=mesh)
    optimizers = [make("Adagrad", model.parameters()) for model in models]
    for one, other in (optimizers, reversed(optimizers)):
        with pytest.raises(ValueError, match="to change the sharding, load it with"):
            one.load_state_dict(other.state_dict())
