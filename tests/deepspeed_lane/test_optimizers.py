"""DeepSpeed's own optimizer classes after `install`, against its formulas in float64."""

import copy

import pytest
import torch

import opdock

SHAPES = [(), (1,), (7, 5), (1031,)]
STEPS = 4


def adam(p, g, state, step, lr, betas, eps, weight_decay, bias_correction=True, **mode):
    decoupled = mode.get("adamw_mode", mode.get("adam_w_mode", True))
    g = g if decoupled else g + weight_decay * p
    m, v = moments(g, state, betas)
    if bias_correction:
        m, v = m / (1 - betas[0] ** step), v / (1 - betas[1] ** step)
    return p - lr * (m / (v.sqrt() + eps) + (weight_decay * p if decoupled else 0))


def moments(g, state, betas):
    state["exp_avg"] = betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * g
    state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0) + (1 - betas[1]) * g * g
    return state["exp_avg"], state["exp_avg_sq"]


def adagrad(p, g, state, step, lr, eps, weight_decay):
    g = g + weight_decay * p
    state["exp_avg_sq"] = state.get("exp_avg_sq", 0) + g * g
    return p - lr * g / (state["exp_avg_sq"].sqrt() + eps)


def lion(p, g, state, step, lr, betas, weight_decay):
    m = state.get("exp_avg", 0)
    state["exp_avg"] = betas[1] * m + (1 - betas[1]) * g
    return p * (1 - lr * weight_decay) - lr * (betas[0] * m + (1 - betas[0]) * g).sign()


def lamb(p, g, state, step, lr, betas, eps, weight_decay, **more):
    m, v = moments(g, state, betas)
    u = m / ((v + eps).sqrt() if more.get("eps_inside_sqrt") else v.sqrt() + eps) + weight_decay * p
    trust = (p.norm() / u.norm()).clamp(more.get("min_coeff", 0.01), more.get("max_coeff", 10))
    if more.get("bias_correction", True):
        lr *= (1 - betas[1] ** step) ** 0.5 / (1 - betas[0] ** step)
    return p - lr * trust * u


LION = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.3}
ADAM = LION | {"eps": 0.01}
ADAGRAD = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.3}
CASES = [
    ("DeepSpeedCPUAdam", adam, ADAM),
    ("DeepSpeedCPUAdam", adam, ADAM | {"adamw_mode": False}),
    ("DeepSpeedCPUAdam", adam, ADAM | {"bias_correction": False}),
    ("DeepSpeedCPUAdam", adam, ADAM | {"bias_correction": False, "adamw_mode": False}),
    ("FusedAdam", adam, ADAM),
    ("FusedAdam", adam, ADAM | {"adam_w_mode": False, "bias_correction": False}),
    ("DeepSpeedCPUAdagrad", adagrad, ADAGRAD),
    ("DeepSpeedCPULion", lion, LION),
    ("FusedLion", lion, LION),
    ("FusedLamb", lamb, ADAM),
    ("FusedLamb", lamb, ADAM | {"eps_inside_sqrt": True, "bias_correction": False}),
    ("FusedLamb", lamb, ADAM | {"min_coeff": 1.2, "max_coeff": 1.3}),
]


def parameters(shapes=SHAPES, dtype=torch.float32):
    torch.manual_seed(0)
    params = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    new_gradients(params)
    return params


def new_gradients(params):
    for param in params:
        param.grad = torch.randn_like(param)


def assert_follows(optimizer, formula, options, before_step=lambda step: None):
    params = optimizer.param_groups[0]["params"]
    expected = [param.detach().double() for param in params]
    states, counts = [{} for _ in params], [0] * len(params)
    for step in range(STEPS):
        new_gradients(params)
        before_step(step)
        lr = optimizer.param_groups[0]["lr"] = options["lr"] / (1 + step)
        for i, param in enumerate(params):
            if param.grad is not None:
                counts[i] += 1
                grad = param.grad.double().to_dense()
                expected[i] = formula(
                    expected[i], grad, states[i], counts[i], **options | {"lr": lr}
                )
        optimizer.step()
    for param, value, state in zip(params, expected, states, strict=True):
        torch.testing.assert_close(param.detach(), value.float())
        for name in state:
            torch.testing.assert_close(optimizer.state[param][name], state[name].float())


@pytest.mark.parametrize(("name", "formula", "options"), CASES)
def test_each_optimizer_follows_deepspeeds_formula(deepspeed, native_rows, name, formula, options):
    optimizer = getattr(getattr(deepspeed.ops, formula.__name__), name)(parameters(), **options)
    assert_follows(optimizer, formula, options)
    passes = STEPS * (2 if formula is lamb else 1)
    assert native_rows == {formula.__name__: passes * len(SHAPES), "calls": passes}


@pytest.fixture
def cpu_adam(deepspeed):
    return deepspeed.ops.adam.DeepSpeedCPUAdam


def test_missing_gradients_replaced_data_and_strides(cpu_adam):
    params = [*parameters(), torch.randn(6, 8)[:, ::2].requires_grad_()]

    def disturb(step):
        params[step % 2].grad = None
        params[3].data = params[3].data.clone()

    assert_follows(cpu_adam(params, **ADAM), adam, ADAM, disturb)


def test_sparse_gradients_of_adagrad(deepspeed, native_rows):
    (param,) = parameters([(6, 4)])

    def make_sparse(step):
        param.grad[step] = 0
        param.grad = param.grad.to_sparse(1)

    options = ADAGRAD | {"weight_decay": 0}
    optimizer = deepspeed.ops.adagrad.DeepSpeedCPUAdagrad([param], **options)
    assert_follows(optimizer, adagrad, options, make_sparse)
    assert native_rows["adagrad"] == STEPS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp32_states", [True, False])
def test_narrow_parameters(cpu_adam, native_rows, dtype, fp32_states):
    (param,) = parameters([(1031,)], dtype)
    expected = adam(param.detach().double(), param.grad.double(), {}, 1, **ADAM)
    optimizer = cpu_adam([param], **ADAM, fp32_optimizer_states=fp32_states)
    optimizer.step()
    torch.testing.assert_close(param.detach(), expected.to(dtype))
    assert optimizer.state[param]["exp_avg"].dtype == (torch.float32 if fp32_states else dtype)
    assert native_rows["adam"] == 1


def test_a_scaled_step_in_pieces_with_a_bf16_copy(cpu_adam):
    (whole,), (pieces,) = parameters([(1031,)]), parameters([(1031,)])
    whole.grad *= 0.25
    cpu_adam([whole], **ADAM).step()
    copies, grad = [], pieces.grad.clone()
    cpu_adam([pieces], **ADAM).step(
        grad_scale=0.25,
        bf16_copy=(
            101,
            lambda param, start, count: torch.empty(count, dtype=torch.bfloat16),
            lambda param, start, count, out: copies.append(out.clone()),
        ),
    )
    assert torch.equal(pieces, whole)
    assert torch.equal(torch.cat(copies), whole.bfloat16())
    assert torch.equal(pieces.grad, grad)


@pytest.mark.parametrize("options", [{}, {"adamw_mode": False}, {"bias_correction": False}])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_rollback_undoes_a_step(cpu_adam, options, earlier_steps):
    (param,) = parameters([(300_000,)])
    optimizer = cpu_adam([param], **ADAM | options)
    zeros = torch.zeros_like(param)
    state = {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros}
    for _ in range(earlier_steps):
        optimizer.step_subgroup(0)
        new_gradients([param])
        state = copy.deepcopy(optimizer.state[0])
    before = param.detach().clone()
    optimizer.step_subgroup(0)
    assert not torch.allclose(param, before)
    optimizer.rollback_subgroup(0)
    torch.testing.assert_close([param.detach(), optimizer.state[0]], [before, state])
    assert optimizer.state[0]["exp_avg_sq"].min() >= 0


def test_lamb_unscales_copies_and_reports_its_coefficients(deepspeed):
    params = [*parameters([(50,)]), torch.zeros(3, requires_grad=True)]
    grads = [torch.randn_like(param).half() for param in params]
    copies = [torch.empty_like(grad) for grad in grads]
    before, state = params[0].detach().double(), {}
    expected = lamb(before, grads[0].double() / 64, state, 1, **ADAM)
    direction = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + 0.01) + 0.3 * before
    optimizer = deepspeed.ops.lamb.FusedLamb(params, **ADAM, min_coeff=1.5)
    optimizer.step(grads=grads, output_params=copies, scale=64)
    torch.testing.assert_close(params[0].detach(), expected.float())
    assert torch.equal(copies[0], params[0].half())
    trust = float(before.norm() / direction.norm())
    assert optimizer.get_lamb_coeffs() == pytest.approx([trust, 1])  # a zero norm is not limited


def test_lion_leaves_an_element_without_gradient_or_momentum_in_place(deepspeed):
    param = torch.ones(40, requires_grad=True)
    param.grad = torch.zeros(40)
    deepspeed.ops.lion.DeepSpeedCPULion([param]).step()
    assert torch.equal(param, torch.ones(40))


def test_a_step_hook_sees_the_new_values(cpu_adam):
    (param,), seen = parameters([(9,)]), []
    optimizer = cpu_adam([param])
    optimizer.register_step_post_hook(lambda *_: seen.append(param.detach().clone()))
    assert optimizer.step(lambda: 5.0) == 5.0
    assert [each.tolist() for each in seen] == [param.tolist()]


def test_a_bad_tensor_raises_before_any_is_changed(cpu_adam):
    params = parameters([(9,), (8,)])
    optimizer = cpu_adam(params)
    optimizer.step()
    before = copy.deepcopy(params)
    optimizer.state[params[1]]["exp_avg"] = torch.zeros(2)  # DeepSpeed would write past its end
    with pytest.raises(ValueError, match=r"exp_avg\[1\] has shape"):
        optimizer.step()
    assert all(map(torch.equal, params, before))
    optimizer.state[params[1]]["exp_avg"] = torch.zeros(8)
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(opdock.OpdockError, match="sparse"):
        optimizer.step()
    assert all(map(torch.equal, params, before))


def test_bad_calls_of_the_module(deepspeed):
    module = deepspeed.ops.op_builder.CPUAdamBuilder().load()
    numbers, tensors = (0.1, 0.9, 0.9, 1e-8, 0, True), torch.ones(4, 3).unbind()
    with pytest.raises(opdock.OpdockError, match="optimizer 999 was destroyed, or never created"):
        module.adam_update(999, 1, *numbers, *tensors)
    module.create_adam(999, *numbers, False)
    with pytest.raises(ValueError, match="step counts from 1"):
        module.adam_update(999, 0, *numbers, *tensors)
    with pytest.raises(ValueError, match="3 bfloat16 elements"):
        module.adam_update_scaled_copy(999, 1, *numbers, *tensors, 1.0, torch.empty(3))
    module.destroy_adam(999)
    assert torch.equal(torch.stack(tensors), torch.ones(4, 3))
