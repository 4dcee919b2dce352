"""torch's own fused attention, for the calls that it serves best."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opdock import _signals, registry
from opdock._log import warn_once
from opdock._text import describe_exception
from opdock.ops._builtin._attention_reference import allowed, for_each_head
from opdock.ops._builtin._blocks import Maybe
from opdock.ops._tensors import NATIVE_DTYPES, is_plain

_FLEX_BLOCK = 128  # its kernels' tiles must divide a block, and they are up to this large
_FLEX_SIZES = (16, 32, 64, 128, 256)  # of a head

_refused: set[tuple[torch.device, torch.dtype, int, int]] = set()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    dropout_p: float,
    scale: float,
    key_mask: Maybe,
    block_mask: Maybe,
    block_size: int,
) -> Tensor:
    if block_mask is not None and not dropout_p and _flex_serves(q, v):
        out = _flex(q, k, v, scale, causal, key_mask, block_mask, block_size)
        if out is not None:
            return out
    dense = None
    if key_mask is not None or block_mask is not None:
        dense, causal = allowed(q, k, causal, key_mask, block_mask, block_size), False
    if not q.is_cpu and (dense is not None or q.dtype == torch.float32):
        # On a GPU the one fused kernel that takes these does not take grouped keys.
        k, v = for_each_head(k, q), for_each_head(v, q)
    is_grouped = bool(k.size(1) != q.size(1))
    return functional.scaled_dot_product_attention(
        q, k, v, dense, dropout_p, causal, scale=scale, enable_gqa=is_grouped
    )


def _flex_serves(q: Tensor, v: Tensor) -> bool:
    """It is fused only where Triton compiles it, and has no backward pass on the CPU."""
    if q.is_cpu or torch.compiler.is_compiling() or not (q.numel() and v.numel() and is_plain(q)):
        return False
    if q.dtype not in NATIVE_DTYPES or not {q.size(3), v.size(3)}.issubset(_FLEX_SIZES):
        return False
    backend = registry.backend_for(q.device.type)
    return backend is not None and registry.claims(backend, "triton", q.device.type, q.device.index)


def _flex(q: Tensor, k: Tensor, v: Tensor, scale: float, *masks: Any) -> Maybe:
    """None if it cannot be compiled, as when a card has too little shared memory for the size."""
    kind = q.device, q.dtype, q.size(3), v.size(3)
    if kind in _refused:
        return None
    try:
        mask = flex_mask(q, k, *masks)
        return _compiled_flex()(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)  # type: ignore[no-any-return]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        _signals.reraise_if_from_handler(error)
        _refused.add(kind)
        cause = describe_exception(error)
        warn_once(f"attention on {q.device} skips no blocks, since FlexAttention failed: {cause}")
        return None


@functools.cache
def _compiled_flex() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)


def flex_mask(
    q: Tensor, k: Tensor, causal: bool, key_mask: Maybe, block_mask: Tensor, block_size: int
) -> Any:
    """FlexAttention visits each of its blocks that overlaps one of ours, and masks inside it."""
    from torch.nn.attention.flex_attention import BlockMask

    (batch, heads, queries, _), keys = q.shape, k.size(2)
    blocks = block_mask.expand(heads, -1, -1)

    def attends(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # It also asks about positions that only fill up its last blocks.
        query, key = query.clamp(max=queries - 1), key.clamp(max=keys - 1)
        answer = blocks[h, query // block_size, key // block_size]
        answer = answer & (key <= query) if causal else answer
        return answer if key_mask is None else answer & key_mask[b, key]

    rows, columns = (_overlaps(size, block_size, q.device) for size in (queries, keys))
    visited = rows @ blocks.float() @ columns.T > 0
    visited = (visited.tril() if causal else visited).expand(batch, -1, -1, -1).int()
    order = visited.argsort(dim=-1, descending=True, stable=True)
    return BlockMask.from_kv_blocks(
        visited.sum(-1).int(),
        order.int().contiguous(),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=attends,
        seq_lengths=(queries, keys),
    )


def _overlaps(length: int, block_size: int, device: torch.device) -> Tensor:
    """1 where a block of FlexAttention's, by row, shares a position with one of ours."""
    theirs = torch.arange(0, length, _FLEX_BLOCK, device=device)[:, None]
    ours = torch.arange(0, length, block_size, device=device)
    return ((ours < theirs + _FLEX_BLOCK) & (theirs < ours + block_size)).float()
