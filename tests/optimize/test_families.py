"""Each family of Hugging Face's models computes what it did, on opdock's kernels."""

import pytest
import torch

import opdock
from optimize.models import FAMILIES, assert_same_step, batch, changed_parts, loss_of, pair, small

NO_DROPOUT = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0}, "bert": {"hidden_dropout_prob": 0.0}}
LLAMA = {"rms_norm", "swiglu", "rotary_embedding", "linear_cross_entropy"}
GEMMA = LLAMA - {"swiglu"} | {"bias_gelu_tanh"}
GPT2 = {"layer_norm", "bias_gelu_tanh", "linear_cross_entropy"}
KERNELS = dict.fromkeys(FAMILIES, LLAMA) | {
    "gemma": GEMMA,
    "gemma2": GEMMA,
    "gpt2": GPT2,
    "bert": GPT2 - {"bias_gelu_tanh"} | {"bias_gelu"},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_training_step_is_the_same(launches, family):
    ours, theirs = pair(small(family))
    for padded in (False, True):
        assert_same_step(ours, theirs, lambda model, p=padded: model(**batch(p)).loss)
    wanted = {f"opdock_{name}" for name in KERNELS[family]}
    if ours.device.type != "cpu":  # torch has these in one kernel already
        wanted -= {"opdock_layer_norm", "opdock_bias_gelu"}
        wanted -= {"opdock_bias_gelu_tanh"} if family != "gpt2" else set()
    assert wanted <= set(launches)


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", FAMILIES)
def test_classes_parameters_ties_and_keys_stay(family):
    model = small(family)

    def facts():
        classes = [(type(each), dict(vars(type(each)))) for each in model.modules()]
        tensors = [(name, id(x)) for name, x in model.named_parameters(remove_duplicate=False)]
        names = [dict(type(each).forward.__globals__) for each in model.modules()]
        return classes, tensors, list(model.state_dict()), names, torch.get_rng_state().tolist()

    before = facts()
    assert opdock.optimize(model) is model
    assert facts() == before
    parts = {"norms", "activations", "rotary", "attention", "linear", "loss", "generation"}
    lacks = dict.fromkeys(["gpt2", "bert"], frozenset({"rotary", "generation"}))
    lacks |= {"phi3": {"generation"}, "gemma2": {"attention", "generation"}}  # it caps its scores
    assert changed_parts(model) == parts - lacks.get(family, set())


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma", "gpt2"])
def test_generation_and_evaluation_are_the_same(family):
    ours, theirs = (each.eval() for each in pair(small(family)))
    prompt = {name: each for name, each in batch().items() if name != "labels"}
    found, wanted = (each.generate(**prompt, max_new_tokens=5) for each in (ours, theirs))
    assert torch.equal(found, wanted)
    found, wanted = (each(**batch()) for each in (ours, theirs))
    assert type(found.logits) is torch.Tensor
    torch.testing.assert_close((found.loss, found.logits), (wanted.loss, wanted.logits))


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", ["cohere", "glm", "olmo2", "granite", "gpt_neox", "starcoder2"])
def test_families_that_differ_in_small_ways_stay_right(family):
    ours, theirs = pair(small(family, bos_token_id=1, eos_token_id=1, attention_dropout=0.0))
    assert_same_step(ours, theirs)
    assert changed_parts(ours)


@pytest.mark.cpu_only
def test_the_report_says_why_a_variant_was_left():
    model = opdock.optimize(small("glm", eos_token_id=1, attn_implementation="eager"))
    left = {e.part: e.detail for e in opdock.explain(model) if not e.changed}
    assert left["rotary"] == "it does not turn its pairs as Llama does"
    assert "eager" in left["attention"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "bert"])
@pytest.mark.parametrize("how", ["autocast", "converted"])
def test_bf16_is_as_close_to_fp32_as_the_models_own(family, how):
    def in_bf16(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            loss = loss_of(model.bfloat16() if how == "converted" else model)
        return loss, gradient(model, loss)

    def gradient(model, loss):
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    model = small(family, **NO_DROPOUT.get(family, {}))
    wanted = gradient(model, loss_of(model))
    (our_loss, ours), (their_loss, theirs) = map(in_bf16, pair(model))
    assert (our_loss.dtype, ours.dtype) == (their_loss.dtype, theirs.dtype)
    assert (ours - wanted).norm() < 1.3 * (theirs - wanted).norm()
