"""`offload=True`, beside ordinary runs of the same optimizer."""

import copy
import io
import os

import pytest
import torch

import opdock
from opdock.optim import _offload, _offload_memory
from support.devices import GPUS
from support.manual import code_blocks
from support.programs import ROOT
from support.training import adamw, give_gradients, parameters, randn, train

MASTER = "offloaded_master"
SHAPES = [(9, 11), (40,), (), (0,), (3, 5, 7), (300,), (64,), (8, 8), (50,), (70,)]
LARGE = [(70, 64), (5,), (4097,)]  # two of them get 8-bit state
sim = pytest.mark.sim


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(_offload, "_BUCKET_BYTES", 256)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def pair(dtype=torch.float32, shapes=SHAPES, device="sim", **options):
    """An offloaded optimizer, and an ordinary one for fp32 copies of its parameters on the CPU."""
    params = parameters(shapes, dtype, device)
    twins = [torch.nn.Parameter(param.detach().cpu().float()) for param in params]
    return adamw(params, offload=True, **options), adamw(twins, **options)


def step_both(offloaded, ordinary, seeds, has_gradient=lambda seed, index: True):
    for seed in seeds:
        give_gradients(params_of(offloaded), seed)
        for index, (param, twin) in enumerate(
            zip(*map(params_of, (offloaded, ordinary)), strict=True)
        ):
            twin.grad = param.grad.to(twin)
            if not has_gradient(seed, index):
                param.grad = twin.grad = None
        offloaded.step()
        ordinary.step()


def assert_alike(offloaded, ordinary, **tolerance):
    """Bit for bit by default: the parameters after rounding, and the state."""

    def check(ours, theirs):
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), **tolerance or {"rtol": 0, "atol": 0})

    for param, twin in zip(params_of(offloaded), params_of(ordinary), strict=True):
        check(param, twin.to(param.dtype))
        state = offloaded.state.get(param, {})
        assert state.keys() - {MASTER} == ordinary.state.get(twin, {}).keys() - {MASTER}
        for name, value in state.items():
            check(value, ordinary.state[twin].get(name, twin))


def is_all_pinned(optimizer):
    held = [x for state in optimizer.state.values() for name, x in state.items() if name != "step"]
    return bool(held) and all(each.is_pinned() for each in held if each.numel())


def reopened(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "maximize": True}, {"state_dtype": torch.bfloat16}]
)
def test_masters_follow_fp32_adam_bit_for_bit(device, dtype, options):
    offloaded, ordinary = pair(dtype, device=device, **options)
    step_both(offloaded, ordinary, range(3))
    assert_alike(offloaded, ordinary)
    assert is_all_pinned(offloaded)


@sim
def test_the_cpus_kernel_steps_every_parameter_and_the_device_holds_nothing(kernel_calls):
    params = parameters(SHAPES, torch.bfloat16, "sim")
    give_gradients(params, 0)
    before = torch.sim.memory_allocated()
    optimizer = opdock.optim.Adam(params, offload=True)
    optimizer.step()
    assert torch.sim.memory_allocated() == before
    assert (kernel_calls["native"], kernel_calls["reference"]) == (len(SHAPES), 0)
    assert kernel_calls["calls"] > 3  # buckets
    optimizer.zero_grad()
    assert torch.sim.memory_allocated() == before - sum(param.nbytes for param in params)


@sim
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_8_bit_state_is_offloaded_too(dtype):
    offloaded, ordinary = pair(dtype, LARGE, state_bits=8)
    step_both(offloaded, ordinary, range(3))
    assert_alike(offloaded, ordinary)
    assert offloaded.state[params_of(offloaded)[0]]["exp_avg"].dtype == torch.uint8
    assert is_all_pinned(offloaded)


@sim
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wider_parameters_keep_their_dtype(dtype):
    offloaded = adamw(parameters(SHAPES[:3], dtype, "sim"), offload=True)
    ordinary = adamw(parameters(SHAPES[:3], dtype))
    step_both(offloaded, ordinary, range(2))
    assert_alike(offloaded, ordinary)


@sim
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_and_gradients_may_have_any_layout(dtype):
    offloaded, ordinary = pair(dtype, [(2, 3, 4, 5), (6, 7), (5, 4)])
    first, second, third = params_of(offloaded)
    first.data = first.data.contiguous(memory_format=torch.channels_last)
    second.data = second.data.repeat_interleave(2, 1)[:, ::2]
    step_both(offloaded, ordinary, range(2))
    third.data = third.data.t().contiguous().t()
    step_both(offloaded, ordinary, range(2, 4))
    assert_alike(offloaded, ordinary)


@sim
def test_gradients_may_come_and_go():
    offloaded, ordinary = pair(torch.bfloat16)
    step_both(offloaded, ordinary, range(7), lambda seed, i: i != 1 and seed and (seed + i) % 3)
    assert_alike(offloaded, ordinary)
    assert params_of(offloaded)[1] not in offloaded.state


@sim
def test_groups_devices_clipping_and_a_scheduler_together():
    def make(devices, **options):
        params = [parameters(SHAPES, device=devices[i % len(devices)])[i] for i in range(10)]
        groups = [{"params": params[:6]}, {"params": params[6:8], "lr": 0.3, "offload": False}]
        optimizer = adamw(groups, max_grad_norm=0.5, **options)
        optimizer.add_param_group({"params": params[8:], "max_grad_norm": None, "eps": 0.1})
        return optimizer

    offloaded, ordinary = make(["sim:0", "sim:1", "cpu"], offload=True), make(["cpu"])
    schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (offloaded, ordinary)]
    for seed in range(3):
        step_both(offloaded, ordinary, [seed])
        for schedule in schedules:
            schedule.step()
    assert_alike(offloaded, ordinary, rtol=1e-6, atol=1e-7)
    assert offloaded.grad_norm.item() == pytest.approx(ordinary.grad_norm.item())
    homes = [offloaded.state[param]["exp_avg"].device.type for param in params_of(offloaded)]
    assert homes == [*["cpu"] * 6, "sim", "sim", "cpu", "cpu"]


@sim
def test_it_equals_the_devices_own_kernel_with_clipping_and_a_rate_on_the_device():
    rate = torch.tensor(0.125, device="sim")
    offloaded, ordinary = (
        adamw(parameters(SHAPES, device="sim"), lr=rate, max_grad_norm=0.5, offload=offload)
        for offload in (True, False)
    )
    step_both(offloaded, ordinary, range(3))
    assert_alike(offloaded, ordinary)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_on_the_cpu_are_stepped_as_without_it(dtype):
    offloaded = adamw(parameters(SHAPES, dtype), offload=True, max_grad_norm=0.5)
    ordinary = adamw(parameters(SHAPES, dtype), max_grad_norm=0.5)
    step_both(offloaded, ordinary, range(2))
    assert_alike(offloaded, ordinary)
    assert offloaded.state_dict()["param_groups"] == ordinary.state_dict()["param_groups"]


@sim
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.float32, {"fused": True}), (torch.float16, {})],
)
def test_grad_scaler_unscales_and_skips(dtype, options):
    offloaded, ordinary = pair(dtype, SHAPES[:3], **options)
    scaler = torch.amp.GradScaler("sim", init_scale=64.0)
    scaler.scale(torch.ones((), device="sim"))
    for seed, overflows in enumerate([True, False, True, False]):
        give_gradients(params_of(offloaded), seed)
        for param, twin in zip(params_of(offloaded), params_of(ordinary), strict=True):
            twin.grad = param.grad.cpu().float()
            param.grad *= scaler.get_scale()
        if overflows:
            params_of(offloaded)[1].grad[3] = torch.inf
        else:
            ordinary.step()
        scaler.step(offloaded)
        scaler.update()
    assert scaler.get_scale() == 16
    assert_alike(offloaded, ordinary)


CHANGES = {
    "in place": lambda p: p.detach().mul_(2),
    "through data": lambda p: p.data.clamp_(-0.5, 0.5),
    "one element": lambda p: p.data[3, 4].fill_(7),
    "the last element": lambda p: p.data[-1, -1].fill_(7),
    "negated": lambda p: p.data.neg_(),
    "reordered": lambda p: p.data.copy_(p.data.flip(0)),
    "transposed": lambda p: setattr(p, "data", p.data.t()),
    "replaced": lambda p: setattr(p, "data", torch.ones_like(p)),
}


@sim
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_between_steps_is_kept_and_so_are_the_other_elements_digits(dtype, change):
    offloaded, ordinary = pair(dtype, [(12, 12), (5,)])
    step_both(offloaded, ordinary, range(2))
    param, twin = params_of(offloaded)[0], params_of(ordinary)[0]
    CHANGES[change](param)
    twin.data = torch.where(twin.to(dtype) == param.cpu(), twin, param.cpu()).detach().contiguous()
    step_both(offloaded, ordinary, [2])
    assert_alike(offloaded, ordinary)


@sim
def test_weights_that_have_not_changed_are_not_fetched(monkeypatch):
    offloaded, _ = pair(torch.bfloat16)
    params, fetched = train(offloaded, [0]), []
    monkeypatch.setattr(_offload, "refresh", lambda master, param, buffer: fetched.append(param))
    params[4].data.neg_()
    train(offloaded, [1, 2])
    assert list(map(id, fetched)) == [id(params[4])]


@sim
@pytest.mark.parametrize("reset", ["clear", "zero", "move"])
def test_a_program_may_reset_or_move_the_state(reset):
    offloaded, ordinary = pair()
    step_both(offloaded, ordinary, [0])
    for optimizer in (offloaded, ordinary):
        for param, state in optimizer.state.items():
            if reset == "clear":
                state.clear()
            for name, value in state.items():
                state[name] = value.zero_() if reset == "zero" else value.to(param.device)
    step_both(offloaded, ordinary, [1])
    assert_alike(offloaded, ordinary)
    assert is_all_pinned(offloaded)


@sim
def test_it_can_be_switched_and_the_model_moved_during_a_run():
    offloaded, ordinary = pair()
    stages = [(False, "sim"), (True, "sim"), (False, "sim"), (True, "cpu"), (True, "sim:1")]
    for seed, (offload, device) in enumerate(stages):
        offloaded.param_groups[0]["offload"] = offload
        for param in params_of(offloaded):
            param.data = param.data.to(device)
        step_both(offloaded, ordinary, [seed])
    assert_alike(offloaded, ordinary)
    assert is_all_pinned(offloaded)


# Checkpoints


@sim
@pytest.mark.parametrize("order", ["weights first", "state first", "on the CPU first", "deepcopy"])
@pytest.mark.parametrize("options", [{}, {"state_bits": 8}])
def test_a_resumed_bf16_run_is_the_uninterrupted_one(order, options):
    whole, _ = pair(torch.bfloat16, LARGE, **options)
    weights = [param.detach().clone() for param in train(whole, range(2))]
    resumed, _ = pair(torch.bfloat16, LARGE, "cpu" if "CPU" in order else "sim", **options)
    if "weights" not in order:
        resumed.load_state_dict(reopened(whole.state_dict()))
    for param, saved in zip(params_of(resumed), weights, strict=True):
        param.data = saved
    if "weights" in order:
        resumed.load_state_dict(whole.state_dict())  # which it must not share
    if order == "deepcopy":
        resumed = copy.deepcopy(whole)
    step_both(resumed, whole, range(2, 4))
    assert_alike(resumed, whole)
    assert is_all_pinned(resumed)


@sim
@pytest.mark.parametrize("options", [{}, {"state_bits": 8}])
def test_checkpoints_go_both_ways_and_never_through_the_device(options):
    offloaded, ordinary = pair(shapes=LARGE, **options)
    step_both(offloaded, ordinary, range(2))
    ours, theirs = reopened(offloaded.state_dict()), reopened(ordinary.state_dict())
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    assert ours["param_groups"] == theirs["param_groups"]

    again = adamw(params_of(offloaded), offload=True, **options)
    torch.sim.reset_peak_memory_stats()
    again.load_state_dict(theirs)
    again.state_dict()
    assert torch.sim.max_memory_allocated() == torch.sim.memory_allocated()
    assert is_all_pinned(again)
    step_both(again, ordinary, [2])
    assert_alike(again, ordinary)

    on_device = adamw(params_of(again), **options)
    on_device.load_state_dict(again.state_dict())
    step_both(on_device, ordinary, [3])
    assert_alike(on_device, ordinary)
    assert not any(x.is_cpu for state in on_device.state.values() for x in state.values())


@sim
@pytest.mark.parametrize(("saved", "loaded"), [(None, 8), (8, None)])
def test_state_changes_its_bits_as_it_is_loaded(saved, loaded):
    _, source = pair(shapes=LARGE, state_bits=saved)
    train(source, [0])
    offloaded, ordinary = pair(shapes=LARGE, state_bits=loaded)
    for optimizer in (offloaded, ordinary):
        optimizer.load_state_dict(source.state_dict())
    assert is_all_pinned(offloaded)
    step_both(offloaded, ordinary, [1])
    assert_alike(offloaded, ordinary)


@sim
@pytest.mark.parametrize("kind", [opdock.optim.AdamW, torch.optim.AdamW])
def test_a_bf16_run_goes_on_without_offload_and_comes_back(kind):
    offloaded, _ = pair(torch.bfloat16, SHAPES[:2])
    params = train(offloaded, [0])
    ordinary = kind(params)
    ordinary.load_state_dict(reopened(offloaded.state_dict()))
    assert kind is torch.optim.AdamW or MASTER not in ordinary.state[params[0]]
    train(ordinary, [1])
    twins = adamw([torch.nn.Parameter(param.detach().cpu().float()) for param in params])
    for optimizer in (offloaded, twins):
        optimizer.load_state_dict(ordinary.state_dict())
    step_both(offloaded, twins, [2])
    assert_alike(offloaded, twins)
    assert offloaded.state[params[0]]["step"] == 3


@sim
def test_a_saved_file_holds_the_state_and_no_more():
    offloaded, _ = pair(torch.bfloat16, [(33_000,)])
    train(offloaded, [0])
    file = io.BytesIO()
    torch.save(offloaded.state_dict(), file)
    assert 0 < len(file.getvalue()) - 12 * 33_000 < 4096


@sim
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_that_a_loader_filled_in_place_is_not_copied(dtype):
    offloaded, _ = pair(dtype, SHAPES[:1])
    (param,) = train(offloaded, [0])
    before = dict(offloaded.state[param])
    offloaded.load_state_dict(offloaded.state_dict())
    assert all(offloaded.state[param][name] is before[name] for name in ("exp_avg", MASTER))


@sim
def test_a_stored_checkpoint_resumes():
    sample = torch.load(ROOT / "tests/stored/offloaded-adamw-1.pt", weights_only=True)
    params = [torch.nn.Parameter(each.to("sim")) for each in sample["params"]]
    optimizer = opdock.optim.AdamW(params, offload=True)
    optimizer.load_state_dict(sample["state_dict"])
    for param, grad in zip(params, sample["grads"], strict=True):
        param.grad = grad.to("sim")
    optimizer.step()
    masters = [optimizer.state[param][MASTER] for param in params]
    torch.testing.assert_close(masters, sample["next"], rtol=1e-6, atol=0)


@sim
def test_torchs_distributed_checkpoint_resumes_it(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as named

    whole, resumed = (pair(torch.bfloat16, SHAPES[:2])[0] for _ in range(2))
    models = [torch.nn.ParameterList(params_of(each)) for each in (whole, resumed)]
    train(whole, range(2))
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save(named.get_optimizer_state_dict(models[0], whole), checkpoint_id=tmp_path)
    models[1].load_state_dict(models[0].state_dict())
    loaded = named.get_optimizer_state_dict(models[1], resumed)
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.load(loaded, checkpoint_id=tmp_path)
    named.set_optimizer_state_dict(models[1], resumed, loaded)
    step_both(resumed, whole, [2])
    assert_alike(resumed, whole)


# Bad input


def assert_refused(optimizer, error, words):
    before = [param.detach().clone() for param in params_of(optimizer)]
    with pytest.raises(error, match=words):
        optimizer.step()
    assert all(map(torch.equal, params_of(optimizer), before))
    assert not optimizer.state


def refuse_to_pin(tensor, pin=torch.Tensor.pin_memory):
    if tensor.nbytes > 4:
        raise RuntimeError("CUDA error: out of memory")
    return pin(tensor)


@sim
@pytest.mark.parametrize("cause", ["are available", "allocating them failed"])
def test_too_little_host_memory_changes_nothing_in_any_group(cause, monkeypatch):
    def make(device, **options):
        on_host, small, large = parameters([(3,), (4,), (100_000,)], device=device)
        groups = [{"params": [on_host], "offload": False}, {"params": [small]}, {"params": [large]}]
        return adamw(groups, **options)

    offloaded, ordinary = make("sim", offload=True), make("cpu")
    give_gradients(params_of(offloaded), 0)
    train(source := make("cpu"), [0])
    with monkeypatch.context() as patch:
        if cause == "are available":
            patch.setattr(opdock.host, "available_memory", lambda: 500_000)
        else:
            patch.setattr(torch.Tensor, "pin_memory", refuse_to_pin)
        words = f"(?s)too little memory.* MiB of pinned memory, and .*{cause}.*state_bits=8"
        assert_refused(offloaded, opdock.OpdockError, words)
        with pytest.raises(opdock.OpdockError, match=words):
            offloaded.load_state_dict(source.state_dict())
        assert not offloaded.state
    step_both(offloaded, ordinary, [0])
    assert_alike(offloaded, ordinary)


def test_pinned_memory_is_taken_in_powers_of_two_with_little_waste():
    layer = [768 * 2304, 2304, 768 * 768, 768, 768 * 3072, 3072, 768 * 3072, 768]
    sizes = [4 * size for size in [50257 * 768, 1024 * 768, *layer * 12] * 3]  # GPT-2's state
    slabs = _offload_memory._pack(sizes)
    assert sorted(index for _, offsets in slabs for index in offsets) == list(range(len(sizes)))
    for size, offsets in slabs:
        ends = [offset + sizes[index] for index, offset in offsets.items()]
        assert (size.bit_count(), [0, *ends[:-1]]) == (1, list(offsets.values()))
        assert ends[-1] <= size
    assert sum(size for size, _ in slabs) < 1.02 * sum(sizes)


@sim
def test_a_bad_tensor_in_a_later_bucket_is_named_before_anything_changes():
    offloaded, _ = pair()
    params = params_of(offloaded)
    give_gradients(params, 0)
    params[8].grad.untyped_storage().resize_(0)
    assert_refused(offloaded, ValueError, "gradient of parameter 8 of group 0 has had its storage")
    give_gradients(params, 0)
    params[8].data = params[8].data[1:]
    assert_refused(offloaded, ValueError, "gradient of parameter 8 of group 0 has shape")
    train(offloaded, [0])
    offloaded.state[params[9]]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match="exp_avg of parameter 9 of group 0 has shape"):
        offloaded.step()
    assert offloaded.state[params[0]]["step"] == 1


@sim
def test_parameters_that_share_memory_are_refused():
    whole = randn(10).to("sim")
    params = [torch.nn.Parameter(whole[:6]), torch.nn.Parameter(whole[5:])]
    give_gradients(params, 0)
    words = "parameter 0 of group 0 and parameter 1 of group 0 lie in the same memory"
    assert_refused(adamw(params, offload=True), opdock.OpdockError, words)


@sim
def test_a_graph_cannot_capture_it(monkeypatch):
    offloaded, _ = pair()
    give_gradients(params_of(offloaded), 0)
    monkeypatch.setattr(torch.sim, "is_current_stream_capturing", lambda: True)
    assert_refused(offloaded, opdock.OpdockError, "step outside the graph")


@sim
def test_shards_on_a_device_are_sent_to_fsdps_own_offload(monkeypatch):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "sim")
        param = torch.nn.Parameter(DTensor.from_local(randn(4).to("sim"), mesh, [Shard(0)]))
        param.grad = torch.ones_like(param)
        with pytest.raises(opdock.OpdockError, match=r"(?s)is a DTensor.*CPUOffloadPolicy"):
            adamw([param], offload=True).step()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("kind", "options", "error", "words"),
    [
        ("AdamW", {"offload": "cpu"}, TypeError, "True or False"),
        ("Adam", {"offload": True, "differentiable": True}, ValueError, "differentiable"),
        ("Lion", {"offload": True}, ValueError, "Lion has no offload"),
    ],
)
def test_bad_options_are_refused(kind, options, error, words):
    with pytest.raises(error, match=words):
        getattr(opdock.optim, kind)([{"params": parameters([(2,)]), **options}])


@sim
def test_the_manuals_model_fits_only_with_offload(site):
    variables = {"OPDOCK_CACHE_DIR": os.environ["OPDOCK_CACHE_DIR"], "OPDOCK_REQUIRE_NATIVE": "1"}
    site.run("\n".join(code_blocks("offload")), **variables)
