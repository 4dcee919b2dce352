"""What programs written for torch's optimizers rely on."""

import copy
import inspect
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opdock
from support.devices import device_type
from support.training import (
    VISIBLE,
    adamw,
    checked_step,
    give_gradients,
    make,
    parameters,
    randn,
    train,
)

KINDS = [(opdock.optim.Adam, torch.optim.Adam), (opdock.optim.AdamW, torch.optim.AdamW)]


@pytest.mark.parametrize(("ours", "theirs"), KINDS)
def test_arguments_and_defaults_are_torchs(ours, theirs):
    mine = inspect.signature(ours).parameters
    for name, each in inspect.signature(theirs).parameters.items():
        assert (mine[name].default, mine[name].kind) == (each.default, each.kind)
    assert list(mine)[:6] == list(inspect.signature(theirs).parameters)[:6]
    assert isinstance(ours(parameters([1])), theirs)


def fit(kind, scaler=None, clip=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = kind([{"params": model[0].parameters(), "weight_decay": 0.3}], **options)
    optimizer.add_param_group({"params": model[2].parameters(), "amsgrad": True})
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.01], total_steps=12)
    for step in range(12):

        def closure(step=step):
            optimizer.zero_grad()
            loss = model(randn((4, 8), seed=step)).square().mean()
            (scaler.scale(loss) if scaler else loss).backward()
            return loss

        if scaler:
            closure()
            if step == 3:
                model[0].bias.grad[0] = torch.inf
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
        else:
            assert optimizer.step(closure).requires_grad
        schedule.step()
    return [*model.parameters(), *(state["step"].cpu() for state in optimizer.state.values())]


@pytest.mark.parametrize(("ours", "theirs"), KINDS)
def test_groups_closures_and_schedulers_train_as_in_torch(kernel_calls, ours, theirs):
    torch.testing.assert_close(fit(ours), fit(theirs))
    assert kernel_calls == {"calls": 24, "native": 48}


@pytest.mark.parametrize("clipping", ["none", "torch's", "fused"])
@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_unscales_and_skips(kernel_calls, clipping, fused):
    def scaler():
        return torch.amp.GradScaler(device_type(), init_scale=1024.0, growth_interval=4)

    options = {"none": {}, "torch's": {"clip": 0.1}, "fused": {"max_grad_norm": 0.1}}[clipping]
    ours = fit(opdock.optim.AdamW, scaler(), fused=fused, **options)
    torch.testing.assert_close(ours, fit(torch.optim.AdamW, scaler(), clip=options and 0.1))
    assert ours[-1] == 11
    assert kernel_calls["reference"] == 0


@pytest.mark.parametrize("kind", VISIBLE)
@pytest.mark.parametrize("limit", [None, 0.1])
@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_leaves_gradients_unscaled_and_unclipped(kind, limit, fused):
    params = [
        *parameters([4, ()]),
        *parameters([4], torch.bfloat16),
        *parameters([4], torch.double),
    ]
    optimizer = make(kind, params, fused=fused, max_grad_norm=limit, maximize=True)
    scaler = torch.amp.GradScaler(device_type())
    scaler.scale(sum(3 * param.sum() for param in params)).backward()
    scaler.step(optimizer)
    assert [param.grad.unique().item() for param in params] == [3] * 4


@pytest.mark.cpu_only
def test_sparse_and_shared_gradients_are_unscaled_once():
    table, first, second = parameters([(4, 2), 3, 3])
    table.grad = torch.full((4, 2), 8.0).to_sparse(1)
    first.grad = second.grad = torch.full((3,), 8.0)
    optimizer = opdock.optim.Adagrad([table, first, second], fused=True)
    optimizer.grad_scale = torch.tensor(4.0)
    optimizer.step()
    assert torch.cat([table.grad.to_dense().flatten(), first.grad]).unique().tolist() == [2]


@pytest.mark.parametrize("option", [{"fused": True}, {"max_grad_norm": 1.0}], ids=str)
def test_the_step_sees_fp16_gradients_that_unscaling_erases(kernel_calls, option):
    (param,) = parameters([4], torch.float16)
    optimizer = adamw([param], betas=(0.5, 0.5), state_dtype=torch.float32, **option)
    scaler = torch.amp.GradScaler(device_type(), init_scale=2.0**30)
    scaler.scale(torch.ones(()))
    param.grad = torch.tensor([1, 1, 1, 1024], dtype=torch.float16)
    scaler.step(optimizer)
    assert optimizer.state[param]["exp_avg"][0] == 2**-31
    assert param.grad.tolist() == [0, 0, 0, 2**-20]
    assert kernel_calls["native"] == 1


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("fused", [None, True])
def test_an_overflow_reaches_the_step_only_if_it_is_fused(limit, fused):
    """Accelerate learns of a skipped step by whether `step` was called."""
    (param,) = parameters([4])
    optimizer, calls = adamw([param], fused=fused, max_grad_norm=limit), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("step"))
    scaler, before = torch.amp.GradScaler(device_type()), param.tolist()
    scaler.scale(param.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert (bool(calls), param.tolist()) == (bool(fused), before)


def test_unused_options_stay_out_of_the_state_dict():
    ours, theirs = (kind(parameters([1])).state_dict()["param_groups"][0] for kind in KINDS[1])
    assert ours == {"decoupled_weight_decay": True, **theirs}


def test_a_subclass_is_native_unless_it_intercepts_torch(kernel_calls, monkeypatch):
    class Tagged(torch.nn.Parameter):
        pass

    class Intercepting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            return super().__torch_function__(*arguments)

    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")
    train(adamw([Tagged(randn(9))]), [0])
    odd = randn(9).as_subclass(Intercepting)
    odd.grad = randn(9)
    with pytest.raises(opdock.BuildError, match="not Intercepting"):
        adamw([odd]).step()
    assert kernel_calls == {"calls": 1, "native": 1}


def test_a_step_can_be_traced_on_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        param = torch.ones(4)
        param.grad = torch.ones(4)
        optimizer = adamw([param])
        optimizer.step()
    assert optimizer.state[param]["exp_avg"].shape == (4,)


def test_threads_that_share_an_optimizer_take_turns():
    (param,) = parameters([300_000])
    optimizer = adamw([param])

    def step(_):
        param.grad = torch.ones_like(param)
        optimizer.step()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(step, range(12)))
    assert optimizer.state[param]["step"] == 12
    assert optimizer.state[param]["exp_avg"].unique().tolist() == pytest.approx([1 - 0.9**12])


def test_fp16_state_is_warned_of(caplog, monkeypatch):
    monkeypatch.setattr("opdock._log._said", set())
    train(adamw(parameters([4], torch.float16), state_dtype=torch.float32), [0])
    assert not caplog.text
    train(adamw(parameters([4], torch.float16)), [0])
    assert "state_dtype=torch.float32" in caplog.text


def test_hooks_run_once_a_step():
    optimizer, seen = adamw(parameters([3])), []
    optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    opdock.optim.Adam(parameters([1]))  # torch wraps `step` again for each class
    train(optimizer, [0])
    assert seen == ["before", "after"]


def test_a_tensor_rate_is_read_at_each_step():
    rate = torch.tensor(0.125)
    optimizer = adamw(parameters([9]), lr=rate)
    train(optimizer, [0])
    rate.fill_(0.5)
    checked_step(optimizer)


def test_clipping_shows_the_norm_of_the_groups_that_clip_and_keeps_the_gradients():
    a, b, c = params = parameters([30, 40, 50])
    groups = [{"params": [a]}, {"params": [b]}, {"params": [c], "max_grad_norm": None}]
    optimizer = adamw(groups, max_grad_norm=0.5)
    assert optimizer.grad_norm is None
    give_gradients(params, 0)
    before = a.grad.clone()
    checked_step(optimizer)
    torch.testing.assert_close(optimizer.grad_norm, torch.cat([a.grad, b.grad]).norm())
    assert torch.equal(a.grad, before)


def test_a_deep_copy_goes_on_alone(kernel_calls):
    optimizer = adamw(parameters([33]), max_grad_norm=1.0)
    train(optimizer, [0])
    twin = copy.deepcopy(optimizer)
    assert torch.equal(train(optimizer, [1])[0], train(twin, [1])[0])
    assert kernel_calls["native"] == 3


def test_a_differentiable_step_has_the_true_gradient():
    def stepped(start):
        param = start.clone()
        param.grad = start.sin()
        optimizer = opdock.optim.AdamW([param], lr=0.1, eps=0.5, differentiable=True)
        optimizer.step()
        optimizer.step()
        return param

    assert torch.autograd.gradcheck(stepped, randn(5, torch.float64).requires_grad_(), atol=1e-8)


def test_a_compiled_step_still_runs_the_kernel(kernel_calls):
    optimizer = adamw(parameters([9]))
    give_gradients(optimizer.param_groups[0]["params"], 0)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    checked_step(optimizer)
    assert kernel_calls == {"calls": 1, "native": 1}


def test_no_gradient_is_kept_alive():
    optimizer = adamw(parameters([9, 9]))
    gradient = weakref.ref(train(optimizer, [0, 1])[0].grad)
    optimizer.zero_grad()
    assert gradient() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.cpu_only
def test_a_step_on_dense_tensors_allocates_nothing_of_their_size(dtype):
    params = parameters([(64, 64, 4, 4)] * 2, dtype)
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    optimizer = adamw(params, max_grad_norm=1.0, stochastic_rounding=True, amsgrad=True)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        optimizer.step()
    assert max(sizes) == 1


@pytest.mark.cpu_only
def test_training_does_not_import_torchs_compiler(site):
    code = """
        import sys, torch, opdock
        p = torch.ones(8)
        p.grad = torch.ones(8)
        optimizer = opdock.optim.AdamW([p])
        optimizer.step()
        optimizer.zero_grad()
        assert p.grad is None and p[0] < 1
        assert "torch._dynamo" not in sys.modules
    """
    site.run(code, OPDOCK_CACHE_DIR=os.environ["OPDOCK_CACHE_DIR"])
