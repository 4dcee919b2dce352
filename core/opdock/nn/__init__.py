"""Layers that run opdock's kernels, and can stand in for torch's."""

from opdock.nn._norms import LayerNorm, RMSNorm
from opdock.nn._quantized_layers import QuantizedEmbedding, QuantizedLinear

__all__ = ["LayerNorm", "QuantizedEmbedding", "QuantizedLinear", "RMSNorm"]
