"""Which layers are packed, and what they then compute."""

import gc
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations

import opdock
from opdock.nn import QuantizedLinear, _quantize
from weights.models import (
    assert_unchanged,
    language_model,
    logits,
    mlp,
    nbytes,
    quantized_and_rounded,
    quantized_names,
    snapshot,
    tokens,
)


@pytest.mark.parametrize(
    ("family", "bits"), [("llama", 8), ("llama", 4), ("gpt2", 4), ("gemma", 8), ("bert", 8)]
)
def test_a_model_computes_what_its_rounded_weights_would(family, bits, caplog):
    ours, rounded = quantized_and_rounded(language_model(family), bits)
    torch.testing.assert_close(logits(ours), logits(rounded), rtol=0, atol=2e-5)
    assert not torch.equal(logits(rounded), logits(language_model(family)))
    left = [name for name, each in ours.named_parameters() if each.dim() == 2]
    assert all("position" in name or "token_type" in name or "wpe" in name for name in left)
    assert "left these layers" not in caplog.text
    head, embedding = ours.get_output_embeddings(), ours.get_input_embeddings()
    assert head.quantized.codes is embedding.quantized.codes


def test_4_bits_use_all_16_codes_and_keep_zeros_and_the_largest_weight(monkeypatch):
    for name in ("_CPU_RUN", "_DEVICE_RUN"):
        monkeypatch.setattr(_quantize._rounding, name, 48)
    layer, levels = nn.Linear(16, 5), torch.arange(-8.0, 8.0)
    weight = levels * torch.tensor([[1.0], [-0.5], [0.0], [2.0**124], [1.0]])
    layer.weight.data.copy_(weight)
    layer.weight.data[4, 1:] += torch.tensor([0.4] * 14 + [0.9])
    assert torch.equal(opdock.quantize_weights(layer, 4).weight, weight)


def test_it_generates_on_the_kernel(monkeypatch):
    ours, rounded = quantized_and_rounded(language_model(intermediate_size=64))
    op, calls = opdock.ops.load("quantized_linear", torch.get_default_device()), []
    assert op.native, op.reason
    kernel = op.kernel
    monkeypatch.setattr(op, "kernel", lambda *args: calls.append(1) or kernel(*args))
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(*(each.generate(tokens(), **options) for each in (ours, rounded)))
    assert len(calls) == 3 * 15


def test_layers_that_read_their_childrens_weights():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    ours, rounded = quantized_and_rounded(encoder)
    assert quantized_names(ours) == ["self_attn.out_proj", "linear1", "linear2"]
    x = torch.randn(2, 5, 32)
    with torch.inference_mode():
        torch.testing.assert_close(ours(x), rounded(x))

    config = transformers.T5Config(vocab_size=203, d_model=32, d_kv=16, d_ff=32, num_layers=1)
    ours, rounded = quantized_and_rounded(transformers.T5ForConditionalGeneration(config).eval())
    assert {"shared", "decoder.embed_tokens", "lm_head"} <= {*quantized_names(ours)}
    found = (each(tokens(), decoder_input_ids=tokens()).logits for each in (ours, rounded))
    torch.testing.assert_close(*found, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("bits", "share"), [(8, 0.30), (4, 0.18)])
def test_the_weights_share_of_fp32s_memory(bits, share):
    model = language_model(hidden_size=192, intermediate_size=256, head_dim=64)
    before = nbytes(model)
    assert bits / 32 < nbytes(opdock.quantize_weights(model, bits)) / before <= share


def test_each_original_is_freed_before_the_next_is_packed(monkeypatch):
    model = language_model()
    weights = [weakref.ref(each) for each in model.parameters() if each.dim() == 2]
    alive, pack = [], _quantize._pack

    def counted(*arguments):
        pack(*arguments)
        alive.append(sum(each() is not None for each in weights))

    monkeypatch.setattr(_quantize, "_pack", counted)
    gc.disable()
    try:
        opdock.quantize_weights(model)
    finally:
        gc.enable()
    assert alive == list(reversed(range(len(weights))))


def test_a_layer_stays_the_same_object_with_its_hooks():
    layer, seen = nn.Linear(32, 32), []
    layer.register_forward_hook(lambda module, args, out: seen.append(module))
    model = opdock.quantize_weights(nn.Sequential(layer, layer))
    model(torch.ones(32))
    assert seen == [layer, layer]
    assert isinstance(layer, QuantizedLinear)
    assert isinstance(layer, nn.Linear)
    assert "QuantizedLinear(shape=(32, 32), bits=8, group_size=32" in repr(model)
    assert isinstance(opdock.quantize_weights(nn.Linear(16, 1)), QuantizedLinear)


def test_the_weight_can_be_read():
    ours, rounded = quantized_and_rounded(language_model("gpt2"))
    for name in ("transformer.h.0.mlp.c_fc", "lm_head"):
        weight, wanted = (each.get_submodule(name).weight for each in (ours, rounded))
        assert (weight.shape, weight.dtype) == (wanted.shape, wanted.dtype)
        assert weight.device == wanted.device
        assert torch.equal(weight.T[3], wanted.T[3])
        assert weight.tolist() == wanted.tolist()
    x = torch.ones(32)
    torch.testing.assert_close(nn.functional.linear(x, weight), nn.functional.linear(x, wanted))
    assert torch.equal(nn.functional.embedding(tokens(), weight), wanted[tokens()])
    assert weight is ours.transformer.wte.weight


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.data += 1",
        "layer.weight.data = torch.zeros(32, 64)",
        "layer.weight[0] = 0",
        "layer.weight.requires_grad_()",
        "layer.reset_parameters()",
        "with torch.inference_mode(): layer.weight.detach().zero_()",
    ],
)
def test_a_write_to_the_weight_is_refused_and_not_lost(write):
    with pytest.raises(opdock.OpdockError, match=r"(?s)cannot be changed.*dequantize_weights"):
        exec(write, {"torch": torch, "layer": opdock.quantize_weights(mlp())[0]})


def test_an_embedding_refuses_an_index_out_of_range():
    embedding = opdock.quantize_weights(language_model()).get_input_embeddings()
    assert embedding(tokens()[:0]).shape == (0, 8, 32)
    for index in (-1, 203):
        with pytest.raises(IndexError):
            embedding(torch.tensor([index]))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Spelled(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def test_layers_that_cannot_be_quantized_are_left_and_named(caplog):
    replaced, limited, head = nn.Linear(32, 4), nn.Embedding(4, 32, max_norm=1), nn.Linear(32, 4)
    replaced.forward, head.weight = lambda x: x, limited.weight
    left = {
        "odd": (nn.Linear(100, 4), "its rows of 100 do not divide into groups of 64"),
        "wide": (nn.Linear(32, 4).double(), "its weight is torch.float64"),
        "lazy": (nn.LazyLinear(4), "its weight has no shape yet"),
        "normed": (parametrizations.weight_norm(nn.Linear(32, 4)), "its weight is computed"),
        "doubling, conv": (Doubling(32, 4), "it computes no plain product"),
        "replaced": (replaced, "something else has replaced its forward"),
        "limited": (limited, "max_norm"),
        "head": (head, "its weight is shared with a layer that is left"),
        "attention": (nn.MultiheadAttention(32, 2), "its in_proj_weight is a bare parameter"),
    }
    model = nn.ModuleDict({name.split(",")[0]: layer for name, (layer, _) in left.items()})
    model.update({"conv": nn.Conv1d(32, 32, 1), "spelled": Spelled(48, 4, bias=False)})
    opdock.quantize_weights(model)
    assert quantized_names(model) == ["attention.out_proj", "spelled"]
    assert model.spelled.quantized.group_size == 16
    for name, (_, reason) in left.items():
        assert f"  {name}: {reason}" in caplog.text


def test_a_second_call_packs_only_what_was_skipped(caplog):
    model = opdock.quantize_weights(language_model(), 4, skip="lm_head")
    assert "model.embed_tokens: its weight is shared" in caplog.text
    first = model.model.layers[0].mlp.up_proj.quantized
    opdock.quantize_weights(model, 8)
    assert model.model.layers[0].mlp.up_proj.quantized is first
    assert model.lm_head.quantized.bits == 8
    assert "model.layers.*.mlp.up_proj" in caplog.text
    assert "it already has 4 bits" in caplog.text


def test_a_model_with_no_linear_layer_is_reported(caplog):
    opdock.quantize_weights(nn.LayerNorm(4))
    assert "found no linear layer to pack in this LayerNorm" in caplog.text


@pytest.mark.parametrize(
    ("value", "place", "kind"),
    [("nan", 2, "weight"), ("inf", 2, "weight"), ("-inf", 0, "bias"), ("nan", 3, "weight")],
)
def test_a_weight_that_is_not_finite_raises_before_any_change(value, place, kind):
    model = mlp().append(nn.LayerNorm(16))
    getattr(model[place], kind).data.view(-1)[9] = float(value)
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"the {kind} of {place} is not finite"):
        opdock.quantize_weights(model)
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, "bits must be 8 or 4"),
        ({"group_size": 0}, "group_size must be from 1"),
        ({"bits": 4, "group_size": 33}, "must be even"),
        ({"skip": "head"}, "skip has 'head', which is no submodule"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        opdock.quantize_weights(mlp(), **options)


def test_dequantize_weights_gives_the_float_model_back():
    ours, rounded = quantized_and_rounded(language_model("gpt2"))
    assert_unchanged(opdock.dequantize_weights(ours), snapshot(rounded))
    assert list(dict(ours.named_parameters())) == list(dict(rounded.named_parameters()))
    assert ours.lm_head.weight is ours.transformer.wte.weight
