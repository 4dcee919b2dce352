"""What a quantized layer gives to code that reads its `weight`."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from opdock import ops
from opdock.errors import OpdockError
from opdock.nn._tensor_metadata import needs_no_values
from opdock.ops._quantized import Quantized

# So that tied layers give the same object, as tied parameters are.
_alive: "weakref.WeakValueDictionary[Any, PackedWeight]" = weakref.WeakValueDictionary()


def unpacked(quantized: Quantized, dtype: torch.dtype) -> Tensor:
    """As `dequantize`, but to float64 too."""
    if dtype is torch.float64:
        return ops.dequantize(quantized, torch.float32).double()
    return ops.dequantize(quantized, dtype)


def rows_of(quantized: Quantized, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """An embedding's result. Only those rows are unpacked, since no group crosses a row's end."""
    count, width = quantized.shape
    parts: dict[str, Any] = {
        name: functional.embedding(indices, part.view(count, -1)).view(-1)
        for name, part in quantized._parts().items()
    }
    return unpacked(dataclasses.replace(quantized, shape=(*indices.shape, width), **parts), dtype)


class PackedWeight(Tensor):
    """Has the weight's shape, dtype and device, but no memory. Each use unpacks a copy."""

    quantized: Quantized
    is_transposed: bool
    _is_param = True  # `get_parameter` must find it, for Hugging Face's `tie_weights`

    @classmethod
    def of(cls, quantized: Quantized, dtype: torch.dtype, is_transposed: bool) -> "PackedWeight":
        key = id(quantized.codes), id(quantized.scales), dtype, is_transposed
        if (made := _alive.get(key)) is None:
            shape = quantized.shape[::-1] if is_transposed else quantized.shape
            with torch.inference_mode(False):
                made = Tensor._make_wrapper_subclass(
                    cls, shape, dtype=dtype, device=quantized.device
                )
            made.quantized, made.is_transposed = quantized, is_transposed
            _alive[key] = made
        return made

    def unpacked(self) -> Tensor:
        with torch.inference_mode(False):  # where a write would leave no trace
            values = unpacked(self.quantized, self.dtype)
            return values.t().contiguous() if self.is_transposed else values

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if args and isinstance(args[0], cls):
                result = args[0]._without_values(func, args[1:], kwargs)
                if result is not NotImplemented:
                    return result
        weight = args[1] if len(args) > 1 else None
        if isinstance(weight, cls) and not weight.is_transposed:
            if func is functional.linear:
                return ops.quantized_linear(args[0], weight.quantized, *args[2:], **kwargs)
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return rows_of(weight.quantized, args[0], weight.dtype)
        return _on_copies(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_copies(func, args, kwargs or {})

    def _without_values(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            return self  # so that a write to it is refused, and not lost
        if name in ("__set__", "requires_grad_"):
            value = args[0] if args else kwargs.get("requires_grad", True)
            if value is not None and value is not False:
                raise _read_only()
            return self if name == "requires_grad_" else None
        if name == "data_ptr":  # programs compare these to find ties
            return self.quantized.codes.data_ptr()
        return func(self, *args, **kwargs) if needs_no_values(func) else NotImplemented


def _on_copies(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    versions = []

    def copy_of(weight: PackedWeight) -> Tensor:
        copy = weight.unpacked()
        versions.append((copy, copy._version))
        return copy

    args, kwargs = tree_map_only(PackedWeight, copy_of, (args, kwargs))
    result = func(*args, **kwargs)
    if any(copy._version != version for copy, version in versions):
        raise _read_only()
    return result


def _read_only() -> OpdockError:
    return OpdockError(
        "a quantized weight cannot be changed or trained.",
        fix="do this before quantize_weights, leave the layer out with its skip=, or call "
        "opdock.dequantize_weights(model) first",
    )
