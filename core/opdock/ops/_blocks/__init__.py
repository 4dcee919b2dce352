"""The transformer blocks, and the machinery that they share."""

from opdock.ops._builtin.bias_gelu import bias_gelu
from opdock.ops._builtin.layer_norm import layer_norm
from opdock.ops._builtin.rms_norm import rms_norm
from opdock.ops._builtin.rotary_embedding import rotary_embedding
from opdock.ops._builtin.scaled_masked_softmax import scaled_masked_softmax
from opdock.ops._builtin.swiglu import swiglu

__all__ = [
    "bias_gelu",
    "layer_norm",
    "rms_norm",
    "rotary_embedding",
    "scaled_masked_softmax",
    "swiglu",
]
