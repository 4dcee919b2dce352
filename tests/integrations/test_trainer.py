"""The real Trainer, with and without opdock, on a small GPT-2."""

from pathlib import Path

import pytest
import torch

import opdock
from opdock.integrations.transformers import install
from support.manual import code_blocks
from support.tools import lacking

STEPS = 6
TENSORS = 16  # in the model


@pytest.fixture(scope="module")
def hf():
    try:
        import accelerate  # noqa: F401
        import transformers
    except ImportError:
        lacking("transformers and accelerate")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, tiny steps would mostly wait for each other
    yield transformers
    torch.set_num_threads(threads)


@pytest.fixture
def make_trainer(hf, tmp_path):
    def make(kind=None, dtype=torch.float32, given=None, **arguments):
        torch.manual_seed(0)
        sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
        defaults = {
            "output_dir": tmp_path,
            "max_steps": STEPS,
            "per_device_train_batch_size": 4,
            "learning_rate": 0.02,
            "weight_decay": 0.5,
            "adam_beta1": 0.8,
            "adam_beta2": 0.9,
            "adam_epsilon": 1e-3,  # large, so that the scale of a gradient shows in the update
            "max_grad_norm": 0.1,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        args = hf.TrainingArguments(**defaults | arguments)
        return (kind or hf.Trainer)(model.to(dtype), args, train_dataset=rows, **given or {})

    return make


@pytest.fixture
def norm_passes(hf, monkeypatch):
    """One entry for each pass of Trainer's own over the gradients."""
    from accelerate import Accelerator

    passes, real = [], Accelerator.clip_grad_norm_
    monkeypatch.setattr(Accelerator, "clip_grad_norm_", lambda *a: passes.append(a[2]) or real(*a))
    return passes


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_same_run(ours, theirs):
    assert isinstance(ours.optimizer.optimizer, opdock.optim.AdamW)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    for name in ("loss", "grad_norm", "learning_rate"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-5, nan_ok=True)


def train_both(make, norm_passes):
    theirs = make()
    theirs.train()
    norm_passes.clear()
    ours = make()  # which seeds dropout again
    install(ours)
    ours.train()
    assert_same_run(ours, theirs)
    return ours


@pytest.mark.parametrize(
    "arguments",
    [{}, {"optim": "adamw_torch", "gradient_accumulation_steps": 2, "warmup_steps": 2}],
)
def test_it_trains_and_logs_as_trainer_does(make_trainer, kernel_calls, norm_passes, arguments):
    ours = train_both(lambda: make_trainer(**arguments), norm_passes)
    assert min(logged(ours, "grad_norm")) > ours.args.max_grad_norm  # so every step was clipped
    assert [group["weight_decay"] for group in ours.optimizer.param_groups] == [0.5, 0]
    assert (kernel_calls["native"], kernel_calls["reference"]) == (STEPS * TENSORS, 0)
    assert norm_passes == []


@pytest.mark.parametrize(
    ("logging", "passes"),
    [
        ({"logging_steps": 3, "logging_first_step": True}, 3),
        ({"logging_strategy": "no"}, 0),
        ({"logging_strategy": "epoch"}, STEPS),
    ],
)
def test_with_clipping_off_the_norm_is_measured_only_for_the_log(
    make_trainer, norm_passes, logging, passes
):
    train_both(lambda: make_trainer(max_grad_norm=0, **logging), norm_passes)
    assert len(norm_passes) == passes


def test_a_callback_still_sees_clipped_gradients(hf, make_trainer, norm_passes):
    seen = []

    class Watch(hf.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, model, **keywords):
            seen.append(float(opdock.ops.grad_norm([p.grad for p in model.parameters()])))

    train_both(lambda: make_trainer(given={"callbacks": [Watch]}), norm_passes)
    assert seen == pytest.approx([0.1] * 2 * STEPS, rel=1e-4)


def test_a_subclass_keeps_its_own_clipping_and_decay_groups(hf, make_trainer, norm_passes):
    class Mine(hf.Trainer):
        def _clip_grad_norm(self, model):
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.001)
            return torch.tensor(7.0)

        def get_decay_parameter_names(self, model):
            return ["transformer.ln_f.weight"]

    ours = train_both(lambda: make_trainer(Mine), norm_passes)
    assert len(ours.optimizer.param_groups[0]["params"]) == 1


def test_the_norm_counts_parameters_that_the_optimizer_lacks(hf, make_trainer, norm_passes):
    class Thaw(hf.TrainerCallback):
        def on_train_begin(self, *arguments, model, **keywords):
            model.requires_grad_()

    def make():
        trainer = make_trainer(given={"callbacks": [Thaw]})
        trainer.model.lm_head.requires_grad_(False)
        return trainer

    train_both(make, norm_passes)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_loss_scale_is_removed_and_an_overflow_skips_the_step(make_trainer, norm_passes, optim):
    def make():
        trainer = make_trainer(optim=optim)
        # What fp16=True sets up on a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        unscale = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)  # noqa: E731
        trainer.accelerator.unscale_gradients = unscale
        trainer.model.lm_head.weight.register_hook(
            lambda grad: grad * torch.nan if trainer.state.global_step == 2 else grad
        )
        return trainer

    ours = train_both(make, norm_passes)
    assert ours.accelerator.scaler.get_scale() == 512
    assert norm_passes == []


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"state_dtype": torch.float32, "stochastic_rounding": True}),
    ],
)
def test_a_resumed_run_is_the_same_bit_for_bit(make_trainer, tmp_path, dtype, options):
    runs = []
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        trainer = make_trainer(dtype=dtype, save_strategy="steps", save_steps=3)
        install(trainer, **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        runs.append([trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]])
    assert runs[1][1][0]["exp_avg"].dtype == torch.float32
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_checkpoint_suits_plain_trainer_and_obeys_a_new_limit(make_trainer, tmp_path):
    first = make_trainer(save_strategy="steps", save_steps=3)
    install(first)
    first.train()
    ours, theirs = make_trainer(max_grad_norm=0), make_trainer(max_grad_norm=0)
    install(ours)
    for trainer in (ours, theirs):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same_run(ours, theirs)


def test_optim_chooses_adagrad_with_its_optim_args(make_trainer):
    arguments = {"optim": "adagrad", "optim_args": "lr_decay=0.5, eps=0.01"}
    theirs = make_trainer(**arguments)
    theirs.train()
    ours = make_trainer(**arguments)
    install(ours)
    ours.train()
    assert type(ours.optimizer.optimizer) is opdock.optim.Adagrad
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-4)


@pytest.mark.parametrize(("name", "betas"), [("Lion", (0.9, 0.99)), ("Lamb", (0.8, 0.9))])
def test_a_named_class_gets_the_arguments_that_suit_it(make_trainer, name, betas):
    trainer = make_trainer(optim="sgd", max_steps=1)
    install(trainer, getattr(opdock.optim, name))
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    assert (type(optimizer).__name__, optimizer.defaults["betas"]) == (name, betas)
    assert logged(trainer, "grad_norm") == [optimizer.grad_norm]


def test_arguments_are_read_when_training_starts(make_trainer):
    trainer = make_trainer(max_steps=1)
    install(trainer)
    install(trainer, opdock.optim.Adam, amsgrad=True)  # the last call counts
    trainer.args.learning_rate = 0.123  # as a hyperparameter search does
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    assert type(optimizer) is opdock.optim.Adam
    assert [optimizer.defaults[key] for key in ("lr", "betas", "amsgrad")] == [0.123, (0.8, 0.9), 1]


def test_it_says_so_if_a_subclass_makes_another_optimizer(hf, make_trainer, caplog):
    class Mine(hf.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    trainer = make_trainer(Mine, max_steps=1)
    install(trainer)
    trainer.train()
    assert "Trainer uses SGD and not opdock's optimizer" in caplog.text


@pytest.mark.parametrize(
    ("made_with", "options", "error", "message"),
    [
        ({"optim": "sgd"}, {}, opdock.OpdockError, "matches optim='sgd'"),
        ({}, {"lr": 1.0}, ValueError, r"TrainingArguments\(learning_rate=\)"),
        ({}, {"optimizer": torch.optim.AdamW}, TypeError, "a class from opdock.optim"),
        ({}, {"state_dtype": torch.int8}, ValueError, "state_dtype must be"),
        ({}, {"stochastic": True}, TypeError, "stochastic"),
        (
            {"given": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}},
            {},
            opdock.OpdockError,
            "already has an optimizer",
        ),
    ],
)
def test_bad_input_raises_and_leaves_the_trainer_alone(
    make_trainer, made_with, options, error, message
):
    trainer = make_trainer(**made_with)
    before = dict(vars(trainer)), list(trainer.callback_handler.callbacks)
    with pytest.raises(error, match=message):
        install(trainer, **options)
    assert (vars(trainer), trainer.callback_handler.callbacks) == before


def test_the_class_is_not_a_trainer(hf):
    with pytest.raises(TypeError, match=r"an instance of transformers\.Trainer"):
        install(hf.Trainer)


def test_the_examples_in_the_manual_run(make_trainer, kernel_calls):
    made = make_trainer()
    names = {"model": made.model, "args": made.args, "dataset": made.train_dataset}
    for example in code_blocks("trainer"):
        exec(example, names)
    assert kernel_calls["native"] == 3 * STEPS * TENSORS
    assert list(Path(made.args.output_dir).glob("quantized.safetensors"))


def test_trainers_name_for_8_bit_adamw_gives_8_bit_state(make_trainer):
    install(trainer := make_trainer(optim="adamw_8bit"))
    optimizer = trainer.create_optimizer()
    assert isinstance(optimizer, opdock.optim.AdamW)
    assert {group["state_bits"] for group in optimizer.param_groups} == {8}
    with pytest.raises(opdock.OpdockError, match="optim_args has no meaning"):
        install(make_trainer(optim="adamw_torch_8bit", optim_args="block_size=128"))


def test_a_quantized_model_with_no_adapter_is_logged(make_trainer, caplog):
    trainer = make_trainer()
    opdock.quantize_weights(trainer.model, group_size=16)
    install(trainer)
    assert "never train" not in caplog.text  # its table of positions does
    trainer.model.transformer.wpe.requires_grad_(False)
    install(trainer)
    assert "add LoRA adapters" in caplog.text
