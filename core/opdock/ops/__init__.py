"""Ops that run a native kernel for their tensors' device, and a torch reference otherwise."""

# ruff: noqa: F403

import importlib
from typing import TYPE_CHECKING

from opdock.ops._flatten import flatten, unflatten
from opdock.ops._loading import LoadedOp, load
from opdock.ops._multi_tensor._table import Row, StepOptions, TensorTable
from opdock.ops._quantized import Quantized
from opdock.registry import _op_names

__all__ = [
    "LoadedOp",
    "Quantized",
    "Row",
    "StepOptions",
    "TensorTable",
    "flatten",
    "load",
    "unflatten",
]

# Each module in _builtin is one op, and names what it adds to this package.
for _name in _op_names.BUILT_IN:
    _module = importlib.import_module(f"{__name__}._builtin.{_name}")
    globals().update({each: getattr(_module, each) for each in _module.__all__})
    __all__ += _module.__all__

if TYPE_CHECKING:  # which cannot follow the loop
    from opdock.ops._builtin.adagrad import *
    from opdock.ops._builtin.adam import *
    from opdock.ops._builtin.adam_8bit import *
    from opdock.ops._builtin.attention import *
    from opdock.ops._builtin.bias_gelu import *
    from opdock.ops._builtin.decode import *
    from opdock.ops._builtin.dequantize import *
    from opdock.ops._builtin.grad_norm import *
    from opdock.ops._builtin.lamb import *
    from opdock.ops._builtin.layer_norm import *
    from opdock.ops._builtin.linear_cross_entropy import *
    from opdock.ops._builtin.lion import *
    from opdock.ops._builtin.quantize import *
    from opdock.ops._builtin.quantized_linear import *
    from opdock.ops._builtin.rms_norm import *
    from opdock.ops._builtin.rotary_embedding import *
    from opdock.ops._builtin.scaled_masked_softmax import *
    from opdock.ops._builtin.swiglu import *
