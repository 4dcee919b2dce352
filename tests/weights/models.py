"""Small models, and the float model that a quantized one stands for."""

import copy

import torch
from torch import nn

import opdock
from opdock.nn import QuantizedEmbedding, QuantizedLinear
from optimize.models import small


def language_model(family="llama", **options):
    return small(family, **options).eval()


def tokens():
    return torch.arange(16).view(2, 8) * 37 % 200 + 2


def logits(model):
    with torch.no_grad():
        return model(tokens().to(model.device)).logits


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16, bias=False))


def quantized_names(model):
    kinds = QuantizedLinear | QuantizedEmbedding
    return [name for name, each in model.named_modules() if isinstance(each, kinds)]


def quantized_and_rounded(model, *args, **kwargs):
    """The second keeps its classes and float weights, which have the values of the first's."""
    ours = opdock.quantize_weights(copy.deepcopy(model), *args, **kwargs)
    for name in quantized_names(ours):
        layer, values = model.get_submodule(name), ours.get_submodule(name).quantized
        values = opdock.ops.dequantize(values)
        layer.weight.data = values if isinstance(layer, nn.Linear | nn.Embedding) else values.T
    return ours, model


def nbytes(model):
    tensors = (*model.parameters(), *model.buffers())
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())


def snapshot(model):
    return [type(each) for each in model.modules()], copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    assert snapshot(model)[0] == before[0]
    torch.testing.assert_close(model.state_dict(), before[1], rtol=0, atol=0, equal_nan=True)
