"""Layers that run opdock's kernels, and can stand in for torch's."""

from opdock.nn._norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
