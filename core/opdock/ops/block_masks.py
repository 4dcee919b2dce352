"""Sparse layouts for the `block_mask` of `attention`, with DeepSpeed's names and defaults.

Each takes the number of blocks in a sequence, and gives a bool tensor on the CPU. Its shape is
`(blocks, blocks)`, or `(num_heads, blocks, blocks)` if heads are to differ. A unidirectional
layout works on whole blocks, so pass `causal=True` to `attention` as well.
"""

import random
from collections.abc import Collection, Sequence
from typing import Literal

import torch
from torch import Tensor

__all__ = ["bigbird", "bslongformer", "dense", "fixed", "local_sliding_window", "variable"]

Direction = Literal["bidirectional", "unidirectional"]


def dense(blocks: int) -> Tensor:
    """Every block attends to every block."""
    _check_counts(0, blocks=blocks)
    return torch.ones(blocks, blocks, dtype=torch.bool, device="cpu")


def local_sliding_window(
    blocks: int, *, num_sliding_window_blocks: int = 3, attention: Direction = "unidirectional"
) -> Tensor:
    """Each block attends to those within `num_sliding_window_blocks // 2` of it."""
    _check_counts(1, num_sliding_window_blocks=num_sliding_window_blocks)
    reach = num_sliding_window_blocks // 2
    return _directed(dense(blocks).tril(reach).triu(-reach), attention)


def fixed(
    blocks: int,
    *,
    num_local_blocks: int = 4,
    num_global_blocks: int = 1,
    attention: Direction = "bidirectional",
    horizontal_global_attention: bool = False,
    num_different_global_patterns: int = 1,
    num_heads: int | None = None,
) -> Tensor:
    """The Sparse Transformer's: separate windows, whose last blocks are attended to by all.

    With several patterns, each next head takes the blocks before those of the head before it.
    """
    size, count, patterns = num_local_blocks, num_global_blocks, num_different_global_patterns
    _check_counts(1, num_local_blocks=size, num_global_blocks=count)
    _check_counts(1, num_different_global_patterns=patterns)
    if size % count or count * patterns > size:
        raise ValueError(
            f"num_local_blocks must be a multiple of num_global_blocks, and hold {patterns} "
            f"pattern(s) of them; but they are {size} and {count}"
        )
    if patterns > 1 and num_heads is None:
        raise ValueError("num_different_global_patterns gives heads their own; pass num_heads")
    mask, heads = _for_heads(_windows(blocks, [size], attention), num_heads)
    for index, head in enumerate(heads):
        offset = size - count * (1 + index % patterns)
        # A last window that is cut short still has its share of global blocks.
        starts = (max(0, min(first + offset, blocks - count)) for first in range(0, blocks, size))
        spans = [(start, start + count) for start in starts]
        _add_global(head, spans, attention, horizontal_global_attention)
    return mask


def variable(
    blocks: int,
    *,
    num_random_blocks: int = 0,
    local_window_blocks: Sequence[int] = (4,),
    global_block_indices: Sequence[int] = (0,),
    global_block_end_indices: Sequence[int] | None = None,
    attention: Direction = "bidirectional",
    horizontal_global_attention: bool = False,
    num_heads: int | None = None,
    seed: int = 0,
) -> Tensor:
    """Separate windows of the given sizes, of which the last repeats; global and random blocks."""
    _check_lists(local_window_blocks=local_window_blocks)
    if not local_window_blocks:
        raise ValueError("local_window_blocks must hold at least one size")
    for size in local_window_blocks:
        _check_counts(1, local_window_blocks=size)
    shared = _windows(blocks, local_window_blocks, attention)
    spans = _spans(global_block_indices, global_block_end_indices)
    _add_global(shared, spans, attention, horizontal_global_attention)
    return _with_random(shared, num_random_blocks, num_heads, seed, looks_back=False)


def bigbird(
    blocks: int,
    *,
    num_random_blocks: int = 1,
    num_sliding_window_blocks: int = 3,
    num_global_blocks: int = 1,
    attention: Direction = "bidirectional",
    num_heads: int | None = None,
    seed: int = 0,
) -> Tensor:
    """A sliding window, random blocks, and first blocks that attend and are attended to by all."""
    _check_counts(0, num_global_blocks=num_global_blocks)
    shared = bslongformer(
        blocks,
        num_sliding_window_blocks=num_sliding_window_blocks,
        global_block_indices=range(num_global_blocks),
        attention=attention,
    )
    return _with_random(shared, num_random_blocks, num_heads, seed, attention == "unidirectional")


def bslongformer(
    blocks: int,
    *,
    num_sliding_window_blocks: int = 3,
    global_block_indices: Sequence[int] = (0,),
    global_block_end_indices: Sequence[int] | None = None,
    attention: Direction = "bidirectional",
) -> Tensor:
    """Longformer's: a sliding window, and chosen blocks that attend and are attended to by all."""
    mask = local_sliding_window(
        blocks, num_sliding_window_blocks=num_sliding_window_blocks, attention="bidirectional"
    )
    _add_global(mask, _spans(global_block_indices, global_block_end_indices), "bidirectional", True)
    return _directed(mask, attention)


def _check_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if type(count) is not int:
            raise TypeError(f"{name} takes whole numbers, not {count!r}")
        if count < least:
            raise ValueError(f"{name} must be at least {least}, not {count}")


def _directed(mask: Tensor, attention: Direction) -> Tensor:
    if attention not in ("bidirectional", "unidirectional"):
        raise ValueError(
            f"attention must be 'bidirectional' or 'unidirectional', not {attention!r}"
        )
    return mask.tril() if attention == "unidirectional" else mask


def _windows(blocks: int, sizes: Sequence[int], attention: Direction) -> Tensor:
    mask, start, remaining = ~dense(blocks), 0, iter(sizes)
    while start < blocks:
        end = start + next(remaining, sizes[-1])
        mask[start:end, start:end], start = True, end
    return _directed(mask, attention)


def _check_lists(**lists: object) -> None:
    for name, value in lists.items():
        if not isinstance(value, Collection):
            raise TypeError(f"{name} must be a list of whole numbers, not {value!r}")


def _spans(starts: Sequence[int], ends: Sequence[int] | None) -> list[tuple[int, int]]:
    _check_lists(global_block_indices=starts, global_block_end_indices=() if ends is None else ends)
    for start in starts:
        _check_counts(0, global_block_indices=start)
    ends = [start + 1 for start in starts] if ends is None else ends
    if len(ends) != len(starts):
        raise ValueError(
            f"global_block_end_indices must hold one end for each of the {len(starts)} "
            f"global_block_indices, not {len(ends)}"
        )
    for start, end in zip(starts, ends, strict=True):
        _check_counts(start + 1, global_block_end_indices=end)
    return list(zip(starts, ends, strict=True))


def _add_global(
    mask: Tensor, spans: Sequence[tuple[int, int]], attention: Direction, rows_too: bool
) -> None:
    if rows_too and attention == "unidirectional":
        raise ValueError("horizontal_global_attention looks ahead, so it must be bidirectional")
    for start, end in spans:
        mask[start if attention == "unidirectional" else 0 :, start:end] = True
        mask[start:end] |= bool(rows_too)


def _for_heads(shared: Tensor, num_heads: int | None) -> tuple[Tensor, Sequence[Tensor]]:
    """The whole mask, and a view of it for each head."""
    if num_heads is None:
        return shared, [shared]
    _check_counts(1, num_heads=num_heads)
    mask = shared.repeat(num_heads, 1, 1)
    return mask, mask.unbind()


def _with_random(
    shared: Tensor, count: int, num_heads: int | None, seed: int, looks_back: bool
) -> Tensor:
    """The draws are those that DeepSpeed makes after `random.seed(seed)`."""
    _check_counts(0, num_random_blocks=count, seed=seed)
    (mask, heads), generator = _for_heads(shared, num_heads), random.Random(seed)
    for head in heads:
        for index, row in enumerate(head):
            choices = range(index + 1 if looks_back else len(row))
            row[generator.sample(choices, min(count, len(choices)))] = True
    return mask
