"""What programs do with a model after it has been quantized."""

import copy
import io
import pickle

import peft
import pytest
import safetensors.torch
import torch
import transformers

import opdock
from optimize.models import batch
from support.devices import GPUS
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


@pytest.fixture
def model():
    return opdock.quantize_weights(language_model("gemma"), 4)


def is_tied(model):
    return model.lm_head.quantized.codes is model.get_input_embeddings().quantized.codes


@pytest.mark.parametrize("device", GPUS)
def test_it_moves_to_a_device_and_back(model, device, tmp_path):
    device = opdock.get_accelerator(device).torch_device()
    wanted, size = logits(model), nbytes(model)
    model.to(device)
    assert model.lm_head.quantized.device == model.lm_head.weight.device == device
    assert is_tied(model)
    assert nbytes(model) == size
    torch.testing.assert_close(logits(model).cpu(), wanted, rtol=0, atol=2e-5)

    opdock.save_quantized(model, tmp_path / "model")
    loaded = opdock.load_quantized(language_model("gemma"), tmp_path / "model", device=device)
    assert torch.equal(logits(loaded), logits(model))
    assert torch.equal(logits(model.cpu()), wanted)


@pytest.mark.parametrize(
    ("cast", "dtype"), [("to", torch.bfloat16), ("type", torch.float16), ("to", torch.float64)]
)
@pytest.mark.cpu_only
def test_a_cast_leaves_the_scales_whole(model, cast, dtype):
    wanted, scales = logits(model), model.lm_head.quantized.scales.clone()
    found = logits(getattr(model, cast)(dtype))
    assert found.dtype == model.lm_head.weight.dtype == model.dtype == dtype
    torch.testing.assert_close(found.float(), wanted, rtol=0, atol=0.03 * wanted.abs().max().item())
    torch.testing.assert_close(model.float().lm_head.quantized.scales, scales, rtol=0, atol=0)
    assert is_tied(model)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, through_torch_save, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_whole_and_apart(model, copied):
    other = copied(model)
    assert torch.equal(logits(other), logits(model))
    assert is_tied(other)
    assert other.lm_head.quantized.codes.data_ptr() != model.lm_head.quantized.codes.data_ptr()


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_a_model_that_was_quantized_alike(assign):
    source, x = opdock.quantize_weights(mlp(1)), torch.ones(64)
    target = opdock.quantize_weights(mlp(2).to("meta") if assign else mlp(2))
    before = target[0].quantized
    assert target[0].quantized is before
    target.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(target(x), source(x))
    assert target[0].quantized is not before


def test_a_state_dict_of_another_kind_is_refused():
    model = opdock.quantize_weights(mlp())
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=r"0\.weight: it is not quantized"):
        model.load_state_dict(mlp().state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"it has .*bits=4.* this layer has .*bits=8"):
        model.load_state_dict(opdock.quantize_weights(mlp(), 4).state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight_scales"):
        model.load_state_dict({})
    assert_unchanged(model, before)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        mlp().load_state_dict(model.state_dict(), strict=False)


@pytest.mark.cpu_only
def test_safetensors_own_calls_keep_a_tie(model, tmp_path):
    safetensors.torch.save_model(model, tmp_path / "model")
    other = opdock.quantize_weights(transformers.AutoModelForCausalLM.from_config(model.config), 4)
    safetensors.torch.load_model(other, tmp_path / "model")
    assert torch.equal(logits(other), logits(model))


@pytest.mark.cpu_only
def test_from_pretrained_does_not_mistake_packed_weights_for_missing_ones(model, tmp_path):
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_tie_weights(model):
    wanted = logits(model)
    model.lm_head.weight = copy.deepcopy(model.lm_head).weight
    assert not is_tied(model)
    model.tie_weights()
    assert is_tied(model)
    assert torch.equal(logits(model), wanted)


@pytest.mark.parametrize("first", [True, False])
def test_optimize_before_or_after(first):
    wanted = opdock.quantize_weights(language_model(vocab_size=2048))
    calls = [opdock.optimize, opdock.quantize_weights][:: 1 if first else -1]
    model = calls[1](calls[0](language_model(vocab_size=2048)))
    assert quantized_names(model) == quantized_names(wanted)
    assert not any(each.changed and each.part == "linear" for each in opdock.explain(model))
    torch.testing.assert_close(logits(model), logits(wanted), rtol=0, atol=2e-5)
    torch.testing.assert_close(*(each.train()(**batch()).loss for each in (model, wanted)))


def test_flops_counts_what_the_float_model_has():
    found = (opdock.flops.profile(m, (tokens(),)) for m in quantized_and_rounded(language_model()))
    ours, theirs = ((each.params, each.macs) for each in found)
    assert ours == theirs


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_compiles_to_one_graph():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(203, 32), torch.nn.Linear(32, 203)
            self.head.weight = self.embedding.weight

        def forward(self, ids):
            return self.head(self.embedding(ids).to(self.head.weight.dtype))

    model = opdock.quantize_weights(Model())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tokens()), model(tokens()))
    exported = torch.export.export(model, (tokens(),)).module()
    torch.testing.assert_close(exported(tokens()), model(tokens()))


def with_lora(model, family):
    torch.manual_seed(3)
    options = {"target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"}
    return peft.get_peft_model(model, peft.LoraConfig(r=16, task_type="CAUSAL_LM", **options))


def losses(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, found = torch.optim.SGD(trained, lr=0.5), []
    for _ in range(3):
        found.append(model(**batch()).loss)
        optimizer.zero_grad()
        found[-1].backward()
        optimizer.step()
    return torch.stack(found).detach()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_as_it_would_on_the_rounded_weights(family):
    pair = quantized_and_rounded(language_model(family), 4)
    ours, rounded = (with_lora(each, family).eval() for each in pair)
    found = losses(ours)
    torch.testing.assert_close(found, losses(rounded))
    assert found[-1] < found[0] - 0.05

    wanted = logits(ours)
    with pytest.raises(opdock.OpdockError, match="dequantize_weights"):
        ours.merge_adapter()
    merged = opdock.dequantize_weights(ours).merge_and_unload()
    torch.testing.assert_close(logits(merged), wanted, rtol=0, atol=2e-5)


def test_adapters_that_are_there_already_stay_trainable():
    config = peft.LoraConfig(r=16, target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(language_model(tie_word_embeddings=False), config)
    trainable = model.get_nb_trainable_parameters()[0]
    opdock.quantize_weights(model)
    assert len(quantized_names(model)) == 16
    assert model.get_nb_trainable_parameters()[0] == trainable


def test_peft_can_still_train_a_classifiers_head():
    model = transformers.AutoModelForSequenceClassification.from_config(language_model().config)
    model = peft.get_peft_model(
        opdock.quantize_weights(model), peft.LoraConfig(task_type="SEQ_CLS")
    )
    model(tokens(), labels=torch.tensor([0, 1])).loss.backward()
    assert model.score.weight.grad.abs().sum() > 0
