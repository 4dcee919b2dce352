"""`ops.attention` beside torch's attention on the CPU, forward and backward.

Name rows by number to run only those, as in `python benchmarks/attention.py 1 2`.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from _shared import against, show
from opdock import ops
from opdock.ops._builtin._attention_reference import allowed
from opdock.testing._timing import race

SIZE = 64


class Work(NamedTuple):
    title: str
    batch: int
    heads: int
    length: int
    causal: bool = False
    dropout_p: float = 0.0
    key_heads: int = 0
    is_padded: bool = False
    block_size: int = 0
    target: float = 0


WORK = [
    Work("causal, dropout", 1, 8, 1024, causal=True, dropout_p=0.1, target=4),
    Work("11% of its blocks of 64", 1, 2, 4096, block_size=64, target=8),
    Work("11% of its blocks of 16", 1, 2, 4096, block_size=16),
    Work("causal, dropout (GPT-2)", 2, 12, 256, causal=True, dropout_p=0.1),
    Work("padding, dropout (BERT)", 2, 12, 512, dropout_p=0.1, is_padded=True),
    Work("causal, 3 key heads (SmolLM2)", 2, 9, 512, causal=True, key_heads=3),
    Work("no mask", 2, 12, 256),
]


def options(work: Work, q: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours and torch's, whose mask is made once and is not timed."""
    key_mask = block_mask = None
    if work.is_padded:
        key_mask = torch.ones(work.batch, work.length, dtype=torch.bool)
        key_mask[0, -work.length // 8 :] = False
    if work.block_size:
        blocks = work.length // work.block_size
        # The diagonal, and others at random.
        ranks = torch.rand(blocks, blocks).fill_diagonal_(-1).argsort().argsort()
        block_mask = ranks < round(0.11 * blocks)
    size = work.block_size or 64
    ours = {"key_mask": key_mask, "block_mask": block_mask, "block_size": size}
    theirs = {"attn_mask": allowed(q, q, False, key_mask, block_mask, size)}
    return (
        {**ours, "causal": work.causal},
        {**theirs, "is_causal": work.causal, "enable_gqa": bool(work.key_heads)},
    )


def compare(work: Work, dtype: torch.dtype) -> None:
    key_heads = work.key_heads or work.heads
    *tensors, grad = (
        torch.randn(work.batch, work.length, heads, SIZE, dtype=dtype).transpose(1, 2)
        for heads in (work.heads, key_heads, key_heads, work.heads)
    )
    q, k, v = (each.requires_grad_() for each in tensors)
    ours, theirs = options(work, q)
    torch.testing.assert_close(
        ops.attention(q, k, v, **ours),
        scaled_dot_product_attention(q, k, v, **theirs),
        rtol=0,
        atol=max(1e-5, 4 * torch.finfo(dtype).eps),
    )

    def passes(function: Callable[..., Tensor], given: dict[str, Any]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(
            function(*tensors, dropout_p=work.dropout_p, **given), tensors, grad
        )

    rivals = {
        "opdock": passes(ops.attention, ours),
        "torch": passes(scaled_dot_product_attention, theirs),
    }
    timings = race(rivals, 9 if dtype == torch.float32 else 3)
    ratio, name = timings.ratio("torch", "opdock"), str(dtype).removeprefix("torch.")
    show(
        f"{work.batch} x {work.heads} heads x {work.length} x {SIZE} {name}, {work.title}",
        {each: timings.seconds(each) for each in rivals},
        against(ratio, work.target) if work.target and dtype == torch.float32 else f"{ratio:.2f}x",
    )


def main() -> None:
    os.environ["OPDOCK_REQUIRE_NATIVE"] = "1"
    torch.manual_seed(0)
    for work in [WORK[int(number) - 1] for number in sys.argv[1:]] or WORK:
        for dtype in (torch.float32, torch.bfloat16):
            compare(work, dtype)


if __name__ == "__main__":
    main()
