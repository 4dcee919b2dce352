"""The `decode` op in plain torch."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from opdock.ops._builtin._blocks import widened
from opdock.ops._builtin._decoder import ACTIVATIONS, Decoder, DecoderLayer
from opdock.ops._builtin.dequantize import dequantize
from opdock.ops._quantized import Quantized


def reference(
    x: Tensor,
    decoder: Decoder,
    cache: Tensor,
    start: int,
    cos: Tensor,
    sin: Tensor,
    key_mask: Tensor | None,
) -> Tensor:
    end, size = start + x.size(1), decoder.head_size
    cos, sin = widened(cos).unsqueeze(1), widened(sin).unsqueeze(1)
    seen = torch.ones(x.size(1), end, dtype=torch.bool, device=x.device).tril(start)
    seen = seen if key_mask is None else seen & key_mask[:, None, None, :end]

    def normalized(h: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return h
        scale = (h.square().mean(-1, keepdim=True) + decoder.eps).rsqrt()
        return h * scale * (widened(weight) + decoder.norm_offset)

    def heads(h: Tensor) -> Tensor:
        return torch.unflatten(h, -1, (h.size(-1) // size, size)).transpose(1, 2)

    def rotated(h: Tensor) -> Tensor:
        first, second = h.chunk(2, -1)
        return h * cos + torch.cat((-second, first), -1) * sin

    hidden = widened(x)
    with torch._C._DisableAutocast():
        for layer, stored in zip(decoder.layers, cache, strict=True):
            project, h = partial(_project, layer), normalized(hidden, layer.attention_norm)
            q = rotated(normalized(heads(project("query", h)), layer.query_norm))
            stored[0, :, :, start:end] = rotated(
                normalized(heads(project("key", h)), layer.key_norm)
            )
            stored[1, :, :, start:end] = heads(project("value", h))
            k, v = widened(stored[..., :end, :]).repeat_interleave(
                q.size(1) // decoder.key_heads, 2
            )
            scores = (q @ k.mT * decoder.scale).masked_fill(~seen, -torch.inf)
            attended = scores.softmax(-1).masked_fill(~seen, 0) @ v
            hidden = hidden + project("output", attended.transpose(1, 2).flatten(2))
            h = normalized(hidden, layer.mlp_norm)
            gate = ACTIVATIONS[decoder.activation](project("gate", h))
            hidden = hidden + project("down", gate * project("up", h))
        return normalized(hidden, decoder.norm).to(x.dtype).contiguous()


def _project(layer: DecoderLayer, name: str, h: Tensor) -> Tensor:
    matrix, bias = getattr(layer, name), layer.biases.get(name)
    matrix = dequantize(matrix, torch.float32) if isinstance(matrix, Quantized) else matrix
    return functional.linear(h, matrix.to(h.dtype), None if bias is None else bias.to(h.dtype))
