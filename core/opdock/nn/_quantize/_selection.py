"""Which of a model's weights can be quantized, and why the others cannot."""

import math
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch.nn import Embedding, Linear, Module

from opdock import _signals
from opdock.nn._optimize import _description
from opdock.nn._optimize._checking import can_be_checked
from opdock.nn._optimize._forward import installed
from opdock.nn._optimize._layers import layout_of
from opdock.nn._optimize._swap import is_ordinary
from opdock.nn._quantized_layers import QuantizedLayer
from opdock.ops._tensors import NATIVE_DTYPES

# Below this, the scales would take most of what the codes save.
_LEAST_GROUP = 16
# Hugging Face's names. peft trains these in full, and would not say that a packed one cannot be.
_TASK_HEADS = ("classifier", "score", "qa_outputs")


class Choice(NamedTuple):
    """One weight. This holds no reference to it, so that it is freed with its last layer's."""

    layers: list[Module]
    is_transposed: bool
    group_size: int


class Layouts:
    """Tells linear layers from others, and runs just one check for those that are alike."""

    def __init__(self) -> None:
        self._known: dict[object, bool | None] = {}

    def of(self, module: Module) -> bool | None:
        """Whether a linear layer's or an embedding's weight is transposed. None for any other."""
        if isinstance(module, QuantizedLayer):
            return module._is_transposed
        if module._parameters.get("weight") is None or not can_be_checked(module):
            return None
        forward = type(module).forward
        if isinstance(module, Embedding) or forward is Linear.forward:
            return False
        # The check would tell this too, but on a float64 copy of the weight.
        conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
        if conv1d is not None and forward is conv1d.forward:
            return True
        if (key := _description(module)) not in self._known:
            self._known[key] = layout_of(module)
        return self._known[key]


def choose(
    model: Module, bits: int, group_size: int, skipped: Collection[Module]
) -> tuple[list[Choice], dict[Module, str]]:
    """The weights to quantize, and a reason for each layer that is left though not skipped."""
    holders, left = defaultdict(list), {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                holders[id(parameter)].append((module, name))
        if module not in skipped and (reason := _why_no_weight(module, bits)):
            left[module] = reason

    choices, layouts, tokens = [], Layouts(), _token_embedding(model)
    trained = set(_to_be_trained(model))
    for group in holders.values():
        layers = [module for module, _ in group]
        first, name = group[0]
        if not can_be_checked(first) or first._parameters[name].dim() < 2:  # type: ignore[union-attr]
            continue
        if any(each in trained for each in layers):
            continue
        if all(isinstance(each, Embedding) and each is not tokens for each in layers):
            continue  # of positions and the like, which are small and sensitive
        reasons = {
            module: "it is skipped" if module in skipped else why_not(module, name, layouts)
            for module, name in group
        }
        found: Choice | str = "its weight is shared with a layer that is left"
        if not any(reasons.values()):
            found = _grouped(layers, layouts, bits, group_size)
        if isinstance(found, Choice):
            choices.append(found)
            continue
        for each in layers:
            if each not in skipped:
                left.setdefault(each, reasons[each] or found)
    return choices, left


def _why_no_weight(module: Module, bits: int) -> str:
    if isinstance(module, QuantizedLayer):
        had = module.quantized.bits
        return "" if had == bits else f"it already has {had} bits; start from the float model"
    if not isinstance(module, Linear):
        return ""
    if not can_be_checked(module):
        return "its weight has no shape yet; run the model once"
    if module._parameters.get("weight") is None:
        return "its weight is computed, as by pruning or a parametrization; remove that first"
    return ""


def why_not(module: Module, name: str, layouts: Layouts) -> str:
    weight = module._parameters[name]
    assert weight is not None
    if name != "weight":
        return f"its {name} is a bare parameter, and not a linear layer's weight"
    if weight.dtype not in NATIVE_DTYPES:
        return f"its weight is {weight.dtype}, and not float32, bfloat16 or float16"
    if not is_ordinary(weight):
        return f"its weight is a {type(weight).__name__}, and not a plain dense tensor"
    if not weight.numel():
        return "its weight is empty"
    if "forward" in vars(module) and not installed(module):
        return "something else has replaced its forward; quantize before that"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm makes it write to its weight"
    if layouts.of(module) is None:
        return "it computes no plain product with its weight"
    return ""


def _grouped(layers: list[Module], layouts: Layouts, bits: int, group_size: int) -> Choice | str:
    is_transposed, *others = {bool(layouts.of(each)) for each in layers}
    if others:
        return "its weight is shared with a layer that uses it transposed"
    width = layers[0].get_parameter("weight").size(0 if is_transposed else 1)
    size = math.gcd(width, group_size)
    if size < min(_LEAST_GROUP, group_size) or size * bits % 8:
        return f"its rows of {width} do not divide into groups of {group_size}; change group_size"
    return Choice(layers, is_transposed, size)


def _token_embedding(model: Module) -> object:
    """By Hugging Face's convention."""
    try:
        return model.get_input_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError) as error:
        _signals.reraise_if_from_handler(error)
        return None


def _to_be_trained(model: Module) -> Iterator[Module]:
    """peft's own layers, and the task heads of Hugging Face's models."""
    for module in model.modules():
        names = getattr(type(module), "adapter_layer_names", ())
        if hasattr(type(module), "get_input_embeddings"):
            names = _TASK_HEADS
        for name in names:
            if (child := module._modules.get(name)) is not None:
                yield from child.modules()
