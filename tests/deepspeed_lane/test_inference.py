"""`init_inference`: which models opdock serves, and which stay with DeepSpeed."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import opdock
from blocks.conftest import launches  # noqa: F401

X = torch.linspace(-2, 2, 2 * 5 * 64).sin().view(2, 5, 64)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(64)), 1e-6

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 192)

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)


def block(family=None):
    torch.manual_seed(0)
    model = nn.Sequential(Norm(), Attention(), nn.Dropout(0.5))
    if family:
        model.config = SimpleNamespace(model_type=family)
    return model


@pytest.fixture
def injected(deepspeed, monkeypatch):
    """The models that reach DeepSpeed's own injection."""
    models, engine = [], deepspeed.InferenceEngine
    monkeypatch.setattr(engine, "_apply_injection_policy", lambda e, *_: models.append(e.module))
    return models


@pytest.fixture
def no_fp16(deepspeed, monkeypatch):
    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: False)


@pytest.mark.parametrize("family", [None, "llama"])
def test_a_known_model_runs_on_our_kernels(deepspeed, injected, launches, family):  # noqa: F811
    wanted = block().eval()(X)
    engine = deepspeed.init_inference(block(family), kernel_inject=True, dtype="fp32")
    torch.testing.assert_close(engine(X), wanted)
    assert launches == ["opdock_rms_norm"]
    assert type(engine) is deepspeed.InferenceEngine
    assert engine._config.replace_with_kernel_inject
    assert injected == []


@pytest.mark.parametrize("bits", [8, 4])
def test_int8_quantizes_the_weights(deepspeed, bits):
    options = {"dtype": torch.int8, "quant": {"weight": {"num_bits": bits}}}
    engine = deepspeed.init_inference(block(), replace_with_kernel_inject=True, **options)
    assert engine.module[1].qkv.quantized.bits == bits
    torch.testing.assert_close(engine(X), opdock.quantize_weights(block().eval(), bits)(X))


@pytest.mark.usefixtures("no_fp16")
def test_the_dtype(deepspeed):
    def dtype_after(model, **options):
        deepspeed.init_inference(model, replace_with_kernel_inject=True, **options)
        return model[0].weight.dtype

    assert dtype_after(block(), dtype=torch.bfloat16) == torch.bfloat16
    assert dtype_after(block().bfloat16()) == torch.bfloat16
    assert dtype_after(block().half()) == dtype_after(block()) == torch.float32
    with pytest.raises(ValueError, match="float16 is not supported"):
        dtype_after(block(), dtype=torch.float16)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: block("opt"), {}),
        (lambda: block()[:1], {}),
        (lambda: block().to("meta"), {"keep_module_on_host": True}),
        (block, {"checkpoint": "checkpoints.json"}),
        (block, {"save_mp_checkpoint_path": "shards"}),
        (block, {"tensor_parallel": {"tp_size": 2}}),
        (block, {"replace_with_kernel_inject": False}),
    ],
)
def test_all_else_stays_with_deepspeed(deepspeed, injected, monkeypatch, make, options):
    monkeypatch.setattr(deepspeed.InferenceEngine, "_create_model_parallel_group", lambda *_: None)
    monkeypatch.setattr(deepspeed.comm, "broadcast", lambda *_: None)
    model, options = make(), {"replace_with_kernel_inject": True} | options
    deepspeed.init_inference(model, dtype=torch.float32, **options)
    assert injected == [model] * options["replace_with_kernel_inject"]
    assert not any(entry.changed for entry in opdock.explain(model))
