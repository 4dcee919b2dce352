"""`DeepSpeedTransformerLayer` beside torch's encoder layer with the same weights, in float64."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from opdock.ops._dispatch import kernels_at_any_size
from opdock.ops._launch import Launcher

HIDDEN, HEADS, LENGTH = 48, 4, 37
TORCHS_NAMES = {
    "attn_qkv": "self_attn.in_proj_",
    "attn_o": "self_attn.out_proj.",
    "inter_": "linear1.",
    "output_": "linear2.",
}
PADDED = (torch.arange(LENGTH) >= torch.tensor([[LENGTH], [20]])) * -10000.0


@pytest.fixture
def launches(monkeypatch):
    names, launch = [], Launcher.rows
    monkeypatch.setattr(
        Launcher, "rows", lambda *args, **kw: names.append(args[1]) or launch(*args, **kw)
    )
    with kernels_at_any_size():
        yield names


@pytest.fixture
def make(deepspeed):
    def layer(**options):
        given = {"batch_size": 2, "hidden_size": HIDDEN, "heads": HEADS, "initializer_range": 0.2}
        torch.manual_seed(0)
        made = deepspeed.DeepSpeedTransformerLayer(
            deepspeed.DeepSpeedTransformerConfig(**given | options)
        )
        for each in made.parameters():  # so that no two biases or norms are alike
            each.data += 0.1 * torch.randn_like(each)
        return made

    return layer


def torchs(layer):
    """The twin, and its parameter for each of DeepSpeed's names."""
    is_pre_norm = layer.config.pre_layer_norm
    gelu = partial(nn.functional.gelu, approximate="tanh")
    twin = nn.TransformerEncoderLayer(
        HIDDEN, HEADS, 4 * HIDDEN, 0.0, gelu, 1e-12, True, is_pre_norm
    )
    norms = ("norm_", "attn_n") if is_pre_norm else ("attn_n", "norm_")
    prefixes = TORCHS_NAMES | dict(zip(norms, ("norm1.", "norm2."), strict=True))
    names = {
        ours + kind[0]: theirs + kind
        for ours, theirs in prefixes.items()
        for kind in ("weight", "bias")
    }
    twin.double().load_state_dict({names[name]: x for name, x in layer.state_dict().items()})
    return twin, {name: twin.get_parameter(names[name]) for name in names}


def hidden_states():
    return torch.randn(2, LENGTH, HIDDEN, generator=torch.Generator().manual_seed(1))


def compare(layer, mask, tolerance=1e-5, dtype=torch.float32, **their_mask):
    twin, parameters = torchs(layer.to(dtype))
    x = hidden_states().to(dtype).requires_grad_()
    exact_x, grad = x.detach().double().requires_grad_(), hidden_states().flip(1).to(dtype)
    out, exact = layer(x, mask), twin(exact_x, **their_mask)
    out.backward(grad)
    exact.backward(grad.double())
    pairs = [(each.grad, parameters[name].grad) for name, each in layer.named_parameters()]
    for ours, theirs in [(out, exact), (x.grad, exact_x.grad), *pairs]:
        assert ours.dtype == dtype
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize("pre_layer_norm", [True, False])
@pytest.mark.parametrize(
    "flag",
    [
        "training",
        "stochastic_mode",
        "normalize_invertible",
        "gelu_checkpoint",
        "attn_dropout_checkpoint",
    ],
)
def test_results_and_gradients(make, launches, pre_layer_norm, flag):
    layer = make(pre_layer_norm=pre_layer_norm, **{flag: True})
    compare(layer, PADDED[:, None, None], src_key_padding_mask=PADDED.double())
    kernels = {f"opdock_{name}" for name in ("attention", "layer_norm", "bias_gelu_tanh")}
    assert set(launches) == kernels | {f"{name}_backward" for name in kernels}
    assert launches.count("opdock_bias_gelu_tanh") == 1 + (flag == "gelu_checkpoint")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits(make, launches, dtype):
    layer, tolerance = make(fp16=dtype == torch.float16), 8 * torch.finfo(dtype).eps
    compare(layer, PADDED.to(dtype), tolerance, dtype, src_key_padding_mask=PADDED.double())
    assert "opdock_attention" in launches


def test_a_mask_that_is_more_than_padding_is_added_as_it_is(make):
    compare(make(), None)
    soft = hidden_states()[..., 0]
    compare(make(), soft[:, None, None], src_key_padding_mask=soft.double())
    nothing = torch.full((2, LENGTH), -10000.0)  # fp32 then holds a score to 3 places
    compare(make(), nothing, 1e-2, src_key_padding_mask=nothing.double())
    causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
    compare(make(), causal[None, None], src_mask=causal.double())


@pytest.mark.parametrize("ratio", ["attn_dropout_ratio", "hidden_dropout_ratio"])
def test_dropout_follows_torchs_seed_and_stops_in_evaluation(make, ratio):
    def run(layer, seed):
        torch.manual_seed(seed)
        return layer(hidden_states(), PADDED)

    layer = make(**{ratio: 0.2})
    assert torch.equal(run(layer, 1), run(copy.deepcopy(layer), 1))
    assert not torch.equal(run(layer, 1), run(layer, 2))
    assert torch.equal(run(layer.eval(), 1), run(make(), 2))


def test_return_tuple(make):
    (out,) = make(return_tuple=True)(hidden_states())
    assert torch.equal(out, make()(hidden_states()))


def test_bad_input(make):
    with pytest.raises(
        ValueError, match="heads must divide its hidden_size, but they are 5 and 48"
    ):
        make(heads=5)
    with pytest.raises(ValueError, match="must be at most 1, not 10 and -1"):
        make(attn_dropout_ratio=10)
    layer, x = make(), hidden_states()
    with pytest.raises(ValueError, match=r"must have shape \(batch, positions, 48\)"):
        layer(x[0])
    with pytest.raises(TypeError, match=r"cannot hold torch\.int64"):
        layer(x, PADDED.long())
    with pytest.raises(ValueError, match=r"must have shape \(2, 1, 1, 37\), not \(2, 9\)"):
        layer(x, PADDED[:, :9])
    with pytest.raises(ValueError, match=r"not \(2, 1, 4, 37\)"):
        layer(x, torch.zeros(2, 1, 4, 37))
    with pytest.raises(ValueError, match="read each parameter's"):
        layer(x, grads=[])
