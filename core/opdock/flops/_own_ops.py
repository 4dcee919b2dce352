"""Formulas for opdock's ops. They go by name, so that profiling imports and builds none of them."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opdock.flops._cost import Cost, Formula
from opdock.flops._elementwise import NORM, RMS_NORM, SOFTMAX, SOFTMAX_BACKWARD


def _adam(out: None, params: Sequence[Tensor], *tensors: Sequence[Tensor], **options: Any) -> Cost:
    operations = 3 + 4 + 5  # the first moment, the second, the update
    if options["weight_decay"]:
        operations += 1 if options["decoupled_weight_decay"] else 2
    if tensors[4]:  # AMSGrad's running maximum
        operations += 1
    return Cost(elementwise=operations * sum(param.numel() for param in params))


def _grad_norm(out: Tensor, grads: Sequence[Tensor]) -> Cost:
    return Cost(elementwise=2 * sum(grad.numel() for grad in grads))


def _each(operations: int, x: Tensor) -> Cost:
    return Cost(elementwise=operations * x.numel())


def _step(operations: int, for_decay: int) -> Formula:
    def formula(out: None, params: Sequence[Tensor], *_: Any, **options: Any) -> Cost:
        each = operations + (for_decay if options["weight_decay"] else 0)
        return Cost(elementwise=each * sum(param.numel() for param in params))

    return formula


def _quantize(out: Any, x: Tensor, bits: int, group_size: int, symmetric: bool, *_: Any) -> Cost:
    return _each(3 if symmetric else 5, x)  # the extremes, the offset, the scale, the rounding


def _dequantize(out: Tensor, codes: Tensor, scales: Tensor, offsets: Any, *_: Any) -> Cost:
    return _each(1 + (offsets is not None), out)


def _norm(operations: int) -> Formula:
    """In both passes, the fourth argument is a tensor to add, or None."""
    return lambda out, *args: _each(operations + (args[3] is not None), args[0])


def _softmax(out: Tensor, x: Tensor, mask: Tensor | None, *_: Any) -> Cost:
    return _each(1 + SOFTMAX + (mask is not None and mask.is_floating_point()), x)


def _rotary(out: Any, x: Tensor, cos: Tensor, *_: Any) -> Cost:
    return Cost(elementwise=6 * cos.size(-1) * math.prod(x.shape[:-1]))


_BY_NAME: dict[str, Formula] = {
    "adagrad": _step(2 + 5, for_decay=2),  # the sum of squares, the update
    "adam": _adam,
    "lamb": _step(3 + 4 + 4 + 4 + 2, for_decay=2),  # two moments, direction, two norms, update
    "lion": _step(3 + 3 + 3, for_decay=1),  # the blend, the moment, the update
    "grad_norm": _grad_norm,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "rms_norm": _norm(RMS_NORM),
    "rms_norm_backward": _norm(2 * RMS_NORM),
    "layer_norm": _norm(NORM),
    "layer_norm_backward": _norm(2 * NORM),
    "bias_gelu": lambda out, x, bias, _: _each(1 + (bias is not None), x),
    "bias_gelu_backward": lambda out, grad, x, bias, _, sums: _each(
        1 + (bias is not None) + sums, x
    ),
    "swiglu": lambda out, *_: _each(2, out),
    "swiglu_backward": lambda out, grad, *_: _each(4, grad),
    "scaled_masked_softmax": _softmax,
    "scaled_masked_softmax_backward": lambda out, grad, *_: _each(1 + SOFTMAX_BACKWARD, grad),
    "rotary_embedding": _rotary,
    "rotary_embedding_backward": _rotary,
}

FORMULAS = {f"opdock::{name}": formula for name, formula in _BY_NAME.items()}
