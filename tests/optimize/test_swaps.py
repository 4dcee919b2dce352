"""Which modules are swapped, told by what they compute, and the controls that users have."""

import logging
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import opdock
from opdock import ops
from opdock.ops._definition import definition
from optimize.models import assert_same_step, changed_parts, loss_of, pair, small

pytestmark = pytest.mark.cpu_only


def on(*shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(3))
    return lambda model: (model(x) * x[..., :1]).square().mean()


def rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def norm_of(form):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps, self.factor, self.seen = (
                nn.Parameter(torch.ones(16)),
                1e-6,
                1,
                [],
            )

        def forward(self, x):
            return form(self, x)

    return Norm()


NORMS = {
    "usual": lambda m, x: rms(x, m.eps) * m.weight * m.factor,
    "offset": lambda m, x: rms(x, m.eps) * (1 + m.weight),
    "centred": lambda m, x: rms(x - x.mean(-1, keepdim=True), m.eps) * m.weight,
}
NOT_NORMS = {
    "eps outside": lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps) * m.weight,
    "another eps": lambda m, x: rms(x, 2 * m.eps) * m.weight,
    "squared weight": lambda m, x: rms(x, m.eps) * m.weight**2,
    "detached": lambda m, x: x * rms(x, m.eps).div(x).detach() * m.weight,
    "clamped": lambda m, x: rms(x.clamp(-500, 500), m.eps) * m.weight,
    "dropout": lambda m, x: functional.dropout(rms(x, m.eps), 1e-9, m.training) * m.weight,
    "other in evaluation": lambda m, x: rms(x, m.eps) * m.weight * (1 if m.training else 2),
    "channels first": lambda m, x: rms(x, m.eps) * m.weight if x.dim() < 4 else x,
    "records": lambda m, x: m.seen.append(1) or rms(x, m.eps) * m.weight,
    "gives fp32": lambda m, x: (rms(x, m.eps) * m.weight).to(
        torch.promote_types(x.dtype, torch.float)
    ),
    "gives a pair": lambda m, x: (rms(x, m.eps) * m.weight,),
}


@pytest.mark.parametrize("form", NORMS.values(), ids=NORMS)
def test_a_norm_is_told_by_what_it_computes(launches, form):
    assert_same_step(*pair(norm_of(form)), on(5, 16))
    assert len(launches) == 2


def test_a_count_of_steps_is_not_taken_for_a_norms_eps(launches):
    norm = norm_of(NORMS["usual"])
    norm.num_steps = 3
    assert_same_step(*pair(norm), on(5, 16))
    assert len(launches) == 2


@pytest.mark.parametrize("form", NOT_NORMS.values(), ids=NOT_NORMS)
def test_anything_else_is_left_alone(form):
    model = opdock.optimize(norm_of(form))
    (entry,) = opdock.explain(model)
    assert (entry.changed, entry.part, model.seen) == (False, "norms", [])


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: setattr(norm, "eps", 0.5),
        lambda norm: setattr(norm, "factor", 2),
        lambda norm: prune.l1_unstructured(norm, "weight", 0.5),
        lambda norm: parametrize.register_parametrization(norm, "weight", nn.Tanh()),
        lambda norm: norm.double(),
    ],
    ids=["eps", "another setting", "pruned", "parametrized", "dtype"],
)
def test_a_later_change_to_a_module_is_respected(change):
    models = pair(norm_of(NORMS["usual"]))
    for each in models:
        change(each)
    assert_same_step(*models, on(5, 16))


def test_a_later_change_to_its_class_is_respected():
    model = opdock.optimize(norm_of(NORMS["usual"]))
    type(model).forward = lambda self, x: -x
    assert torch.equal(model(torch.ones(2, 16)), -torch.ones(2, 16))


def test_layers_that_differ_in_one_private_setting_are_checked_apart():
    model = nn.Sequential(first := norm_of(lambda m, x: rms(x, m.eps) * m.weight * m._factor))
    model.append(type(first)())
    model[0]._factor, model[1]._factor = 1, 2
    assert [each.changed for each in opdock.explain(opdock.optimize(model))] == [True, False]


class Gated(nn.Module):
    def __init__(self, join, dropout=0.0):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 24)
        self.join, self.dropout = join, nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.w2(self.join(self.w3(x), self.w1(x))))


def swiglu(gate, up):
    return functional.silu(gate) * up


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        (lambda: Gated(swiglu), True),
        (lambda: Gated(swiglu, dropout=0.1), False),
        (lambda: Gated(lambda gate, up: swiglu(gate.clamp(max=7), up)), False),
        (lambda: Gated(lambda gate, up: swiglu(gate, up + 1)), False),
    ],
)
def test_a_gated_layer_is_told_by_what_it_computes(launches, model, is_fused):
    assert_same_step(*pair(model()), on(40, 16))
    assert ("opdock_swiglu" in launches) == is_fused


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gelu, self.last = nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)


class Frozen(Wrapped):
    def forward(self, x):
        with torch.no_grad():
            x = self.gelu(self.first(x))
        return self.last(x)


class Pooled(Wrapped):
    def forward(self, x):
        return self.last(self.gelu(self.first(x.mean(0) if x.dim() == 4 else x)))


class Casts(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight.to(x.dtype))


class InFp32(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return functional.linear(x.float(), self.weight.float())


@pytest.mark.parametrize("kind", [Frozen, Pooled])
def test_a_forward_that_does_more_than_call_its_children_stays(kind):
    assert_same_step(*pair(kind()), on(2, 2, 20, 16))


@pytest.mark.parametrize("kind", [Casts, InFp32])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_linear_layer_with_its_own_dtypes_keeps_them(kind, is_autocast):
    x = torch.randn(20, 16).bfloat16()
    with torch.autocast("cpu", enabled=is_autocast):
        torch.testing.assert_close(*(each(x) for each in pair(kind(16, 24, bias=False))))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_lazy_and_scripted_layers_are_left_alone():
    layers = nn.LazyLinear(16), nn.GELU(), torch.jit.script(nn.Linear(16, 16)), nn.RMSNorm(16)
    model = opdock.optimize(nn.Sequential(*layers))
    assert [each.changed for each in opdock.explain(model)] == [False, True, False, True]
    assert model(torch.ones(20, 5)).shape == (20, 16)


def test_a_gated_layer_does_not_keep_its_product():
    def kept_elements(model):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x
        ):
            model(torch.randn(1000, 16))
        return sum(each.numel() for each in saved.values() if len(each) == 1000)

    assert [kept_elements(each) // 1000 for each in pair(Gated(swiglu))] == [16 + 48, 16 + 96]


def test_a_bias_moves_into_the_gelu_unless_a_hook_would_miss_it(monkeypatch):
    biases, seen, bias_gelu = [], [], ops.bias_gelu
    monkeypatch.setattr(
        ops, "bias_gelu", lambda x, b, **k: biases.append(b) or bias_gelu(x, b, **k)
    )
    ours, theirs = pair(nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)))
    biases.clear()
    assert_same_step(ours, theirs, on(40, 16))
    ours[0].register_forward_hook(lambda *arguments: seen.append(arguments))
    assert_same_step(ours, theirs, on(40, 16))
    assert biases[0] is ours[0].bias
    assert (biases[1], len(seen)) == (None, 1)


def test_torchs_own_transformer_layer(launches, monkeypatch):
    calls = spy_on_attention(monkeypatch)
    padding = torch.arange(20) >= torch.tensor([[20], [13]])
    x = torch.randn(2, 20, 16)
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, nn.GELU(), batch_first=True)
    ours, theirs = pair(layer)
    assert_same_step(ours, theirs, lambda m: (m(x, src_key_padding_mask=padding) * x).mean().exp())
    assert torch.equal(calls[0]["key_mask"], ~padding)
    assert {"opdock_layer_norm", "opdock_bias_gelu"} <= set(launches)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


def spy_on_attention(monkeypatch):
    calls, attention = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda **given: calls.append(given) or attention(**given))
    return calls


class Attends(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.qkv, self.options = nn.Linear(16, 48), options

    def forward(self, x):
        q, k, v = self.qkv(x).view(2, 20, 3, 2, 8).permute(2, 0, 3, 1, 4)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **self.options)
        return out.transpose(1, 2).flatten(2)


CAUSAL = torch.ones(20, 20, dtype=torch.bool, device="cpu").tril()
KEYS = (torch.arange(20, device="cpu") >= torch.tensor([[0], [6]], device="cpu"))[:, None, None]
MASKS = {
    "causal": ({"is_causal": True, "scale": 0.2}, True),
    "causal, as a mask": ({"attn_mask": CAUSAL}, True),
    "padding": ({"attn_mask": KEYS}, True),
    "padding on the left, and causal": ({"attn_mask": KEYS & CAUSAL}, True),
    "added": ({"attn_mask": torch.where(KEYS, 0.0, -math.inf)}, True),
    "window": ({"attn_mask": CAUSAL.triu(-4)}, False),
    "for each head": ({"attn_mask": torch.stack([CAUSAL, CAUSAL.T])}, False),
    "a bias": ({"attn_mask": torch.where(KEYS, 0.0, -2.0)}, False),
}


@pytest.mark.parametrize(("options", "is_ours"), MASKS.values(), ids=MASKS)
def test_attention_is_ours_only_for_masks_that_it_has(monkeypatch, options, is_ours):
    calls = spy_on_attention(monkeypatch)
    assert_same_step(*pair(Attends(**options)), on(2, 20, 16))
    assert len(calls) == is_ours


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama"])
def test_a_hugging_face_model_reaches_our_attention_with_its_dropout(monkeypatch, family):
    calls = spy_on_attention(monkeypatch)
    name = {"gpt2": "attn_pdrop", "bert": "attention_probs_dropout_prob"}
    model = opdock.optimize(small(family, **{name.get(family, "attention_dropout"): 0.25}))
    loss_of(model, attention_mask=KEYS[:, 0, 0, [*range(20), -1, -1, -1, -1]].long())
    assert [(c["dropout_p"], c.get("causal", False)) for c in calls] == [
        (0.25, family != "bert")
    ] * 2


def test_tables_that_do_not_hold_each_angle_twice_keep_the_models_rotation(launches):
    models = pair(small())
    for each in models:
        scale = torch.linspace(1, 2, 16)
        each.model.rotary_emb.register_forward_hook(lambda *a, s=scale: [x * s for x in a[2]])
    assert_same_step(*models)
    assert "opdock_rotary_embedding" not in launches


def test_with_no_kernel_the_models_own_code_runs_and_the_report_says_so(monkeypatch, launches):
    loaded = ops.load("rms_norm")
    monkeypatch.setattr(loaded, "kernel", definition("rms_norm").reference)
    monkeypatch.setattr(loaded, "origin", "reference")
    model = opdock.optimize(norm_of(NORMS["usual"]))
    monkeypatch.setattr(ops, "rms_norm", None)
    model(torch.ones(2, 16))
    assert "which has no kernel" in opdock.explain(model)[0].detail


def test_a_model_on_the_meta_device_can_be_optimized_before_it_is_filled(launches):
    theirs = small()
    with torch.device("meta"):
        ours = opdock.optimize(type(theirs)(theirs.config))
    ours.load_state_dict(theirs.state_dict(), assign=True)
    ours.model.rotary_emb = theirs.model.rotary_emb
    torch.testing.assert_close(loss_of(ours), loss_of(theirs))
    assert "opdock_rms_norm" in launches


@pytest.mark.parametrize("part", ["norms", "activations", "rotary", "attention", "linear", "loss"])
def test_each_part_can_be_switched_off(part):
    model = opdock.optimize(small())
    everything = changed_parts(model)
    assert changed_parts(opdock.optimize(model, skip=part)) == everything - {part} != everything
    assert {e.detail for e in opdock.explain(model) if e.part == part} == {"not asked for"}
    assert_same_step(model, small())


def test_a_submodule_can_be_switched_off():
    model = opdock.optimize(small(), skip=["model.layers.0"])
    changed = {each.module for each in opdock.explain(model) if each.changed}
    assert {name.split(".")[2] for name in changed if "layers" in name} == {"1"}


def test_the_loss_is_left_with_its_head():
    assert "loss" not in changed_parts(opdock.optimize(small(), skip="lm_head"))


def test_undoing_leaves_no_trace(launches):
    model = small()
    before = [set(vars(each)) for each in model.modules()]
    assert opdock.unoptimize(opdock.optimize(opdock.optimize(model))) is model
    assert [set(vars(each)) for each in model.modules()] == before
    loss_of(model)
    assert not launches


def test_a_forward_that_something_else_has_replaced_stays():
    model = norm_of(NORMS["usual"])
    model.forward = theirs = lambda x: x
    assert opdock.unoptimize(opdock.optimize(model)).forward is theirs
    assert "something else" in opdock.explain(model)[0].detail


def test_the_report_as_text():
    lines = [
        " ".join(x.split()) for x in str(opdock.explain(opdock.optimize(small()))).splitlines()
    ]
    assert lines[0] == "Changed"
    assert "activations 2 model.layers.*.mlp LlamaMLP ops.swiglu" in lines
    assert "linear 1 lm_head Linear onednn forward, onednn backward" in lines
    assert lines[-2:] == [
        "Left alone",
        "- 1 model.embed_tokens Embedding opdock has no faster form of it",
    ]


def test_a_model_that_cannot_be_helped_comes_back_with_one_line(caplog):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(1, 4), nn.ReLU())
    with caplog.at_level(logging.WARNING, "opdock"):
        assert opdock.optimize(model) is model
    (line,) = caplog.text.splitlines()
    assert "left this Sequential unchanged" in line
    assert not any("forward" in vars(each) for each in model.modules())


def test_bad_input_changes_nothing():
    model = opdock.optimize(small())
    before = opdock.explain(model)
    with pytest.raises(ValueError, match=r"'norm', which is neither.*norms, activations"):
        opdock.optimize(model, skip=["loss", "norm"])
    with pytest.raises(TypeError, match="fast"):
        opdock.optimize(model, fast=True)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not str"):
        opdock.optimize("gpt2")
    assert opdock.explain(model) == before


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: opdock.unoptimize(torch.fx.symbolic_trace(model)),  # it shares the layers
        torch.jit.trace,
        lambda model, x: torch.vmap(model),
    ],
    ids=["export", "fx", "trace", "vmap"],
)
def test_tracers_get_the_models_own_code(launches, record):
    layers = nn.LayerNorm(16), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)
    ours, theirs = pair(nn.Sequential(*layers))
    x = torch.randn(2, 20, 16)
    recorded = record(ours, x)
    launches.clear()
    torch.testing.assert_close(recorded(x), theirs(x))
    assert not launches
