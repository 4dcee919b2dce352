"""Swaps for modules with no children: norms, GELUs and linear layers."""

import math
import re
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from opdock import ops
from opdock.nn import _norms
from opdock.nn._optimize import _deferred
from opdock.nn._optimize._checking import can_be_checked, computes, draw, has_usual_dtypes, inputs
from opdock.nn._optimize._swap import (
    HEAD,
    NOTHING,
    Finding,
    Settings,
    Swap,
    has_kernel,
    is_ordinary,
    may_be_bypassed,
    names_in,
    only_tensor,
    own_attributes,
    swap_of,
)
from opdock.ops import _autograd, _linear
from opdock.ops._definition import definition

#: A weight as (outputs, inputs), and a bias.
Factors = tuple[Tensor, Tensor | None]

_LEAST_WEIGHTS = 1 << 16
_ONE_KERNEL = ("layer_norm", "rms_norm", "gelu")
_SCALES = (0.01, 1.0, 3.0, 30.0, 1000.0)


def _is_leaf(module: Module, *parameters: str) -> bool:
    """Whether it has no children, no buffers, and no parameters but these."""
    tensors = (each for each in own_attributes(module).values() if isinstance(each, Tensor))
    own = {name for name, each in module._parameters.items() if each is not None}
    return not (module._modules or module._buffers or list(tensors)) and own <= {*parameters}


def _is_one_kernel(module: Module) -> bool:
    """Whether torch already has it fused. Then ours gains only on the CPU, on large tensors."""
    callables = (getattr(each, "func", each) for each in own_attributes(module).values())
    names = {getattr(each, "__name__", "") for each in callables}
    return not (names | names_in(module)).isdisjoint(_ONE_KERNEL)


def _least_size(op: str) -> int:
    """Below this the op would itself go to torch, by a longer way."""
    return definition(op).small


class _OfRows(Swap):
    def __init__(self, module: Module, op: str) -> None:
        self.op, self.settings, self._is_one_kernel = op, Settings(module), _is_one_kernel(module)
        self._least = _least_size(op) if self._is_one_kernel else 0

    def serves(self, module: Module, x: Tensor) -> bool:
        if x.numel() < self._least or (self._is_one_kernel and not x.is_cpu):
            return False
        return self.settings.hold_for(module) and has_kernel(self.op, x.device)


class Norm(_OfRows):
    def __init__(self, module: Module, op: str, width: int, eps: float | None, offset: int) -> None:
        super().__init__(module, op)
        self._width, self.eps, self.offset = width, eps, offset
        self.forms = {"norms": f"ops.{op}" + ", of 1 + weight" * offset}

    def run(self, module: Module, x: Tensor) -> Tensor:
        weight, bias = map(module._parameters.get, ("weight", "bias"))
        if self.offset and weight is not None:  # 16 bits would round a small weight away
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1  # type: ignore[assignment]
        eps = _norms._eps_for(x, self.eps)
        if self.op == "layer_norm":
            return ops.layer_norm(x, weight, bias, eps)
        return ops.rms_norm(x, weight, eps)

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        x = only_tensor(args, kwargs)
        if x is None or not self.serves(module, x) or x.size(-1) != self._width:
            return NotImplemented
        # Norms differ in the dtype that they give for a mixture.
        for each in module._parameters.values():
            if each is not None and not (is_ordinary(each) and each.dtype == x.dtype):
                return NotImplemented
        return self.run(module, x) if has_own_weights(module) else NotImplemented


def has_own_weights(module: Module) -> bool:
    """False once pruning, a parametrization or FSDP has put something in a parameter's place."""
    attributes = vars(module)
    return (
        attributes.get("weight") is None and attributes.get("bias") is None and not module._modules
    )


def find_norm(module: Module, parts: Collection[str]) -> Finding:
    # "eps", but not the end of "steps".
    names = [name for name in own_attributes(module) if re.search("(?<!st)eps", name.lower())]
    if "norms" not in parts or len(names) != 1 or not _is_leaf(module, "weight", "bias"):
        return NOTHING
    if isinstance(module, (_norms.LayerNorm, _norms.RMSNorm)):
        return None, {"norms": "it already runs opdock's kernel"}
    eps, weight = getattr(module, names[0]), module._parameters.get("weight")
    shape = getattr(module, "normalized_shape", ()) if weight is None else weight.shape
    if isinstance(shape, tuple) and len(shape) == 1 and isinstance(eps, float | None):
        samples = list(inputs(shape[0], (math.sqrt(eps or 1e-12), *_SCALES)))
        for op in ("rms_norm", "layer_norm"):
            for offset in (0, 1):
                swap = Norm(module, op, shape[0], eps, offset)
                if not computes(module, swap.run, samples):
                    continue
                if has_usual_dtypes(module, samples[0]):
                    return swap, {}
                return None, {"norms": "its result has another dtype than its input"}
    return None, {"norms": "it computes no RMS norm or layer norm of the last dimension"}


class Gelu(_OfRows):
    def __init__(self, module: Module, approximate: Literal["none", "tanh"]) -> None:
        super().__init__(module, "bias_gelu")
        self._approximate = approximate
        self.forms = {"activations": "ops.bias_gelu" + ", with tanh" * (approximate == "tanh")}

    def run(self, module: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.bias_gelu(x, bias, approximate=self._approximate)

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        x = only_tensor(args, kwargs)
        return self.run(module, x) if x is not None and self.serves(module, x) else NotImplemented


def find_gelu(module: Module, parts: Collection[str]) -> Finding:
    # Any module without parameters could be one, but running them all could have side effects.
    is_named = "gelu" in type(module).__name__.lower()
    if "activations" not in parts or not (is_named and _is_leaf(module)):
        return NOTHING
    for swap in (Gelu(module, "none"), Gelu(module, "tanh")):
        if computes(module, swap.run, list(inputs(64, _SCALES))) and has_usual_dtypes(
            module, draw(8)
        ):
            return swap, {}
    return None, {"activations": "it computes neither the exact GELU nor the one with tanh"}


class Linear(Swap):
    """`is_transposed` is for a weight of shape (inputs, outputs), as GPT-2's `Conv1D` has."""

    def __init__(self, module: Module, is_transposed: bool, parts: Collection[str]) -> None:
        self._is_transposed, self._settings = is_transposed, Settings(module)
        if self._settings.forward is torch.nn.Linear.forward:  # it reads none, and they may change
            self._settings.scalars.clear()
        self.is_fast, self._is_head = "linear" in parts, HEAD in parts
        self.forms = {"linear": "the fastest product"} if self.is_fast else {}

    def factors(self, module: Module, like: Tensor, width: int) -> Factors | None:
        weight, bias = map(module._parameters.get, ("weight", "bias"))
        if weight is None or not is_ordinary(weight) or not (bias is None or is_ordinary(bias)):
            return None
        if weight.dim() != 2 or not (self._settings.hold_for(module) and has_own_weights(module)):
            return None
        is_cast = _autograd.autocast_dtype(like) is not None
        for each in (weight,) if bias is None else (weight, bias):
            if each.device != like.device or not (is_cast or each.dtype == like.dtype):
                return None
        matrix = weight.t() if self._is_transposed else weight
        return (matrix, bias) if width == matrix.size(1) else None

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        defers = self._is_head and _deferred.is_wanted() and may_be_bypassed(module)
        if not (defers or (self.is_fast and args and _linear.may_gain(args[0]))):
            return NotImplemented
        x = only_tensor(args, kwargs)
        if x is None or (factors := self.factors(module, x, x.size(-1))) is None:
            return NotImplemented
        return _deferred.logits(x, *factors) if defers else _linear.linear(x, *factors)


def factors_of(module: Module, like: Tensor, width: int) -> Factors | None:
    """For a parent that computes this layer's product itself, on rows of that width."""
    swap = swap_of(module)
    return swap.factors(module, like, width) if isinstance(swap, Linear) and swap.is_fast else None


def find_linear(module: Module, parts: Collection[str]) -> Finding:
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 2 or isinstance(module, torch.nn.Embedding):
        return NOTHING
    reasons = {}
    if "linear" in parts and weight.numel() < _LEAST_WEIGHTS:
        reasons["linear"] = "it is too small to gain"
    elif "linear" in parts and not (weight.is_cpu or weight.is_meta):
        reasons["linear"] = f"torch's own product serves on {weight.device.type}"
    parts = {"linear", HEAD}.intersection(parts).difference(reasons)
    if not parts:
        return None, reasons
    is_transposed = layout_of(module)
    if is_transposed is None:
        return None, {"linear": "it computes no plain product with its weight"}
    return Linear(module, is_transposed, parts), reasons


def layout_of(module: Module) -> bool | None:
    """For a linear layer, whether its weight is transposed. None for any other module."""
    if not can_be_checked(module):
        return None
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 2 or not _is_leaf(module, "weight", "bias"):
        return None
    if type(module).forward is torch.nn.Linear.forward:
        return False
    if not weight.is_floating_point() or weight.numel() > 1 << 26:
        return None
    for is_transposed in (False, True):

        def product(made: Any, x: Tensor, is_transposed: bool = is_transposed) -> Tensor:
            weight = made.weight.t() if is_transposed else made.weight
            return torch.nn.functional.linear(x, weight, made._parameters.get("bias"))

        *_, sample = inputs(weight.size(0 if is_transposed else 1), (0.01, 100.0))
        if computes(module, product, [sample]) and has_usual_dtypes(module, sample[0, 0], True):
            return is_transposed
    return None
