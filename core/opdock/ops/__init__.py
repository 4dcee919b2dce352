"""Ops that run a native kernel for their tensors' device, and a torch reference otherwise."""

from opdock.ops._builtin.adagrad import AdagradOptions, adagrad
from opdock.ops._builtin.adam import AdamOptions, adam
from opdock.ops._builtin.bias_gelu import bias_gelu
from opdock.ops._builtin.dequantize import dequantize
from opdock.ops._builtin.grad_norm import grad_norm
from opdock.ops._builtin.lamb import LambOptions, lamb
from opdock.ops._builtin.layer_norm import layer_norm
from opdock.ops._builtin.lion import LionOptions, lion
from opdock.ops._builtin.quantize import quantize
from opdock.ops._builtin.rms_norm import rms_norm
from opdock.ops._builtin.rotary_embedding import rotary_embedding
from opdock.ops._builtin.scaled_masked_softmax import scaled_masked_softmax
from opdock.ops._builtin.swiglu import swiglu
from opdock.ops._loading import LoadedOp, load
from opdock.ops._packing._flatten import flatten, unflatten
from opdock.ops._packing._quantized import Quantized
from opdock.ops._table import Row, StepOptions, TensorTable

__all__ = [
    "AdagradOptions",
    "AdamOptions",
    "LambOptions",
    "LionOptions",
    "LoadedOp",
    "Quantized",
    "Row",
    "StepOptions",
    "TensorTable",
    "adagrad",
    "adam",
    "bias_gelu",
    "dequantize",
    "flatten",
    "grad_norm",
    "lamb",
    "layer_norm",
    "lion",
    "load",
    "quantize",
    "rms_norm",
    "rotary_embedding",
    "scaled_masked_softmax",
    "swiglu",
    "unflatten",
]
