"""`state_bits=8`: its kernels, how near it stays to fp32, and its checkpoints."""

import copy
import io

import pytest
import torch

import opdock
from opdock.ops._multi_tensor import _codes
from support.devices import DEVICES
from support.training import (
    DTYPES,
    adamw,
    assert_rounded,
    give_gradients,
    parameters,
    randn,
    train,
    wide,
)

MOMENTS = ("exp_avg", "exp_avg_sq")
SHAPES = [(70, 61), 100]


@pytest.fixture(autouse=True)
def native_only(monkeypatch):
    """Call it to allow the reference again."""
    monkeypatch.setattr(
        "opdock.ops._multi_tensor._step._reference_row", lambda *_: pytest.fail("the reference ran")
    )
    return monkeypatch.undo


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.empty(0, device=request.param).device


def moments(optimizer, param):
    held = [optimizer.state[param][name].cpu() for name in MOMENTS]
    return _codes.decode(held, param.shape) if held[0].dtype == torch.uint8 else held


def everything(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [each.clone() for p in params for each in (p, *optimizer.state.get(p, {}).values())]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copies(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def assert_one_code_away(found, exact):
    """For normal gradients, whose roots in a block span less than a factor of 2^20."""
    (mean, square), (exact_mean, exact_square) = map(wide, found), map(wide, exact)
    root = exact_square.sqrt()
    torch.testing.assert_close(square.sqrt(), root, rtol=20 / 254, atol=0)
    assert (square.sqrt() / root - 1).abs().mean() < 0.02
    assert ((mean - exact_mean) / root).abs().max() < 1.1 * (exact_mean / root).abs().max() / 127


def checked_step(optimizer):
    """Against float64 torch, from the moments that the codes hold."""
    (group,) = optimizer.param_groups
    twins = [wide(param) for param in group["params"]]
    exact = torch.optim.Adam([group | {"params": twins}])
    for param, twin in zip(group["params"], twins, strict=True):
        twin.grad = wide(param.grad)
        if param in optimizer.state:
            exact.state[twin] = dict(
                zip(MOMENTS, map(wide, moments(optimizer, param)), strict=True)
            )
            exact.state[twin]["step"] = wide(optimizer.state[param]["step"])
    if group.get("max_grad_norm"):
        torch.nn.utils.clip_grad_norm_(twins, group["max_grad_norm"], foreach=False)
    exact.step()
    optimizer.step()
    for param, twin in zip(group["params"], twins, strict=True):
        assert_rounded(param, twin, roundings=2 if group.get("stochastic_rounding") else 1)
        assert_one_code_away(moments(optimizer, param), [exact.state[twin][n] for n in MOMENTS])
        assert optimizer.state[param]["step"].item() == exact.state[twin]["step"].item()


# One step


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{"maximize": True}, {"stochastic_rounding": True, "max_grad_norm": 30.0}], ids=str
)
def test_every_length_and_alignment(device, dtype, options):
    params = parameters([7, 4096, 4097, 4096 + 255, 4096 + 2048 + 264, 21_001], dtype, device)
    around = randn(5003, dtype).to(device)
    ends = around[[0, -1]]
    optimizer = adamw([*params, around[1:-1]], state_bits=8, **options)
    for seed in range(2):
        give_gradients(optimizer.param_groups[0]["params"], seed)
        checked_step(optimizer)
    assert torch.equal(around[[0, -1]], ends)


def test_adam_couples_its_decay(device):
    params = parameters([5000], device=device)
    optimizer = opdock.optim.Adam(params, lr=0.1, eps=1e-3, weight_decay=0.5, state_bits=8)
    for seed in range(2):
        give_gradients(params, seed)
        checked_step(optimizer)


@pytest.mark.parametrize("grad_dtype", DTYPES)
def test_the_kernel_rounds_as_the_reference_does(device, grad_dtype, native_only):
    def run(step):
        param, count = randn(4500).to(device), torch.zeros((), device=device)
        codes = [_codes.zeros_for(param) for _ in MOMENTS]
        for seed in range(3):
            grad = (randn(4500, seed=seed) * 10 ** -(torch.arange(4500) % 5.0)).to(device)
            grad[::7] = 0
            step(param, grad.to(grad_dtype), count, codes)
        return param, torch.cat([each[:, :256] for each in codes]).int()

    def reference(param, grad, count, codes):
        table = opdock.ops.TensorTable.of([opdock.ops.Row(param, grad, count, codes, 0)])
        options = opdock.ops.AdamOptions(1e-3, 0.9, 0.999, 1e-8, 0.0, True, False)
        opdock.ops._builtin.adam_8bit.OP.reference(table, opdock.ops.StepOptions(), options)

    param, codes = run(lambda p, g, t, c: opdock.ops.adam_8bit([p], [g], c[:1], c[1:], [t]))
    native_only()
    expected, expected_codes = run(reference)
    torch.testing.assert_close(param, expected, rtol=0, atol=1e-4)
    assert (codes != expected_codes).float().mean() < 0.005  # torch's root may be a bit away


def test_the_result_depends_on_neither_layout_nor_threads(device):
    def run(arrange, threads):
        first, param = parameters([4100, (40, 16, 9, 9)], device=device)
        optimizer = adamw([first, torch.nn.Parameter(arrange(param.detach()))], state_bits=8)
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            train(optimizer, range(2))
        finally:
            torch.set_num_threads(before)
        return everything(optimizer)

    assert_same(run(torch.clone, 1), run(torch.clone, 2))
    assert_same(run(torch.clone, 1), run(lambda x: x.to(memory_format=torch.channels_last), 1))


def test_codes_that_lie_anywhere_are_stepped(device):
    optimizers = [adamw(parameters([4100], device=device), state_bits=8) for _ in range(2)]
    _, (param,) = (train(each, [0]) for each in optimizers)
    state = optimizers[1].state[param]
    mean = state["exp_avg"]
    state["exp_avg"] = mean.new_empty(mean.numel() + 1)[1:].view_as(mean).copy_(mean)
    state["exp_avg_sq"] = state["exp_avg_sq"].t().contiguous().t()
    for each in optimizers:
        train(each, [1, 2])
    assert_same(*map(everything, optimizers))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_tensors_take_about_two_bytes_an_element_and_small_ones_stay_fp32(dtype):
    groups = [{"params": parameters([4097, 4095], dtype)}, {"params": parameters([5000], dtype)}]
    groups[1]["state_bits"] = 32
    optimizer = adamw(groups, state_bits=8)
    large, *others = train(optimizer, [0])
    assert sum(each.nbytes for each in optimizer.state[large].values()) <= 2.2 * 4097
    assert {each.dtype for p in others for each in optimizer.state[p].values()} == {torch.float32}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_bad_gradient_harms_no_neighbour(device, bad):
    def run(value):
        (param,) = params = parameters([4096], device=device)
        optimizer = adamw(params, state_bits=8)
        give_gradients(params, 0)
        param.grad[300] = value
        optimizer.step()
        return train(optimizer, [1, 2])[0].detach().cpu()

    result, expected = run(bad), run(0.0)
    assert result[300].isnan() == (bad != 1e30)  # as in fp32
    result[300] = expected[300]
    assert_same(result, expected)


def test_a_scaler_unscales_and_skips(device):
    plain, scaled = (adamw(parameters([5000], device=device), state_bits=8) for _ in range(2))
    (param,) = scaled.param_groups[0]["params"]
    scaled.grad_scale = torch.tensor(1024.0, device=device)
    for seed, found_inf in ((0, 0.0), (1, 1.0), (2, 0.0)):
        give_gradients([param], seed)
        param.grad *= 1024
        scaled.found_inf = torch.tensor(found_inf, device=device)
        scaled.step()
    train(plain, [0, 2])
    assert_same(everything(scaled), everything(plain))


@pytest.mark.cpu_only
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_with_clipping(fused):
    def run(scaler, weights):
        optimizer = adamw(parameters([5000]), state_bits=8, max_grad_norm=1.0, fused=fused)
        (param,) = optimizer.param_groups[0]["params"]
        for weight in weights:
            optimizer.zero_grad()
            scaler.scale(param.square().sum() * weight).backward()
            scaler.step(optimizer)
            scaler.update()
        return everything(optimizer)

    expected = run(torch.amp.GradScaler("cpu", enabled=False), [1, 2])
    assert_same(run(torch.amp.GradScaler("cpu"), [1, torch.inf, 2]), expected)


def test_state_follows_a_model_that_moves(device):
    optimizer = adamw(parameters([5000]), state_bits=8)
    (param,) = train(optimizer, [0])
    param.grad, param.data = None, param.data.to(device, copy=True)
    give_gradients([param], 1)
    checked_step(optimizer)
    assert optimizer.state[param]["exp_avg"].dtype == torch.uint8


# Many steps


def beside_fp32(gradient, steps):
    optimizers = [
        opdock.optim.AdamW([torch.zeros(4096)], weight_decay=0, state_bits=bits) for bits in (8, 32)
    ]
    params = [each.param_groups[0]["params"][0] for each in optimizers]
    for step in range(steps):
        params[0].grad = params[1].grad = gradient(step)
        for each in optimizers:
            each.step()
    return *params, *(moments(*each)[1] for each in zip(optimizers, params, strict=True))


@pytest.mark.parametrize(("spread", "allowed"), [(1, 0.02), (1e3, 0.05), (1e6, 0.08)])
def test_weights_stay_near_fp32s_however_gradients_differ_within_a_block(spread, allowed):
    sizes = spread ** -(torch.arange(4096) % 16 / 15) * spread**0.5
    ours, exact, *_ = beside_fp32(lambda step: sizes * randn(4096, seed=step), 200)
    for place in (0, 7, 15):  # the largest gradients, the middling and the smallest
        assert (ours - exact)[place::16].norm() < 1.2 * allowed * exact[place::16].norm()
    assert (ours - exact).norm() < allowed * exact.norm()


@pytest.mark.cpu_only
def test_a_second_moment_decays_by_less_than_a_code_and_a_first_one_dies_out():
    """Half the elements keep their block's scale where it is, and the rest get one gradient."""
    is_busy = torch.arange(4096) % 2 == 0
    steady = torch.where(torch.arange(4096) % 4 == 0, 1.0, 1e-4) * is_busy
    ours, exact, square, exact_square = beside_fp32(lambda t: steady + ~is_busy * (t == 0), 700)
    assert abs((square / exact_square)[~is_busy].mean() - 1) < 0.05  # frozen, it would be 1
    assert (square / exact_square - 1)[~is_busy].std() < 0.15
    assert abs((ours / exact)[~is_busy].mean() - 1) < 0.02


def test_no_step_explodes_and_an_element_without_gradients_stays_put():
    sizes = 10 ** -(torch.arange(4096) % 32.0) * (torch.arange(4096) % 5 != 0)
    ours, exact, *_ = beside_fp32(lambda step: sizes * (step == 0), 20)
    assert not ours[::5].any()
    assert ours.abs().max() < 1.1 * exact.abs().max()


# Checkpoints


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_resumed_run_is_the_uninterrupted_one_bit_for_bit(dtype):
    options = {"stochastic_rounding": True, "max_grad_norm": 1.0}
    whole = adamw(parameters(SHAPES, dtype), state_bits=8, **options)
    resumed = opdock.optim.AdamW(copies(train(whole, range(3))), state_bits=8)
    resumed.load_state_dict(saved(whole))
    twins = [resumed, copy.deepcopy(whole), whole]
    for each in twins:
        train(each, range(3, 6))
    for each in twins[:2]:
        assert_same(everything(each), everything(whole))


def test_a_loaded_optimizer_shares_no_state_with_its_source():
    source = adamw(parameters(SHAPES), state_bits=8)
    loader = adamw(copies(train(source, [0])), state_bits=8)
    before = everything(source)
    loader.load_state_dict(source.state_dict())
    train(loader, [1])
    assert_same(everything(source), before)


@pytest.mark.parametrize("kind", [opdock.optim.AdamW, torch.optim.AdamW])
def test_an_fp32_checkpoint_loads(kind):
    source = kind(parameters(SHAPES), lr=0.1, eps=1e-3)
    originals = train(source, range(3))
    ours = opdock.optim.AdamW(params := copies(originals), state_bits=8)
    ours.load_state_dict(saved(source))
    assert [ours.state[each]["exp_avg"].dtype for each in params] == [torch.uint8, torch.float32]
    assert_one_code_away(moments(ours, params[0]), moments(source, originals[0]))
    torch.testing.assert_close(train(ours, [3]), train(source, [3]), rtol=0, atol=0.005)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_an_8_bit_checkpoint_loads_as_fp32_and_goes_back_without_loss(dtype):
    source = adamw(parameters(SHAPES, dtype), state_bits=8)
    originals = train(source, range(3))
    plain, back = adamw(copies(originals)), adamw(copies(originals), state_bits=8)
    plain.load_state_dict(saved(source))
    back.load_state_dict(saved(plain))
    assert saved(plain)["param_groups"][0].keys() == plain.defaults.keys() | {"params"}
    assert {x.dtype for state in plain.state.values() for x in state.values()} == {torch.float32}
    assert_same(train(plain, [3]), train(source, [3]))  # a step is taken before it is rounded
    train(back, [3])
    assert_same(everything(back), everything(source))


@pytest.mark.cpu_only
def test_decoded_moments_of_any_size_code_again_without_loss():
    sizes = 10 ** (randn((600, 1), seed=1) * 8 + randn((600, 256), seed=2) * randn((600, 1)) ** 3)
    means = randn((600, 256), seed=3) * sizes * 10 ** -(randn((600, 1), seed=4).abs() * 8)
    squares = sizes.square() * (randn((600, 256), seed=5) < 2)
    for step in (None, 5):
        once = _codes.decode(_codes.encode([means, squares], step=step), means.shape)
        assert_same(_codes.decode(_codes.encode(once), means.shape), once)


def test_a_groups_state_bits_may_change_between_steps():
    optimizer = adamw(parameters(SHAPES))
    params = train(optimizer, [0])
    for seed, (bits, dtype) in enumerate([(8, torch.uint8), (None, torch.float32)], 1):
        optimizer.param_groups[0]["state_bits"] = bits
        before = moments(optimizer, params[0])
        train(optimizer, [seed])
        grad = params[0].grad.cpu()
        expected = 0.9 * before[0] + 0.1 * grad, 0.999 * before[1] + 0.001 * grad * grad
        assert optimizer.state[params[0]]["exp_avg"].dtype == dtype
        for found, wanted in zip(moments(optimizer, params[0]), expected, strict=True):
            assert (found - wanted).norm() < 0.05 * wanted.norm()


# Bad input


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_bits": 4}, "must be 8, 32 or None, not 4"),
        ({"state_bits": 0}, "must be 8, 32 or None, not 0"),
        ({"state_bits": 8, "amsgrad": True}, "does not work with amsgrad=True"),
        ({"state_bits": 8, "differentiable": True}, "does not work with differentiable=True"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        opdock.optim.Adam(parameters([3]), **options)
    with pytest.raises(ValueError, match=message):
        opdock.optim.AdamW([{"params": parameters([3]), **options}])


def test_other_optimizers_refuse_it():
    for bits in (8, 4):
        with pytest.raises(ValueError, match="Lamb has no 8-bit state"):
            opdock.optim.Lamb([{"params": parameters([3]), "state_bits": bits}])


@pytest.mark.cpu_only
def test_torchs_fused_adam_never_steps_the_codes():
    params = parameters([5000])
    give_gradients(params, 0)
    options = {"fused": True, "weight_decay": 0}
    ours = opdock.optim.AdamW(params, state_bits=8, **options)
    theirs = torch.optim.AdamW(params, **options)
    ours.step()
    before = params[0].detach().clone()
    for each in (theirs, ours):
        each.load_state_dict(ours.state_dict())
    with pytest.raises(RuntimeError, match="size of tensor"):
        theirs.step()
    assert torch.equal(params[0], before)
    assert ours.param_groups[0]["fused"]


@pytest.mark.cpu_only
def test_codes_resume_from_a_flattened_distributed_checkpoint():
    from torch.distributed.checkpoint import state_dict as dcp

    model, flat = torch.nn.Linear(100, 100), dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    first, second = (opdock.optim.AdamW(model.parameters(), state_bits=8) for _ in range(2))
    give_gradients(list(model.parameters()), 0)
    first.step()
    model.zero_grad()
    saved = dcp.get_optimizer_state_dict(model, first, options=flat)
    dcp.set_optimizer_state_dict(model, second, saved, options=flat)
    assert torch.equal(*(each.state[model.weight]["exp_avg"] for each in (first, second)))


def damage(state):
    state["state"][0]["exp_avg_sq"][3, 256:] = 255


@pytest.mark.parametrize("bits", [8, None])
@pytest.mark.parametrize(
    ("shape", "spoil", "message"),
    [
        ((61, 70), lambda _: None, r"for shape \(70, 61\), but .* \(61, 70\)"),
        (9000, lambda state: state["param_groups"][0].pop("code_shapes"), "17 blocks .* has 36"),
        ((70, 61), lambda state: state["param_groups"][0].update(code_format=2), "upgrade opdock"),
        ((70, 61), damage, "parameter 0 are damaged"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(bits, shape, spoil, message):
    source, loader = adamw(parameters(SHAPES), state_bits=8), parameters([shape, 100])
    loader = adamw(loader, state_bits=bits)
    for seed, each in enumerate((source, loader)):
        train(each, [seed])
    state, before = saved(source), everything(loader)
    spoil(state)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert_same(everything(loader), before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda codes: codes[1:], "has shape"), (lambda codes: codes.float(), "has dtype")],
)
def test_codes_that_do_not_fit_are_refused_before_any_change(spoil, message):
    optimizer = adamw(parameters(SHAPES[::-1]), state_bits=8)
    state = optimizer.state[train(optimizer, [0])[1]]
    state["exp_avg_sq"] = spoil(state["exp_avg_sq"])
    before = everything(optimizer)
    with pytest.raises(ValueError, match=f"the exp_avg_sq of parameter 1 of group 0 {message}"):
        optimizer.step()
    assert_same(everything(optimizer), before)


def test_the_adam_op_refuses_codes():
    (param,) = parameters([4096])
    means, squares = ([_codes.zeros_for(param)] for _ in MOMENTS)
    with pytest.raises(TypeError, match=r"exp_avgs\[0\] must hold floating-point numbers"):
        opdock.ops.adam([param], [param.detach().clone()], means, squares, [torch.zeros(())])
