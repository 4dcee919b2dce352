"""The `decode` op: a few new tokens through every layer of a decoder, with a cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.ops import _quantized_format as _format
from opdock.ops import _tensors
from opdock.ops._builtin import _checks
from opdock.ops._builtin import _decode_examples as _examples
from opdock.ops._builtin._decode_reference import reference
from opdock.ops._builtin._decoder import ACTIVATIONS, Decoder, DecoderLayer
from opdock.ops._definition import Definition
from opdock.ops._dispatch import is_traced, register
from opdock.ops._examples import on_drawn_inputs
from opdock.ops._launch import Launcher
from opdock.ops._libraries import HostLibrary
from opdock.ops._loading import kernel_for

__all__ = ["Decoder", "DecoderLayer", "decode"]

# These are as in csrc/gpu/decode.cu.
_TEAM = 32
_HEADS, _OUTPUT, _GATED, _DOWN = range(4)


def decode(
    x: Tensor,
    decoder: Decoder,
    cache: Tensor,
    start: int,
    cos: Tensor,
    sin: Tensor,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Return the last hidden states of `x`, and write its keys and values to `cache` from `start`.

    It is made for a few tokens, and has no gradient. Between the layers it keeps fp32.

    Args:
        x: the embeddings, `(batch, tokens, width)`.
        cache: `(layers, 2, batch, key heads, capacity, head size)`; keys, then values.
        start: the number of positions that the cache already holds.
        cos: `(batch or 1, tokens, head size)`, as `sin` is. A head `h` with halves `a` and `b`
            becomes `h * cos + cat(-b, a) * sin`.
        key_mask: bool, `(batch, capacity)`. False for padding.
    """
    if not isinstance(decoder, Decoder):
        raise TypeError(f"decoder must be an opdock.ops.Decoder, not {type(decoder).__name__}")
    if is_traced():
        return torch.ops.opdock.decode(x, cache, start, cos, sin, key_mask, *decoder._as_lists())  # type: ignore[no-any-return]
    return _run(x, decoder, cache, start, cos, sin, key_mask)


def _run_lists(x: Tensor, *arguments: Any) -> Tensor:
    return _run(x, Decoder._from_lists(*arguments[5:]), *arguments[:5])


def _run(
    x: Tensor, decoder: Decoder, cache: Tensor, start: int, cos: Tensor, sin: Tensor, mask: Any
) -> Tensor:
    _check(x, decoder, cache, start, cos, sin, mask)
    arguments = x, decoder, cache, start, cos, sin, mask
    tensors = (x, cache, cos, sin) if mask is None else (x, cache, cos, sin, mask)
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors, *decoder._tensors)):
        raise ValueError(
            "decode has no gradient, and a tensor requires one; call it under torch.no_grad()"
        )
    is_native = x.dtype in _tensors.NATIVE_DTYPES and x.numel() and _tensors.is_ready(cache)
    if is_native and all(map(_tensors.is_plain, tensors)):
        result = kernel_for(OP, x.device)(*arguments)
        if result is not NotImplemented:
            torch.autograd.graph.increment_version(cache)
            return result  # type: ignore[no-any-return]
    return reference(*arguments)


def _check(
    x: Tensor, decoder: Decoder, cache: Tensor, start: int, cos: Tensor, sin: Tensor, mask: Any
) -> None:
    dtype, device, size = decoder.dtype, decoder.device, decoder.head_size
    for name, each in (("x", x), ("cache", cache), ("cos", cos), ("sin", sin)):
        _tensors.check_strided(each, name)
        if each.dtype != dtype:
            raise TypeError(f"{name} holds {each.dtype}, but the decoder holds {dtype}; convert it")
        if each.device != device:
            raise ValueError(f"{name} is on {each.device}, but the decoder is on {device}; move it")
    if x.dim() != 3 or x.size(2) != decoder.width:
        raise ValueError(
            f"x must have shape (batch, tokens, {decoder.width}), not {tuple(x.shape)}"
        )
    batch, tokens, _ = x.shape
    leading = len(decoder.layers), 2, batch, decoder.key_heads
    if cache.dim() != 6 or cache.shape != (*leading, capacity := cache.size(4), size):
        wanted = ", ".join(map(str, (*leading, "capacity", size)))
        raise ValueError(f"cache must have shape ({wanted}), not {tuple(cache.shape)}")
    _tensors.check_writable(cache, "cache")
    _format.check_whole_number("start", start, 0)
    if start + tokens > capacity:
        raise ValueError(
            f"cache has a capacity of {capacity}, too small for {tokens} tokens from {start}; "
            "copy it into a larger one"
        )
    if cos.shape != sin.shape or cos.shape not in ((1, tokens, size), (batch, tokens, size)):
        raise ValueError(
            f"cos and sin must both have shape ({batch} or 1, {tokens}, {size}), "
            f"not {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if mask is not None:
        _checks.on_same_device(mask, "key_mask", x, may_be_bool=True)
        if mask.dtype != torch.bool or mask.shape != (batch, capacity):
            raise ValueError(
                f"key_mask must hold bool and have shape {(batch, capacity)}, as long as the "
                f"cache's capacity, not {mask.dtype} and {tuple(mask.shape)}"
            )


def _native(
    launch: Launcher,
    x: Tensor,
    decoder: Decoder,
    cache: Tensor,
    start: int,
    cos: Tensor,
    sin: Tensor,
    key_mask: Tensor | None,
) -> Any:
    is_host = isinstance(launch.library, HostLibrary)
    if (table := decoder.table()) is None or (not is_host and cache.data_ptr() % 16):
        return NotImplemented
    d, (batch, tokens, width) = decoder, x.shape
    rows, queries = batch * tokens, d.heads * d.head_size
    x, cos, sin = map(_tensors.made_ready, (x, cos, sin))
    key_mask = None if key_mask is None else key_mask.contiguous()
    out = torch.empty_like(x)
    floats = 4 * width + 2 * (queries + d.key_heads * d.head_size + d.inner)  # `Scratch`
    scratch = x.new_empty(rows * floats, dtype=torch.float32)
    step = (  # `Step` in the kernel, but for its layer and stage
        *(x, out, table, d.norm, cache, cos, sin, key_mask, scratch, x.dtype),
        *(len(d.layers), batch, tokens, width, d.heads, d.key_heads, d.head_size, d.inner),
        *(cache.size(4), start, cos.size(0), [*ACTIVATIONS].index(d.activation)),
        *(d.eps, d.scale, d.norm_offset),
    )
    if is_host:
        launch("opdock_decode", *step, 0, 0, size=d.macs)
        return out
    heads = d.heads + 2 * d.key_heads

    def project(layer: int, stage: int, outputs: int) -> None:
        launch("opdock_decode_project", *step, layer, stage, size=outputs * _TEAM)

    pairs = {"blocks": rows * heads, "threads": d.head_size // 2}
    launch("opdock_decode_begin", *step, 0, 0, size=x.numel())
    for layer in range(len(d.layers)):
        project(layer, _HEADS, heads * d.head_size)
        launch("opdock_decode_rotate", *step, layer, 0, size=rows, **pairs)
        launch("opdock_decode_attend", *step, layer, 0, size=rows, blocks=rows * d.heads)
        project(layer, _OUTPUT, width)
        project(layer, _GATED, d.inner)
        project(layer, _DOWN, width)
    launch("opdock_decode_finish", *step, 0, 0, size=rows, blocks=rows)
    return out


def _macs(out: Tensor, x: Tensor, cache: Tensor, start: int, *rest: Any) -> int:
    """Masked or not, as `opdock.flops` counts torch's attention."""
    formats = rest[4]
    weights = sum(map(int.__mul__, formats[::4], formats[1::4]))
    attention = 2 * cache.size(0) * formats[0] * (start + x.size(1))
    return int(x.size(0) * x.size(1) * (weights + attention))


def _flops(out: Tensor, x: Tensor, cache: Tensor, start: int, *rest: Any) -> int:
    """The norms, residuals, rotations, softmax and gate."""
    layers, _, _, _, _, size = cache.shape
    formats: Sequence[int] = rest[4]
    queries, keys, inner = formats[0], formats[4], formats[16]
    scores = queries // size * (start + x.size(1))
    of_a_layer = 10 * x.size(2) + 3 * (queries + keys) + 5 * scores + 2 * inner
    return x.size(0) * x.size(1) * (layers * of_a_layer + 4 * x.size(2))


OP = Definition(
    schema="opdock::decode(Tensor x, Tensor(a!) cache, int start, Tensor cos, Tensor sin, "
    "Tensor? key_mask, Tensor?[] weights, int[] formats, int head_size, float eps, float scale, "
    "str activation, float norm_offset) -> Tensor",
    function=decode,
    run_lists=_run_lists,
    reference=reference,
    fake=lambda x, *_: x.new_empty(x.shape),
    native=_native,
    entry_points=["opdock_decode"],
    trial=on_drawn_inputs(_examples.trial),
    examples=[partial(_examples.cases, decode)],
    flops=_flops,
    macs=_macs,
)
register(OP)
