"""A quantized model has as many parameters as the model that it was made from."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized

from opdock import ops
from opdock.flops import profile

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
X = torch.ones(2, 64)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(
    "layer",
    [nn.Linear(64, 32), nn.LSTM(64, 5, 2, bidirectional=True), nn.GRU(64, 5), nn.GRUCell(64, 5)],
    ids=lambda layer: type(layer).__name__,
)
@pytest.mark.cpu_only
def test_dynamic_quantization(layer, dtype):
    model = quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)
    result = profile(model, (X[None] if isinstance(layer, nn.RNNBase) else X,))
    assert size(model) == 0
    assert result.params == result.modules["0"].params == size(layer)


@pytest.mark.cpu_only
def test_static_quantization_with_a_shared_layer():
    shared = quantized.Conv2d(3, 3, 1)
    model = nn.Sequential(quantized.Conv2d(2, 3, 3), shared, quantized.PReLU(1.0, 0, 3))
    model.append(nn.Sequential(shared))
    image = torch.quantize_per_tensor(torch.ones(1, 2, 5, 5), 1.0, 0, torch.quint8)
    assert profile(model, (image,)).params == (54 + 3) + (9 + 3) + 3


@pytest.mark.parametrize("dtype", [torch.quint8, torch.quint4x2])
@pytest.mark.cpu_only
def test_an_embedding(dtype):
    assert profile(quantized.Embedding(10, 8, dtype=dtype), (torch.tensor([1]),)).params == 80


def test_our_own_quantized_tensor():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = ops.quantize(torch.ones(32, 64), bits=4)

        def forward(self, x):
            return x @ ops.dequantize(self.weight).T

    result = profile(Layer(), (X,))
    assert (result.params, result.macs) == (2048, 4096)


def test_a_parameter_that_notes_its_unpacked_shape():
    """bitsandbytes' convention, for where that package is absent."""
    model = nn.Identity()
    model.weight = nn.Parameter(torch.zeros(1024, 1, dtype=torch.uint8), requires_grad=False)
    model.weight.quant_state = SimpleNamespace(shape=torch.Size([32, 64]))
    assert profile(model, (X,)).params == 2048


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")  # the package's own
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, None])
def test_bitsandbytes(storage):
    from bitsandbytes import nn as layers

    if storage is None:
        layer = layers.Linear8bitLt(64, 32, has_fp16_weights=False)
    else:
        layer = layers.Linear4bit(64, 32, quant_type="nf4", quant_storage=storage)
    assert profile(layer.to("cpu"), (X,)).params == 2080


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
def test_torchao():
    from torchao import quantization as torchao

    model = nn.Sequential(nn.Linear(64, 32))
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    assert type(model[0].weight) is not nn.Parameter
    assert profile(model, (X,)).params == 2080
