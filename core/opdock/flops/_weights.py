"""Counts the weights that a module holds, by their number before any quantizer packed them."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def weights_of(module: nn.Module) -> dict[int, int]:
    """The module's own, not its children's. The keys are ids, so a shared weight counts once."""
    sizes = {id(each): _unpacked_size(each) for each in module.parameters(recurse=False)}
    quantizer = sys.modules.get("opdock.ops._quantized")  # loaded if the model uses it
    for value in vars(module).values():
        if isinstance(value, torch.ScriptObject) and _is_packed(value):
            sizes[id(value)] = _packed_size(value.__getstate__())
        elif isinstance(value, Tensor) and value.is_quantized:
            sizes[id(value)] = value.numel()
        elif quantizer and isinstance(value, quantizer.Quantized):
            sizes[id(value.codes)] = math.prod(value.shape)
    return sizes


def _unpacked_size(parameter: Tensor) -> int:
    """bitsandbytes packs 4-bit weights into fewer elements, and notes their shape beside them."""
    shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return parameter.numel() if shape is None else math.prod(shape)


def _is_packed(value: Any) -> bool:
    """torch.ao keeps a layer's weight and bias in an opaque object, and not as parameters."""
    return bool(value._type().name().endswith(("PackedParamsBase", "CellParamsBase")))


def _packed_size(state: Any) -> int:
    leaves = tree_leaves(state)
    # A recurrent cell holds packed layers, and second copies of their biases.
    if layers := [each for each in leaves if isinstance(each, torch.ScriptObject)]:
        return sum(_packed_size(each.__getstate__()) for each in layers)
    tensors = [each for each in leaves if isinstance(each, Tensor)]  # the integers are settings
    return sum(each.numel() for each in tensors if each.is_quantized or each.is_floating_point())
