"""The `attention` op."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock import registry
from opdock.ops import block_masks
from opdock.ops._autograd import as_autocast_would
from opdock.ops._builtin import _attention_examples as _examples
from opdock.ops._builtin import _attention_in_torch as _in_torch
from opdock.ops._builtin import _attention_reference as _reference
from opdock.ops._builtin import _checks
from opdock.ops._builtin._blocks import Gradients, Maybe
from opdock.ops._definition import Definition, Gradient, Kernel
from opdock.ops._dispatch import register, wants_kernels_at_any_size
from opdock.ops._examples import both_passes
from opdock.ops._launch import Launcher
from opdock.ops._loading import kernel_for
from opdock.ops._tensors import NATIVE_DTYPES, check_strided

__all__ = ["attention", "block_masks"]

_QUERIES, _KEYS, _WIDEST_STRIP = 128, 64, 32  # as in csrc/cpu/attention
# Below these, our vectors are part empty, or the call costs more than the kernel saves.
_FEWEST_QUERIES, _FEWEST_MACS = 64, 2**23


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    dropout_p: float = 0.0,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int = 64,
) -> Tensor:
    """Return `softmax(q @ k.mT * scale) @ v`, over the keys that every given mask allows.

    The tensors are `(batch, heads, positions, size)`. `k` and `v` may have fewer heads than `q`,
    each shared by a run of its heads. A query with no key gives zeros.

    Args:
        causal: query i attends to keys 0 to i, whatever the lengths, as with torch's `is_causal`.
        dropout_p: the chance that a weight is dropped. Pass 0 outside training.
        scale: by default, 1 / sqrt(size).
        key_mask: bool, `(batch, keys)`. False for padding.
        block_mask: bool, `([heads,] query blocks, key blocks)`. True where a block is attended to.
        block_size: the positions in a block. The last block may be cut short.
    """
    q, k, v = _autocast(q, "q"), _autocast(k, "k"), _autocast(v, "v")
    dropout_p = _checks.number(dropout_p, "dropout_p")
    _check_inputs(q, k, v, causal, dropout_p, key_mask, block_mask, block_size)
    scale = 1 / math.sqrt(q.size(3) or 1) if scale is None else _checks.number(scale, "scale")
    arguments = q, k, v, causal, dropout_p, scale, key_mask, block_mask, block_size
    is_dense, is_padded = q.is_cpu and not dropout_p and block_mask is None, key_mask is not None
    if (is_dense and _torch_is_as_fast(q, k, v, causal, is_padded)) or not _has_kernel(q, v):
        return _in_torch.attention(*arguments)
    # From torch's generator, which checkpointing rewinds.
    seed = torch.randint(2**62, (), dtype=torch.int64, device=q.device) if dropout_p else None
    return _run(*arguments, seed)[0]  # type: ignore[no-any-return]


def _autocast(x: Tensor, name: str) -> Tensor:
    """As for torch's attention."""
    check_strided(x, name)
    return as_autocast_would(x)[0]  # type: ignore[no-any-return]


def _has_kernel(q: Tensor, v: Tensor) -> bool:
    if q.dtype not in NATIVE_DTYPES or not (q.numel() and v.numel()):
        return False
    if torch.compiler.is_compiling():  # which cannot follow the loader
        return q.is_cpu
    return kernel_for(OP, q.device) is not OP.reference


def _torch_is_as_fast(q: Tensor, k: Tensor, v: Tensor, causal: bool, is_padded: bool) -> bool:
    """On the CPU, with no dropout and no block mask. benchmarks/attention.py has the cases."""
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and wants_kernels_at_any_size():
        return False
    if q.size(2) < _FEWEST_QUERIES or _macs(None, q, k, v) < _FEWEST_MACS:
        return True
    if q.size(3) != v.size(3) or (causal and is_padded):  # torch's memory would be quadratic
        return False
    if q.dtype != torch.float32:  # its products beat ours only with 16-bit instructions
        return is_compiling or _has_instructions_for(q.dtype)
    return not causal  # its larger tiles skip less


def _has_instructions_for(dtype: torch.dtype) -> bool:
    backend = registry.backend_for("cpu")
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return backend is not None and backend.capabilities[0][name].support == "native"


def _check_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    dropout_p: float,
    key_mask: Maybe,
    block_mask: Maybe,
    block_size: int,
) -> None:
    for name, each in (("q", q), ("k", k), ("v", v)):
        _checks.on_same_device(each, name, q)
        if each.dim() != 4:
            shape = tuple(each.shape)
            raise ValueError(f"{name} must have shape (batch, heads, positions, size), not {shape}")
        if each.dtype != q.dtype:
            raise TypeError(f"{name} holds {each.dtype}, but q holds {q.dtype}; convert one")
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    if k.size(0) != batch or k.size(3) != size or v.shape[:3] != k.shape[:3]:
        raise ValueError(
            "k must have the batch and size of q, and v the batch, heads and positions of k; "
            f"but q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}"
        )
    if key_heads != heads and (not key_heads or heads % key_heads):
        raise ValueError(
            f"q has {heads} heads, which is no multiple of the {key_heads} of k and v; "
            "the order of dimensions is (batch, heads, positions, size)"
        )
    _checks.flag(causal, "causal")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")
    if isinstance(block_size, bool) or not isinstance(block_size, (int, torch.SymInt)):
        raise TypeError(f"block_size must be an int, not {type(block_size).__name__}")
    if not 0 < block_size < 2**62:
        raise ValueError(f"block_size must be positive and below 2**62, not {block_size}")
    if key_mask is not None:
        _check_mask(key_mask, "key_mask", q)
        if key_mask.shape != (batch, keys):
            raise ValueError(
                f"key_mask must have shape (batch, keys), which is {(batch, keys)}, "
                f"not {tuple(key_mask.shape)}"
            )
    if block_mask is not None:
        _check_mask(block_mask, "block_mask", q)
        blocks = (queries + block_size - 1) // block_size, (keys + block_size - 1) // block_size
        own = block_mask.shape
        if not (own == blocks or own == (1, *blocks) or own == (heads, *blocks)):
            raise ValueError(
                f"block_mask must have shape {blocks} or {(heads, *blocks)}, for {queries} queries "
                f"and {keys} keys with block_size={block_size}, not {tuple(own)}"
            )


def _check_mask(mask: Tensor, name: str, q: Tensor) -> None:
    check_strided(mask, name)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"{name} must hold bool, True where keys are attended to, not {mask.dtype}; "
            "convert ones and zeros with .bool(), and a mask that is added with == 0"
        )
    _checks.on_same_device(mask, name, q, may_be_bool=True)


def _check(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> None:
    causal, dropout_p, _, key_mask, block_mask, block_size, seed = options
    _check_inputs(q, k, v, causal, dropout_p, key_mask, block_mask, block_size)
    if dropout_p and (seed is None or seed.dtype != torch.int64 or seed.dim()):
        raise ValueError("dropout needs a seed, as a 0-d tensor of int64")


def _check_backward(grad: Tensor, out: Tensor, log_sums: Tensor, *arguments: Any) -> None:
    _check(*arguments)
    q, _, v = arguments[:3]
    _checks.shaped(grad, "the gradient", q, (*q.shape[:3], v.size(3)))
    _checks.shaped(out, "the result", q, grad.shape)
    _checks.shaped(log_sums, "log_sums", q, q.shape[:3])


def _has_heads_inside(x: Tensor) -> bool:
    """As when `x` is a transposed view of a linear layer's result."""
    return bool(x.size(1) > 1 and x.size(2) > 1 and x.stride(1) < x.stride(2))


def _empty_like(x: Tensor, size: int) -> Tensor:
    """Results lie in memory as their inputs do, so that a model need not copy them."""
    order = (0, 2, 1, 3) if _has_heads_inside(x) else (0, 1, 2, 3)
    return torch.empty_permuted((*x.shape[:3], size), order, dtype=x.dtype, device=x.device)


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    if not _has_heads_inside(x):
        return result.contiguous()
    if result.transpose(1, 2).is_contiguous():
        return result
    return _empty_like(x, result.size(3)).copy_(result)


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return _empty_like(q, v.size(3)), q.new_empty(q.shape[:3], dtype=wide)


def _empty_gradients(grad: Tensor, out: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    return [_empty_like(each, each.size(3)) for each in arguments[:3]]


def _problem(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Any, ...]:
    """`Problem` in the kernel."""
    causal, dropout_p, scale, key_mask, block_mask, block_size, seed = options
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = q.shape, v.shape
    sizes = batch, heads, key_heads, queries, keys, size, value_size
    return *sizes, causal, block_size, scale, dropout_p, seed, q, k, v, key_mask, block_mask


def _workers(q: Tensor, v: Tensor, count: int, rows: int) -> tuple[Tensor, int, int]:
    """`Workers` in the kernel. Each gets its tiles, and `rows` more rows of a key and a value."""
    width = sum(-(-each.size(3) // _WIDEST_STRIP) * _WIDEST_STRIP for each in (q, v))
    floats = (3 * _QUERIES + _KEYS + rows) * width + 3 * _QUERIES * _KEYS
    return q.new_empty(count * floats, dtype=torch.float32), count, floats


def _native(launch: Launcher, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    if not (q.numel() and v.numel()):
        return NotImplemented
    results = _empty_results(q, k, v)
    workers = _workers(q, v, torch.get_num_threads(), 0)
    launch.rows("opdock_attention", *_problem(q, k, v, *options), *workers, *results, like=q)
    return results


def _native_backward(
    launch: Launcher, grad: Tensor, out: Tensor, log_sums: Tensor, *arguments: Any
) -> Any:
    q, k, v = arguments[:3]
    if not (q.numel() and v.numel()):
        return NotImplemented
    threads, key_heads = torch.get_num_threads(), k.size(0) * k.size(1)
    parts = _parts(key_heads, q.size(1) // k.size(1) * -(-q.size(2) // _QUERIES), threads)
    grad_q, *totals = _empty_gradients(grad, out, log_sums, q, k, v)
    sums = totals
    if parts > 1:
        sums = [x.new_empty((parts * len(x), *x.shape[1:]), dtype=torch.float32) for x in totals]
    workers = _workers(q, v, min(threads, key_heads * parts), k.size(2))
    tensors = grad, out, log_sums, grad_q, *sums
    launch.rows(
        "opdock_attention_backward", *_problem(*arguments), *workers, parts, *tensors, like=q
    )
    if parts > 1:
        for total, each in zip(totals, sums, strict=True):
            total.copy_(each.unflatten(0, (parts, -1)).sum(0))
    return [grad_q, *totals]


def _parts(key_heads: int, tiles: int, threads: int) -> int:
    """The fewest parts for each key head's tiles that keep the threads busy 4/5 of the time."""
    for parts in range(1, tiles):
        if 5 * key_heads * parts >= 4 * threads * -(-key_heads * parts // threads):
            return parts
    return tiles


def _scores(q: Tensor, k: Tensor) -> int:
    """Masked or not, as `opdock.flops` counts torch's attention."""
    return q.size(0) * q.size(1) * q.size(2) * k.size(2)


def _macs(results: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> int:
    return _scores(q, k) * (q.size(3) + v.size(3))


def _save(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    q, k, v, causal, dropout_p, scale, key_mask, block_mask, ctx.block_size, seed = arguments
    ctx.options = causal, dropout_p, scale
    ctx.mark_non_differentiable(results[1])
    ctx.save_for_backward(*results, q, k, v, key_mask, block_mask, seed)


def _gradients(backward: Kernel, ctx: Any, grads: Sequence[Tensor]) -> Gradients:
    *tensors, key_mask, block_mask, seed = ctx.saved_tensors
    found = backward(grads[0], *tensors, *ctx.options, key_mask, block_mask, ctx.block_size, seed)
    return *found, *[None] * 7


_PARAMETERS = (
    "Tensor q, Tensor k, Tensor v, bool causal, float dropout_p, float scale, Tensor? key_mask, "
    "Tensor? block_mask, int block_size, Tensor? seed"
)
_DTYPES = frozenset({*NATIVE_DTYPES, torch.bool, torch.int64})

OP = Definition(
    # Gives the result, and each query's log-sum-exp of its scores.
    schema=f"opdock::attention({_PARAMETERS}) -> (Tensor, Tensor)",
    function=attention,
    check=_check,
    reference=_reference.forward,
    native=_native,
    fake=_empty_results,
    tidy=lambda results, q, *_: (_laid_out_like(q, results[0]), results[1].contiguous()),
    dtypes=_DTYPES,
    any_strides=True,
    torch_serves=True,
    trial=both_passes(_examples.samples),
    examples=[partial(_examples.cases, attention)],
    flops=lambda results, q, k, *_: 5 * _scores(q, k),
    macs=_macs,
    gradient=Gradient(_save, _gradients),
    backward=Definition(
        # Gives the gradients of q, k and v.
        schema="opdock::attention_backward(Tensor grad, Tensor out, Tensor log_sums, "
        f"{_PARAMETERS}) -> Tensor[]",
        check=_check_backward,
        reference=_reference.backward,
        native=_native_backward,
        fake=_empty_gradients,
        tidy=lambda found, *arguments: list(map(_laid_out_like, arguments[3:6], found)),
        dtypes=_DTYPES,
        any_strides=True,
        flops=lambda found, *arguments: 4 * _scores(*arguments[3:5]),
        macs=lambda found, *arguments: 2 * _macs(found, *arguments[3:]),
    ),
)
_run = register(OP).run
