"""`save_quantized` and `load_quantized`."""

import stat
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import opdock
from opdock.integrations._safetensors import _file
from opdock.io import TransferError
from weights.models import (
    assert_unchanged,
    language_model,
    logits,
    mlp,
    nbytes,
    quantized_names,
    snapshot,
)


@pytest.fixture
def path(tmp_path):
    opdock.save_quantized(opdock.quantize_weights(mlp(1), 4), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def on_meta(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("family", "bits", "dtype"),
    [("llama", 8, torch.bfloat16), ("gpt2", 4, torch.float32), ("gemma", 4, torch.float32)],
)
def test_a_model_on_the_meta_device_becomes_the_saved_one(family, bits, dtype, path, monkeypatch):
    model = opdock.quantize_weights(language_model(family).to(dtype), bits)
    with monkeypatch.context() as patch:
        patch.setattr(opdock.ops, "dequantize", lambda *_: pytest.fail("a weight was unpacked"))
        opdock.save_quantized(model, path)
        loaded = opdock.load_quantized(on_meta(model.config), path)
    assert torch.equal(logits(loaded), logits(model))
    assert_unchanged(loaded, snapshot(model))
    assert nbytes(loaded) == nbytes(model)  # so ties are kept
    assert all(each.requires_grad for each in loaded.parameters())


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model,
        lambda model: model.to_empty(device=torch.get_default_device()),
        lambda model: opdock.quantize_weights(model, 4),
        opdock.optimize,
    ],
    ids=["float", "empty", "quantized", "optimized"],
)
def test_a_model_that_has_weights_becomes_it_too(prepare, path):
    model = opdock.quantize_weights(language_model(), skip="model.layers.1")
    opdock.save_quantized(model, path)
    other = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    loaded = opdock.load_quantized(prepare(other), path)
    assert quantized_names(loaded) == quantized_names(model)
    assert all(each.requires_grad for each in loaded.model.layers[1].parameters())
    torch.testing.assert_close(logits(loaded), logits(model), rtol=0, atol=2e-5)


def test_buffers_and_plain_attributes_of_any_layout_come_back(path):
    def make():
        model = mlp().append(nn.BatchNorm1d(16))
        model.table = torch.arange(6.0).view(2, 3).T
        model.register_buffer("row", model.table[1], persistent=False)
        model.register_buffer("none", torch.zeros(0, dtype=torch.bool))
        return model

    opdock.save_quantized(model := opdock.quantize_weights(make()), path)
    with torch.device("meta"):
        loaded = make()
    opdock.load_quantized(loaded, path)
    assert_unchanged(loaded, snapshot(model))
    assert (loaded.table.tolist(), loaded.row.tolist()) == ([[0, 3], [1, 4], [2, 5]], [1, 4])


@pytest.mark.cpu_only
def test_a_flip_in_any_byte_is_refused_before_any_change(path):
    def make():
        return nn.Sequential(nn.Linear(16, 1))

    opdock.save_quantized(opdock.quantize_weights(make()), path)
    whole, model = path.read_bytes(), make()
    before = snapshot(model)
    for place, byte in enumerate(whole):
        path.write_bytes(whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(opdock.OpdockError, match=r"damaged|format version"):
            opdock.load_quantized(model, path)
    assert_unchanged(model, before)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_file_that_was_cut_short(path, length):
    path.write_bytes(path.read_bytes()[:length])
    before = snapshot(model := mlp())
    with pytest.raises(opdock.OpdockError, match="is damaged, so the model was left unchanged"):
        opdock.load_quantized(model, path)
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: [nn.Linear(32, 8, bias=False)], r"shape \[16, 32\] in the file, and \[8, 32\]"),
        (lambda: [nn.Linear(32, 16)], r"the file lacks 2\.bias"),
        (list, r"the model lacks 2\.weight"),
        (lambda: [nn.LayerNorm((16, 32), bias=False)], "in the model it computes no plain product"),
    ],
)
def test_a_file_for_another_model(path, last, message):
    model = nn.Sequential(*mlp()[:2], *last())
    before = snapshot(model)
    with pytest.raises(opdock.OpdockError, match=rf"(?s)is for another model.*{message}"):
        opdock.load_quantized(model, path)
    assert_unchanged(model, before)


def test_a_file_for_another_model_of_the_same_shapes(path):
    model = opdock.quantize_weights(language_model("gpt2", tie_word_embeddings=False))
    opdock.save_quantized(model, path)
    with pytest.raises(
        opdock.OpdockError, match=r"(?s)heads is 2 in the file.*head\.weight is tied"
    ):
        opdock.load_quantized(language_model("gpt2", n_head=4), path)


@pytest.mark.cpu_only
def test_files_of_other_kinds(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_file, "VERSION", "2")
        opdock.save_quantized(opdock.quantize_weights(mlp()), path)
    with pytest.raises(opdock.OpdockError, match=r"(?s)format version 2.*upgrade opdock"):
        opdock.load_quantized(mlp(), path)
    safetensors.torch.save_model(mlp(), path)
    with pytest.raises(opdock.OpdockError, match="holds no quantized model"):
        opdock.load_quantized(mlp(), path)
    with pytest.raises(TransferError, match="No such file"):
        opdock.load_quantized(mlp(), path.with_name("absent"))
    with pytest.raises(TransferError, match="not a folder"):
        opdock.load_quantized(mlp(), path.parent)


def test_a_model_that_the_file_could_not_hold_is_refused(path):
    class Counting(nn.Module):
        def get_extra_state(self):
            return {}

    whole = path.read_bytes()
    with pytest.raises(ValueError, match="call quantize_weights first"):
        opdock.save_quantized(mlp(), path)
    with pytest.raises(ValueError, match=r"0\.weight has no values"):
        opdock.save_quantized(opdock.quantize_weights(mlp()).to("meta"), path)
    with pytest.raises(TypeError, match="3 has extra state"):
        opdock.save_quantized(opdock.quantize_weights(mlp().append(Counting())), path)
    assert path.read_bytes() == whole


def test_a_failed_write_leaves_the_old_file_and_no_other(path):
    resource = pytest.importorskip("resource")
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    model = opdock.quantize_weights(mlp())
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(TransferError, match=r"(?s)cannot write.*too large"):
            opdock.save_quantized(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == whole
    assert list(path.parent.iterdir()) == [path]


def test_a_file_has_the_usual_mode_and_keeps_its_own_and_its_links(path):
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode
    whole = path.read_bytes()
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    opdock.save_quantized(opdock.quantize_weights(mlp()), link)
    assert path.read_bytes() != whole
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_without_safetensors_the_error_says_how_to_get_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(opdock.OpdockError, match=r"(?s)load_quantized needs.*install safetensors"):
        opdock.load_quantized(mlp(), path)


def test_a_model_that_is_made_from_a_trainers_config_generates_as_the_saved_one(path):
    model = opdock.quantize_weights(language_model())
    model.generation_config.update(eos_token_id=[2, 30], repetition_penalty=1.2)
    model.config.use_cache = False  # as Trainer leaves it
    opdock.save_quantized(model, path)
    loaded = opdock.load_quantized(
        transformers.AutoModelForCausalLM.from_config(model.config), path
    )
    settings = loaded.generation_config
    assert (settings.eos_token_id, settings.repetition_penalty) == ([2, 30], 1.2)
    lengths = []
    loaded.model.embed_tokens.register_forward_hook(lambda _, x, __: lengths.append(x[0].size(1)))
    loaded.eval().generate(torch.tensor([[1, 5, 6]]), min_new_tokens=3, max_new_tokens=3)
    assert lengths == [3, 1, 1]


def test_unusual_generation_settings_never_cost_the_weights(path, caplog):
    model = opdock.quantize_weights(language_model())
    unusual = {"compile_config": transformers.CompileConfig(), "sequence_bias": {(5, 6): -3.0}}
    unusual |= {"num_return_sequences": 2, "eos_token_id": torch.tensor([2, 30])}
    vars(model.generation_config).update(unusual)
    opdock.save_quantized(model, path)
    assert caplog.text.count("is not plain data") == 2
    settings = opdock.load_quantized(language_model(), path).generation_config
    assert (settings.num_return_sequences, settings.eos_token_id) == (2, [2, 30])
    assert settings.sequence_bias is settings.compile_config is None


def test_quantizing_after_dequantizing_warns_once_that_a_merge_is_lost(caplog):
    model = opdock.quantize_weights(mlp())
    assert "rounded away" not in caplog.text
    opdock.quantize_weights(opdock.quantize_weights(opdock.dequantize_weights(model)))
    assert caplog.text.count("such as a merged adapter's, have rounded away") == 1
