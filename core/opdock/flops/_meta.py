"""Lets a model on the meta device branch on its masks and positions.

A meta tensor has no values. But integer and boolean tensors that come from CPU inputs, or from
the likes of `arange`, are cheap to work out, so each gets a copy on the CPU. No value is guessed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.flops._tensors import storage_key, tensors_in

_MAX_COPIED_ELEMENTS = 2**20
_META = torch.device("meta")
_READING = ("aten::_local_scalar_dense", "aten::item", "aten::equal", "aten::_to_copy", "aten::to")


class MetaValues:
    def __init__(self) -> None:
        self._cpu_copies = WeakIdKeyDictionary()

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        is_known = self._knows(inputs)
        try:
            out = op(*args, **kwargs)
        except RuntimeError as error:
            if not any(each.is_meta for each in inputs):
                raise
            out = self._recover(op, args, kwargs, is_known, error)
            if is_known and _needs_values(op):
                return out
        results = list(tensors_in(out))
        if is_known and _is_repeatable(op) and results and all(map(_needs_cpu_copy, results)):
            self._keep_copies(out, self._on_cpu(op, args, kwargs))
        elif op._schema.is_mutable:
            self._forget(results or inputs)
        return out

    def _knows(self, tensors: object) -> bool:
        return all(each.is_cpu or each in self._cpu_copies for each in tensors_in(tensors))

    def _recover(
        self,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_known: bool,
        error: RuntimeError,
    ) -> Any:
        if _needs_values(op) and is_known:
            real = self._on_cpu(op, args, kwargs)
            if op._schema.name in _READING:
                return real
            return self._keep_copies(tree_map_only(Tensor, lambda each: each.to(_META), real), real)
        if op._schema.name == "aten::index" and self._knows(args[1]):
            return op(args[0], tree_map_only(Tensor, lambda t: self._cpu_copies.get(t, t), args[1]))
        if _needs_values(op):
            raise OpdockError(
                f"the model needs the values of a meta tensor, in {op._schema.name}.",
                found=describe_exception(error),
                fix="pass masks, lengths and token ids as CPU tensors; if the values depend on "
                "the weights, profile on a real device",
            ) from error
        if op._schema.name == "aten::_grouped_mm":  # its meta kernel refuses what the CPU's takes
            a, b, *rest = args
            return op(a.bfloat16(), b.bfloat16(), *rest, **kwargs).to(a.dtype)
        if not any(each.is_cpu for each in tensors_in((args, kwargs))):
            raise error
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(_META), (args, kwargs))
        return op(*args, **kwargs)

    def _on_cpu(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def real(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._cpu_copies.get(value, value)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        return op(*tree_map(real, args), **tree_map(real, kwargs))

    def _keep_copies(self, out: Any, real: Any) -> Any:
        for tensor, copy in zip(tensors_in(out), tensors_in(real), strict=True):
            self._cpu_copies[tensor] = copy
        return out

    def _forget(self, written: Sequence[Tensor]) -> None:
        memory = set(map(storage_key, written))
        for tensor in [each for each in self._cpu_copies if storage_key(each) in memory]:
            del self._cpu_copies[tensor]


def _needs_values(op: OpOverload) -> bool:
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return op._schema.name in _READING or any(tag in op.tags for tag in tags)


def _is_repeatable(op: OpOverload) -> bool:
    """An uninitialised tensor, such as a quantized weight, must not get a CPU copy."""
    return op.namespace == "aten" and "empty" not in op._schema.name


def _needs_cpu_copy(tensor: Tensor) -> bool:
    is_exact = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor.is_meta and is_exact and tensor.numel() <= _MAX_COPIED_ELEMENTS
