"""Layers whose weight is packed. No group crosses the end of a row.

A layer stays the same object, so its hooks and all references to it last. Its class becomes a mix
of one of these and its old one, since peft and many models test a layer's class.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from opdock import ops
from opdock.nn._packed_weight import PackedWeight, rows_of, unpacked
from opdock.ops import _quantized_format as _format
from opdock.ops._quantized import Quantized

BUFFERS = {"codes": "weight_codes", "scales": "weight_scales", "offsets": "weight_offsets"}
# With the codes under the weight's own key, a float model refuses a state dict even if not strict.
_KEYS = BUFFERS | {"codes": "weight", "header": "weight_header"}

# For each `Module.to` under way, the parts that it has moved. Tied layers thus stay tied.
_moves: "weakref.WeakKeyDictionary[Any, WeakIdKeyDictionary]" = weakref.WeakKeyDictionary()


class QuantizedLayer(Module):
    """Its parts are buffers, so that whatever moves or measures a model's tensors finds them."""

    _quantized: Quantized
    _weight_dtype: torch.dtype  # may be float64, which a Quantized's cannot
    _is_transposed: bool
    _original: type[Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a float layer, and give it or its model to opdock.quantize_weights")

    @property
    def quantized(self) -> Quantized:
        """Of shape (outputs, inputs). It is the same object until the layer moves or loads."""
        known, buffers = self._quantized, self._buffers
        is_compiling = torch.compiler.is_compiling()
        if (
            not is_compiling
            and buffers["weight_codes"] is known.codes
            and buffers["weight_scales"] is known.scales
            and buffers["weight_offsets"] is known.offsets
        ):
            return known
        parts: dict[str, Any] = {part: buffers[name] for part, name in BUFFERS.items()}
        current = dataclasses.replace(known, **parts)
        if not is_compiling:  # something has replaced the buffers, as DataParallel does
            self._quantized = current
        return current

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            values = unpacked(self.quantized, self._weight_dtype)
            return values.t() if self._is_transposed else values
        return PackedWeight.of(self.quantized, self._weight_dtype, self._is_transposed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, PackedWeight) and value.is_transposed == self._is_transposed:
            self._hold(value.quantized, value.dtype)
        elif isinstance(value, Parameter) and not isinstance(value, PackedWeight):
            unpack_layer(self, value)
        else:
            raise TypeError(
                "a quantized layer's weight takes a Parameter, or the weight of a quantized layer "
                f"of the same layout, not this {type(value).__name__}"
            )

    def _hold(self, quantized: Quantized, dtype: torch.dtype) -> None:
        stored = dtype if dtype in _format.DTYPES else torch.float32
        self._quantized = dataclasses.replace(quantized, dtype=stored)
        self._weight_dtype = dtype
        for part, name in BUFFERS.items():
            self.register_buffer(name, getattr(quantized, part), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes the dtype that the layer stands for, and never its scales."""
        old = self.quantized
        dtype = fn(torch.empty(0, dtype=self._weight_dtype, device=old.device)).dtype
        parts: dict[str, Any] = {name: _moved(part, fn) for name, part in old._parts().items()}
        self._buffers.update(dict.fromkeys(BUFFERS.values()))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._hold(dataclasses.replace(old, **parts), dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for part, tensor in self.quantized.to_tensors().items():
            destination[prefix + _KEYS[part]] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest, own = dict(state_dict), self.quantized.to_tensors()
        given = {
            part: rest.pop(prefix + key) for part, key in _KEYS.items() if prefix + key in rest
        }
        missing_keys += [prefix + _KEYS[part] for part in own if part not in given]
        try:
            self._load(given, local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {prefix}weight: {error}")
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *lists)

    def _load(self, given: dict[str, Tensor], assigns: bool) -> None:
        own = self.quantized
        if "codes" not in given:  # absent, or left to the layer that this one is tied to
            return
        if given["codes"].is_floating_point():
            raise ValueError("it is not quantized; load these weights before quantize_weights")
        new = Quantized.from_tensors(given)
        if _layout(new) != _layout(own):
            raise ValueError(f"it has {_layout(new)}, but this layer has {_layout(own)}")
        if assigns:
            self._hold(new, new.dtype)
            return
        for name, part in own._parts().items():
            part.copy_(getattr(new, name))
        self._hold(own, self._weight_dtype)

    def extra_repr(self) -> str:
        return _layout(self._quantized)

    def __repr__(self) -> str:
        return Module.__repr__(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _empty_layer, (self._original,), self.__getstate__()  # type: ignore[no-untyped-call]


class QuantizedLinear(QuantizedLayer):
    """What `quantize_weights` makes of a linear layer. It is still an instance of its old class."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.quantized_linear(input, self.quantized, getattr(self, "bias", None))


class QuantizedEmbedding(QuantizedLayer, Embedding):  # type: ignore[override]
    """What `quantize_weights` makes of an embedding. A subclass keeps its own `forward`."""

    def forward(self, input: Tensor) -> Tensor:
        return rows_of(self.quantized, input, self._weight_dtype)


def _layout(quantized: Quantized) -> str:
    q = quantized
    return f"shape={q.shape}, bits={q.bits}, group_size={q.group_size}, symmetric={q.symmetric}"


def _moved(part: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    done = _moves.setdefault(fn, WeakIdKeyDictionary())
    if part not in done:
        as_bytes = part.view(torch.uint8)
        result = fn(as_bytes)
        if result.dtype != torch.uint8:  # `Module.type` casts integers too
            result = as_bytes.to(result.device)
        if result is as_bytes:
            return part
        done[part] = result.view(part.dtype)
    return done[part]  # type: ignore[no-any-return]


@functools.cache
def _mixed(original: type[Module]) -> Any:
    bases: tuple[type, ...] = (QuantizedLinear, original)
    if issubclass(original, Embedding):  # its `super().forward` must be ours
        bases = (QuantizedEmbedding,) if original is Embedding else (original, QuantizedEmbedding)
    members = {"_original": original, "__module__": __name__}
    return type(f"Quantized{original.__name__}", bases, members)


def _empty_layer(original: type) -> Any:
    """Pickled models name this function, so it must stay."""
    return object.__new__(_mixed(original))


def pack_layer(layer: Any, quantized: Quantized, dtype: torch.dtype, is_transposed: bool) -> None:
    """`is_transposed` is for a layer whose own weight had the shape (inputs, outputs)."""
    if not isinstance(layer, QuantizedLayer):
        del layer._parameters["weight"]
        layer.__class__ = _mixed(layer.__class__)
    layer._is_transposed = is_transposed
    layer._hold(quantized, dtype)


def unpack_layer(layer: Any, weight: Parameter) -> None:
    for name in (*BUFFERS.values(), "_quantized", "_weight_dtype", "_is_transposed"):
        delattr(layer, name)
    layer.__class__ = layer._original
    others = dict(layer._parameters)  # optimizers' checkpoints rely on the order
    layer._parameters.clear()
    layer._parameters.update(weight=weight, **others)
