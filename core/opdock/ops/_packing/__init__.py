"""Ops that pack tensors, and the code that they share."""

from opdock.ops._builtin.dequantize import dequantize
from opdock.ops._builtin.quantize import quantize
from opdock.ops._packing._flatten import flatten, unflatten
from opdock.ops._packing._quantized import Quantized

__all__ = ["Quantized", "dequantize", "flatten", "quantize", "unflatten"]
