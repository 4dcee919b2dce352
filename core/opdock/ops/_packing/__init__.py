"""Packed tensors: quantized, and flattened."""
