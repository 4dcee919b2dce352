"""An optimized decoder takes each step of generation in one call, and generates what it did."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import transformers

import opdock
from opdock.nn._optimize import _cache
from optimize.models import pair, small

SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": None}
OTHER_PARTS = ("norms", "activations", "rotary", "attention", "linear", "loss")
NEW = 5


@functools.cache
def _checked_once(family, **options):
    return pair(small(family, **SHAPE | options).eval(), skip=OTHER_PARTS)


def models(family="llama", **options):
    return copy.deepcopy(_checked_once(family, **options))


def prompt(rows=1, length=4):
    """Each row after the first is padded on the left."""
    tokens = torch.arange(rows * length).view(rows, length) * 37 % 200 + 2
    mask = (torch.arange(length) >= torch.arange(rows)[:, None]).long()
    return {"input_ids": tokens * mask, "attention_mask": mask}


def generate(model, given, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": NEW, "output_logits": True} | options
    return model.generate(**given, return_dict_in_generate=True, **options)


def assert_same_generation(ours, theirs, given=None, **options):
    found, wanted = (generate(each, given or prompt(), **options) for each in (ours, theirs))
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(found.logits, wanted.logits, rtol=0, atol=1e-4)
    return found, wanted


class Session:
    """Feeds the same tokens to both models, each with its own cache."""

    def __init__(self, ours, theirs):
        self.models = ours, theirs
        self.caches = [transformers.DynamicCache(config=each.config) for each in self.models]

    def feed(self, *rows, mode=torch.no_grad, **options):
        with mode():
            found, wanted = (
                model(torch.tensor(rows), cache=cache, **options)
                for model, cache in zip(self.models, self.caches, strict=True)
            )
        torch.testing.assert_close(found[0], wanted[0], rtol=0, atol=1e-4)
        ours, theirs = (
            [(x.keys, x.values, x.get_seq_length()) for x in c.layers] for c in self.caches
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
        return found, wanted


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma"])
def test_each_family_generates_the_same_from_a_padded_batch(steps, family):
    assert_same_generation(*models(family), prompt(rows=2), max_new_tokens=3)
    assert len(steps) == 3


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("first", ["optimize", "quantize_weights"])
def test_quantized_models_do_too(steps, bits, first):
    ours, theirs = (opdock.quantize_weights(each, bits) for each in models())
    ours = ours if first == "optimize" else opdock.optimize(copy.deepcopy(theirs))
    assert_same_generation(ours, theirs, max_new_tokens=2)
    assert len(steps) == 2


@pytest.mark.cpu_only
class TestOnTheCpu:
    @pytest.mark.parametrize(
        ("given", "options", "served"),
        [
            ({"rows": 2}, {"do_sample": True}, NEW),
            ({"rows": 2}, {"num_beams": 3}, NEW - 1),
            ({"length": 40}, {}, NEW - 1),
            ({}, {"cache_implementation": "static"}, 0),
            ({}, {"use_cache": False}, 0),
            ({}, {"output_hidden_states": True}, 0),
        ],
    )
    def test_ways_to_generate(self, steps, given, options, served):
        assert_same_generation(*models(), prompt(**given), **options)
        assert len(steps) == served

    def test_an_assistant_whose_guesses_are_cropped(self, steps):
        (ours, theirs), (assistant, _) = models(), models("qwen2")
        found = generate(ours, prompt(), assistant_model=assistant)
        assert torch.equal(found.sequences, generate(theirs, prompt()).sequences)
        assert len(steps) > NEW

    def test_bf16_is_as_close_to_fp32_as_the_models_own(self, steps):
        ours, theirs = (each.bfloat16() for each in models())
        exact = copy.deepcopy(theirs).float()
        logits = [
            generate(each, prompt(length=16), max_new_tokens=1).logits[0]
            for each in (ours, theirs, exact)
        ]
        assert (logits[0] - logits[2]).norm() < (logits[1] - logits[2]).norm()
        assert len(steps) == 1

    def test_the_models_own_code_takes_over_at_a_sliding_window(self, steps):
        assert_same_generation(*models("mistral"), max_new_tokens=8)
        assert len(steps) == 4

    def test_a_cache_grows_and_stays_valid_for_its_users(self, steps, monkeypatch):
        monkeypatch.setattr(_cache, "_LEAST_ROOM", 1)
        session = Session(*models())
        for token in range(3, 8):
            session.feed([token, 9])
        held = session.caches[0].layers[0].keys
        before = held.clone()
        for change in (
            lambda cache: cache.crop(-3) or cache,
            lambda cache: cache.layers[1].values.mul_(2) is None or cache,
            copy.deepcopy,
            lambda cache: pickle.loads(pickle.dumps(cache)),
        ):
            session.caches = [change(each) for each in session.caches]
            session.feed([11])
        assert torch.equal(held, before)
        for cache in session.caches:
            cache.batch_repeat_interleave(2)
        session.feed([5], [6], mode=torch.inference_mode)
        session.feed([7], [8], attention_mask=torch.ones(2, 13))
        session.feed([7] * 9, [8] * 9)  # too many rows
        session.feed([1], [2])
        assert len(steps) == 5 + 4 + 3

    def test_two_branches_of_one_cache_do_not_overwrite_each_other(self):
        session = Session(*models())
        session.feed([3, 4])
        branch = copy.copy(session)
        branch.caches = [copy.copy(each) for each in session.caches]
        for cache in branch.caches:
            cache.layers = [copy.copy(each) for each in cache.layers]
        for each, token in ((session, 5), (branch, 6), (session, 7), (branch, 8)):
            each.feed([token])

    @pytest.mark.parametrize(
        ("change", "is_served"),
        [
            (lambda m: m.layers[1].mlp.up_proj.weight.data.mul_(2), True),
            (lambda m: setattr(m.norm.weight, "data", m.norm.weight.flip(0)), True),
            (lambda m: setattr(m.layers[0].mlp.up_proj, "bias", m.norm.weight), True),
            (lambda m: setattr(m.layers[0], "mlp", m.layers[1].mlp), True),
            (lambda m: opdock.quantize_weights(m.layers[1]), True),
            (lambda m: setattr(m.config, "pad_token_id", 3), True),
            (lambda m: m.embed_tokens.register_forward_hook(lambda _, x, y: 2 * y), True),
            (lambda m: m.layers[1].mlp.register_forward_hook(lambda _, x, y: 2 * y), False),
            (lambda m: m.norm.register_forward_pre_hook(lambda _, x: x[0] + 1), False),
            (lambda m: setattr(m.layers[0].self_attn.o_proj, "forward", torch.sin), False),
            (lambda m: setattr(m.layers[1].mlp, "act_fn", torch.nn.ReLU()), False),
            (lambda m: setattr(m.config, "is_causal", False), False),
            (lambda m: m.train(), False),
        ],
    )  # fmt: skip
    def test_a_change_between_two_steps_is_followed(self, steps, change, is_served):
        session = Session(*models())
        session.feed([3, 4])
        for each in session.models:
            change(each.model)
        session.feed([5, 6])
        assert len(steps) == 1 + is_served

    def test_settings_and_functions_are_read_again_for_each_cache(self, steps, monkeypatch):
        ours, theirs = models()
        for layer in (*ours.model.layers, *theirs.model.layers):
            layer.self_attn.scaling = 1.0
        Session(ours, theirs).feed([3, 4])
        assert len(steps) == 1
        code = type(ours.model).forward.__module__
        monkeypatch.setattr(f"{code}.apply_rotary_pos_emb", lambda q, k, *_: (q, k))
        Session(ours, theirs).feed([3, 4])
        assert len(steps) == 1

    def test_calls_that_ask_for_more_run_the_models_own_code(self, steps):
        session = Session(*models(attn_implementation="eager"))
        found, wanted = session.feed([3, 4], output_attentions=True)
        torch.testing.assert_close(found.attentions, wanted.attentions)
        session.feed([5], attention_mask=torch.tensor([[[[0.0, -2.0, 1.0]]]]))
        assert session.feed([6], mode=torch.enable_grad)[0].logits.requires_grad
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            session.feed([7])
        assert not steps
        session.feed([8])  # Hugging Face's own hooks are still there
        assert len(steps) == 1

    def test_lora_is_applied_and_is_fast_once_merged(self, steps):
        import peft

        def adapted(model):
            torch.manual_seed(0)
            config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
            return peft.get_peft_model(model, config).eval()

        ours, theirs = map(adapted, models())
        assert_same_generation(ours, theirs)
        assert not steps
        assert_same_generation(ours.merge_and_unload(), theirs)
        assert len(steps) == NEW

    def test_a_pickled_model_is_served_and_keeps_no_weights_after_generating(self, steps):
        ours = pickle.loads(pickle.dumps(models()[0]))
        generate(ours, prompt())
        assert len(steps) == NEW
        weight = weakref.ref(ours.model.layers[0].mlp.up_proj.weight)
        opdock.quantize_weights(ours)
        gc.collect()
        assert weight() is None

    @pytest.mark.parametrize(
        ("family", "options", "reason"),
        [
            ("granite", {"residual_multiplier": 0.99}, "do not compute"),
            ("helium", {"head_dim": 16}, "do not compute"),  # it turns neighbouring pairs
            ("smollm3", {"no_rope_layer_interval": 2}, "do not compute"),
            ("ministral3", {}, "do not compute"),  # it scales the queries of far positions
            ("gemma2", {}, "post_feedforward_layernorm"),
            ("llama", {"hidden_act": "relu"}, "neither SiLU nor a GELU"),
        ],
    )
    def test_a_variant_is_left_with_the_reason(self, family, options, reason):
        model = small(family, **SHAPE | options)
        (entry,) = (each for each in opdock.explain(model) if each.part == "generation")
        assert reason in entry.detail

    def test_a_skipped_layer_keeps_its_own_code(self, steps):
        ours, _ = models()
        generate(opdock.optimize(ours, skip=[*OTHER_PARTS, "model.layers.1"]), prompt())
        assert not steps


def test_a_cache_is_pickled_at_its_own_size_and_freed_at_once(steps):
    ours, theirs = models()
    results = [generate(model, prompt()) for model in (ours, theirs)]
    assert steps
    saved, plain = (pickle.dumps(each.past_key_values) for each in results)
    assert len(saved) < 1.1 * len(plain)
    found, wanted = (pickle.loads(each).layers[0].keys for each in (saved, plain))
    torch.testing.assert_close(found, wanted)
    layer = weakref.ref(results[0].past_key_values.layers[0])
    del results
    assert layer() is None
