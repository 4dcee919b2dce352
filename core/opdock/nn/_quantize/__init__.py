"""`quantize_weights`, and the call that undoes it."""

import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch.nn import Module, Parameter

from opdock import _log
from opdock._text import listing
from opdock._torch_state import isolated_torch_state
from opdock.nn._optimize import _modules
from opdock.nn._optimize._forward import uninstall
from opdock.nn._optimize._swap import is_ordinary
from opdock.nn._quantize._rounding import rounded
from opdock.nn._quantize._selection import Choice, choose
from opdock.nn._quantized_layers import QuantizedLayer, pack_layer, unpack_layer
from opdock.ops import _quantized_format as _format
from opdock.ops import _tensors

M = TypeVar("M", bound=Module)

_MOST_NAMES = 8
_dequantized: "weakref.WeakSet[Module]" = weakref.WeakSet()


def quantize_weights(
    model: M, bits: int = 8, group_size: int = 64, *, skip: str | Iterable[str] = ()
) -> M:
    """Pack the weights of a model's linear layers and of its token embedding, in place.

    Each original is freed before the next is packed. Layers that cannot be quantized are left as
    they are, and named in one logged warning.

    Args:
        bits: 8 or 4.
        group_size: weights of a row that share a scale. A layer whose width is no multiple of it
            gets their greatest common divisor, if that is at least 16.
        skip: names of submodules to leave alone, with all that they hold.
    """
    names = {module: name or "(the model)" for name, module in _modules(model).items()}
    _format.check_grouping(bits, group_size)
    bits = int(bits)
    skipped = _skipped(model, skip)
    choices, left = choose(model, bits, group_size, skipped)
    with isolated_torch_state():
        for module, name in names.items():
            if module not in skipped:
                _check_values(module, name)
        for choice in choices:
            _pack(choice, bits)
    if again := [
        each for each in names if each in _dequantized and isinstance(each, QuantizedLayer)
    ]:
        _dequantized.difference_update(again)
        _log.warn(
            f"quantize_weights packed {len(again)} layer(s) that had been dequantized, so small "
            "changes since then, such as a merged adapter's, have rounded away. Merge into the "
            "original float weights, and quantize those"
        )
    if left:
        _log.warn(_report({names[each]: left[each] for each in names if each in left}))
    elif not any(isinstance(each, QuantizedLayer) for each in names):
        _log.warn(f"quantize_weights found no linear layer to pack in this {type(model).__name__}")
    return model


def dequantize_weights(model: M) -> M:
    """Give each quantized layer a float weight again, in place. What rounding lost stays lost."""
    tied = defaultdict(list)
    for module in _modules(model).values():
        if isinstance(module, QuantizedLayer):
            tied[id(module.quantized.codes)].append(module)
    for layers in tied.values():
        with torch.inference_mode(False):
            weight = Parameter(layers[0].weight.unpacked())  # type: ignore[attr-defined]
        for layer in layers:
            unpack_layer(layer, weight)
        _dequantized.update(layers)
    return model


def _skipped(model: Module, skip: str | Iterable[str]) -> set[Module]:
    names = [skip] if isinstance(skip, str) else list(skip)
    everything = dict(model.named_modules(remove_duplicate=False))
    if unknown := [each for each in names if each not in [*everything]]:
        raise ValueError(
            f"skip has {unknown[0]!r}, which is no submodule of this model; "
            "give names as named_modules() does"
        )
    return {each for name in names for each in everything[name].modules()}


def _check_values(module: Module, name: str) -> None:
    """Other parameters may be masks, which hold infinities on purpose."""
    for kind, tensor in module.named_parameters(recurse=False):
        if kind not in ("weight", "bias") or not is_ordinary(tensor):
            continue
        if tensor.is_meta or not tensor.numel():
            continue
        _tensors.check_memory(tensor, f"the {kind} of {name}")
        if not all(each.isfinite() for each in torch.aminmax(tensor)):  # no copy, and NaN spreads
            raise ValueError(
                f"the {kind} of {name} is not finite, so the model was left unchanged; "
                "load sound weights, or name that layer in skip="
            )


def _pack(choice: Choice, bits: int) -> None:
    weight = choice.layers[0].get_parameter("weight")
    matrix = weight.t() if choice.is_transposed else weight
    quantized = rounded(matrix, bits, choice.group_size)
    for layer in choice.layers:
        uninstall(layer)  # optimize's product is for a float weight
        pack_layer(layer, quantized, weight.dtype, choice.is_transposed)


def _report(left: Mapping[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in left.items():
        by_reason[reason].append(name)
    lines = ["quantize_weights left these layers as they are:"]
    for reason, names in by_reason.items():
        if len(names) > _MOST_NAMES:
            names = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", each) for each in names))
        lines.append(f"  {listing(names)}: {reason}")
    return "\n".join(lines)
