"""Each block from its definition, for float64. Autograd gives the gradients."""

import math

import torch


def _norm(x, weight, bias, eps, residual, centres, sum_dtype):
    total = x
    if residual is not None:
        total = x + residual
        total = total + (total.to(sum_dtype).double() - total).detach()
    out = total - total.mean(-1, keepdim=True) if centres else total
    out = out / (out.square().mean(-1, keepdim=True) + eps).sqrt()
    out = out * (1 if weight is None else weight) + (0 if bias is None else bias)
    return out if residual is None else (out, total)


def rms_norm(x, weight=None, eps=1e-6, residual=None, sum_dtype=torch.float32):
    return _norm(x, weight, None, eps, residual, False, sum_dtype)


def layer_norm(x, weight=None, bias=None, eps=1e-5, residual=None, sum_dtype=torch.float32):
    return _norm(x, weight, bias, eps, residual, True, sum_dtype)


def bias_gelu(x, bias=None, approximate="none"):
    z = x + (0 if bias is None else bias)
    if approximate == "tanh":
        return z * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
    return z * torch.erfc(-z / math.sqrt(2)) / 2


def swiglu(gate, up=None):
    if up is None:
        gate, up = gate.tensor_split(2, -1)
    return gate * gate.sigmoid() * up


def scaled_masked_softmax(x, mask=None, scale=1.0, causal=False):
    scores = x * scale
    if mask is not None:
        scores = torch.where(mask, -math.inf, scores) if mask.dtype == torch.bool else scores + mask
    if causal:
        queries, keys = x.shape[-2:]
        is_later = torch.arange(keys) > torch.arange(keys - queries, keys)[:, None]
        scores = torch.where(is_later, -math.inf, scores)
    weights = (scores - scores.detach().amax(-1, keepdim=True).clamp(min=-1e30)).exp()
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)


def rotary_embedding(x, cos, sin, interleaved=False):
    pair = torch.arange(cos.size(-1))
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin)
    out = x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out
