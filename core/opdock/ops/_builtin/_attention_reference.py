"""Attention in plain torch, with every score in memory and the same dropout as the kernel's."""

import math

import torch
from torch import Tensor

from opdock.ops._builtin._blocks import Maybe, result, widened
from opdock.ops._rounding import keyed_noise, mix

_WORD = 0xFFFFFFFF


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    dropout_p: float,
    scale: float,
    key_mask: Maybe,
    block_mask: Maybe,
    block_size: int,
    seed: Maybe,
) -> tuple[Tensor, Tensor]:
    """The result, and each query's log-sum-exp of its scores. Both are 0 if it has no key."""
    weights, log_sums = _softmax(
        q, k, scale, allowed(q, k, causal, key_mask, block_mask, block_size)
    )
    out = (weights * _dropout(weights, dropout_p, seed)) @ for_each_head(widened(v), q)
    return result(out, q.dtype), log_sums.detach()


def backward(
    grad: Tensor,
    out: Tensor,
    log_sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    dropout_p: float,
    scale: float,
    key_mask: Maybe,
    block_mask: Maybe,
    block_size: int,
    seed: Maybe,
) -> list[Tensor]:
    """It starts again from q, k and v, so that it has a derivative of its own."""
    weights, _ = _softmax(q, k, scale, allowed(q, k, causal, key_mask, block_mask, block_size))
    grad, kept = widened(grad), weights * _dropout(weights, dropout_p, seed)
    weighted = kept * (grad @ for_each_head(widened(v), q).mT)
    grad_scores = (weighted - weights * weighted.sum(-1, keepdim=True)) * scale
    by_head = grad_scores.mT @ widened(q), kept.mT @ grad
    return [
        result(grad_scores @ for_each_head(widened(k), q), q.dtype),
        *(result(each.unflatten(1, (k.size(1), -1)).sum(2), q.dtype) for each in by_head),
    ]


def allowed(
    q: Tensor, k: Tensor, causal: bool, key_mask: Maybe, block_mask: Maybe, block_size: int
) -> Maybe:
    """All the masks as one, which broadcasts to the scores."""
    queries, keys = (torch.arange(each.size(2), device=q.device) for each in (q, k))
    mask = keys <= queries[:, None] if causal else None
    if block_mask is not None:
        blocks = block_mask[..., queries // block_size, :][..., keys // block_size]
        mask = blocks if mask is None else mask & blocks
    if key_mask is not None:
        mask = key_mask[:, None, None, :] if mask is None else mask & key_mask[:, None, None, :]
    # torch's fused kernels refuse a mask of three dimensions.
    return mask[None] if mask is not None and mask.dim() == 3 else mask


def for_each_head(grouped: Tensor, q: Tensor) -> Tensor:
    if grouped.size(1) == q.size(1):
        return grouped
    return grouped.repeat_interleave(q.size(1) // grouped.size(1), 1)


def _softmax(q: Tensor, k: Tensor, scale: float, mask: Maybe) -> tuple[Tensor, Tensor]:
    scores = (widened(q) * scale) @ for_each_head(widened(k), q).mT
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    has_no_key = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(has_no_key, 0)
    log_sums = scores.logsumexp(-1).masked_fill(has_no_key.squeeze(-1), 0)
    return scores.softmax(-1).masked_fill(has_no_key, 0), log_sums


def _dropout(weights: Tensor, p: float, seed: Maybe) -> Tensor | float:
    """Each weight's factor. `Dropout` in csrc/cpu/attention/masks.h keeps the same ones."""
    if seed is None or p in (0, 1):
        return 1 - p
    batch, heads, queries, keys = weights.shape
    rows = torch.arange(batch * heads * queries, device=seed.device).view(batch, heads, queries, 1)
    columns = torch.arange(keys, device=seed.device)
    both = keyed_noise(seed & _WORD, rows) + keyed_noise(seed >> 32 & _WORD, columns)
    # The kernel compares signed numbers, which is to flip the top bit.
    kept = mix(both & _WORD) ^ 2**31 >= int(p * 2**32)
    return kept.to(weights.dtype) / (1 - p)
