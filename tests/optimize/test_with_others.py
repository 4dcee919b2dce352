"""What users do with a model still works once it is optimized."""

import copy
import inspect
import io
import pickle

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.flop_counter import FlopCounterMode

import opdock
from opdock.nn._optimize import _deferred
from optimize.models import assert_same_step, batch, changed_parts, loss_of, pair, small, step
from support.programs import ROOT

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`"),
]
LOSS = "opdock_linear_cross_entropy"


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_optimized_and_uses_its_own_weights(launches, family, duplicate):
    first, theirs = pair(small(family))
    second = duplicate(first)
    for each in first.parameters():
        each.data.zero_()
    assert_same_step(second, theirs)
    assert LOSS in launches
    assert opdock.explain(second) == opdock.explain(first)
    assert not changed_parts(opdock.unoptimize(second))


def test_a_model_pickled_by_an_earlier_version_loads(launches):
    model = pickle.loads((ROOT / "tests/stored/optimized-model-1.pickle").read_bytes())
    x = torch.randn(3, 8)
    found = model(x)
    assert launches == ["opdock_rms_norm"]
    torch.testing.assert_close(found, opdock.unoptimize(model)(x))


def test_save_pretrained_writes_the_same_files(tmp_path):
    for name, model in zip("ab", pair(small()), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, theirs = ({x.name: x.read_bytes() for x in (tmp_path / n).iterdir()} for n in "ab")
    assert ours == theirs


def test_the_signature_stays():
    ours, theirs = pair(small())
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(launches, family, is_reentrant):
    dropout = {"attn_pdrop": 0.3} if family == "gpt2" else {"attention_dropout": 0.3}
    plain = opdock.optimize(small(family, **dropout))
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_step(checkpointed, plain, lambda model: loss_of(model, use_cache=False))
    assert LOSS in launches


def test_a_counter_may_surround_just_the_forward_pass_of_a_checkpointed_model():
    def counted(model):
        model.gradient_checkpointing_enable()
        with FlopCounterMode(display=False):
            return loss_of(model, use_cache=False)

    assert_same_step(*pair(small()), counted)


def test_the_flops_of_a_training_step_stay():
    ours, theirs = (
        opdock.flops.profile(lambda m=model: loss_of(m), backward=True) for model in pair(small())
    )
    assert ours.macs + ours.backward_macs == theirs.macs + theirs.backward_macs


@pytest.mark.parametrize("is_optimized_first", [True, False])
@pytest.mark.parametrize("targets", [["q_proj", "gate_proj", "down_proj"], ["lm_head"]])
def test_lora(launches, is_optimized_first, targets):
    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ours, theirs = (small(tie_word_embeddings=False) for _ in range(2))
    ours = adapted(opdock.optimize(ours)) if is_optimized_first else opdock.optimize(adapted(ours))
    assert_same_step(ours, adapted(theirs))
    assert "opdock_swiglu" in launches
    assert (LOSS in launches) == ("lm_head" not in targets)


def test_resized_embeddings(launches):
    ours, theirs = pair(small())
    for model in (ours, theirs):
        torch.manual_seed(2)
        model.resize_token_embeddings(210, mean_resizing=False)
    assert_same_step(ours, theirs)


@pytest.fixture
def accelerate():
    """accelerate's settings are global, and an earlier Trainer has left its own."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_can_wrap_and_unwrap_its_forward(accelerate, launches, monkeypatch):
    monkeypatch.setattr(_deferred._Head, "product", lambda *_: pytest.fail("the logits were built"))
    ours, theirs = (accelerate.prepare(each) for each in pair(small()))
    assert_same_step(ours, theirs, tolerance=0.03)
    assert LOSS in launches
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert "loss" in changed_parts(opdock.optimize(ours, skip="norms"))
    assert type(ours(**batch()).logits) is _deferred.DeferredLogits
    assert type(opdock.unoptimize(ours)(**batch()).logits) is torch.Tensor
    plain = (accelerate.unwrap_model(each, keep_fp32_wrapper=False) for each in (ours, theirs))
    assert_same_step(*plain)


def test_trainer_with_accumulation_and_evaluation(launches, tmp_path):
    rows = [{k: v[i % 2].roll(i) for k, v in batch(padded=True).items()} for i in range(8)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    options |= {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "save_strategy": "no"}
    results = []
    for model in pair(small()):
        arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss, logits = trainer.train().training_loss, trainer.predict(rows).predictions
        results.append((torch.tensor(loss), torch.tensor(logits), model.state_dict()))
    torch.testing.assert_close(*results)
    assert LOSS in launches


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_torch_compile_captures_one_graph(family):
    ours, theirs = pair(small(family))
    ours.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_same_step(compiled, theirs, lambda model: loss_of(model, attention_mask=None))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile reads it at a break
def test_torch_compile_with_graph_breaks():
    ours, theirs = pair(small(num_hidden_layers=3))
    for layer in ours.model.layers:
        layer.self_attn.q_proj.register_forward_hook(torch.compiler.disable(lambda *_: None))
    torch.compiler.reset()
    assert_same_step(torch.compile(ours, backend="eager"), theirs)


def test_a_data_parallel_replica_uses_its_own_weights(launches):
    norm = opdock.optimize(torch.nn.RMSNorm(8))
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.full((8,), 2.0)  # as `replicate` does
    x = torch.randn(3, 8)
    torch.testing.assert_close(replica(x), 2 * norm(x))


def test_twenty_steps_follow_the_unchanged_models_losses():
    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        return torch.stack([(step(model)[0], optimizer.step())[0] for _ in range(20)])

    ours, theirs = map(losses, pair(small()))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert ours[-1] < 0.7 * ours[0]
