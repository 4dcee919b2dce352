"""The `dequantize` op: the values that a `Quantized` stands for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.ops import _quantized_format as _format
from opdock.ops._builtin import _quantizer
from opdock.ops._builtin._quantizer_examples import (
    GROUP,
    cases_of,
    torch_dequantize,
)
from opdock.ops._builtin.quantize import quantize
from opdock.ops._definition import Definition, Kernel
from opdock.ops._dispatch import register
from opdock.ops._examples import WIDTH, Draw, Rivals, on_drawn_inputs
from opdock.ops._launch import Launcher
from opdock.ops._quantized import Quantized

__all__ = ["dequantize"]


def dequantize(quantized: Quantized, dtype: torch.dtype | None = None) -> Tensor:
    """Return a new, contiguous tensor of the original shape, and by default the original dtype."""
    if not isinstance(quantized, Quantized):
        raise TypeError(
            f"dequantize takes the Quantized that quantize returns, not {type(quantized).__name__};"
            " Quantized.from_tensors makes one from stored tensors"
        )
    _format.check_version(quantized.version)
    q, dtype = quantized, quantized.dtype if dtype is None else dtype
    with torch.no_grad():
        return unpack(q.codes, q.scales, q.offsets, q.shape, dtype, q.bits, q.group_size)


def _empty_values(
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    bits: int,
    group_size: int,
) -> Tensor:
    return codes.new_empty(shape, dtype=dtype)


def _native(
    launch: Launcher, codes: Tensor, scales: Tensor, offsets: Tensor | None, *layout: Any
) -> Tensor:
    parts = codes, scales, offsets
    values, threads = _empty_values(*parts, *layout), -(-codes.numel() // 16)
    _quantizer.run(launch, "opdock_dequantize", threads, values, parts, None, *layout[2:])
    return values


def _trial(kernel: Kernel, draw: Draw) -> list[Tensor]:
    x, found = draw(WIDTH), []
    for bits, symmetric in ((8, True), (4, False)):
        parts = _quantizer.quantize(x.cpu(), bits, 64, symmetric, None)
        codes, scales, offsets = (each.to(x.device) for each in parts)
        found.append(
            kernel(codes, scales, None if symmetric else offsets, x.shape, x.dtype, bits, 64)
        )
    return found


def _rivals(x: Tensor, bits: int, symmetric: bool) -> Rivals:
    q = quantize(x, bits, GROUP, symmetric=symmetric)
    return Rivals(partial(dequantize, q), partial(torch_dequantize, q), q.nbytes, x.nbytes)


OP = Definition(
    schema="opdock::dequantize(Tensor codes, Tensor scales, Tensor? offsets, SymInt[] shape, "
    "ScalarType dtype, int bits, SymInt group_size) -> Tensor",
    function=dequantize,
    check=_format.check_parts,
    reference=_quantizer.dequantize,
    fake=_empty_values,
    native=_native,
    dtypes=None,
    takes_empty=False,
    trial=on_drawn_inputs(_trial),
    examples=[partial(cases_of, "dequantize", _rivals)],
    flops=lambda out, codes, scales, offsets, *_: (1 + (offsets is not None)) * out.numel(),
)
#: Takes the schema's arguments, and so serves for a part of a `Quantized` too.
unpack: Callable[..., Tensor] = register(OP).run
