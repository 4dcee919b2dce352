"""The `quantize` op: codes of 8 or 4 bits, with a scale for each group of elements."""

from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from opdock.ops import _quantized_format as _format
from opdock.ops._builtin import _quantizer
from opdock.ops._builtin._quantizer_examples import GROUP, cases_of, torch_quantize
from opdock.ops._definition import Definition, Kernel
from opdock.ops._dispatch import register
from opdock.ops._examples import WIDTH, Draw, Rivals, on_drawn_inputs
from opdock.ops._launch import Launcher
from opdock.ops._quantized import Quantized

__all__ = ["quantize"]

Parts = tuple[Tensor, Tensor, Tensor]


def quantize(
    x: Tensor,
    bits: int = 8,
    group_size: int = 128,
    *,
    symmetric: bool = True,
    stochastic_rounding: bool = False,
    seed: int | None = None,
) -> Quantized:
    """Pack `x` into 8 or 4 bits, with one scale for each `group_size` elements in row-major order.

    Stochastic rounding uses `seed`, or draws one from torch's generator for the device. A group
    that holds NaN or infinity comes back as all NaN. The result has no gradient.
    """
    _check(x, bits, group_size, symmetric, None)
    drawn = None
    if seed is not None:
        if not stochastic_rounding:
            raise ValueError("seed has no effect without stochastic_rounding=True")
        _format.check_whole_number("seed", seed, 0)
        drawn = torch.full((), seed, dtype=torch.int64, device=x.device)
    elif stochastic_rounding:  # on the device, so nothing waits and a captured graph draws anew
        drawn = torch.randint(2**62, (), dtype=torch.int64, device=x.device)
    bits = int(bits) if isinstance(bits, Integral) else bits  # such as NumPy's
    codes, scales, offsets = _run(x.detach(), bits, group_size, bool(symmetric), drawn)
    return Quantized(
        codes=codes,
        scales=scales,
        offsets=None if symmetric else offsets,
        shape=tuple(x.shape),
        dtype=x.dtype,
        bits=bits,
        group_size=group_size,
    )


def _check(x: Tensor, bits: int, group_size: int, symmetric: bool, seed: Tensor | None) -> None:
    _format.check_tensor("x", x)
    _format.check_dtype("x", x.dtype)
    _format.check_grouping(bits, group_size)
    if seed is not None and (seed.dtype, seed.shape, seed.device) != (torch.int64, (), x.device):
        raise ValueError(f"seed must be one int64 on {x.device}")


def _empty_parts(x: Tensor, bits: int, group_size: int, symmetric: bool, seed: object) -> Parts:
    groups = _format.group_count(x.numel(), group_size)
    return (
        x.new_empty(_format.code_bytes(x.numel(), bits), dtype=torch.uint8),
        x.new_empty(groups, dtype=torch.float32),
        x.new_empty(0 if symmetric else groups, dtype=torch.float32),
    )


def _native(
    launch: Launcher, x: Tensor, bits: int, group_size: int, symmetric: bool, seed: Tensor | None
) -> Parts:
    codes, scales, offsets = _empty_parts(x, bits, group_size, symmetric, seed)
    parts, threads = (codes, scales, None if symmetric else offsets), -(-x.numel() // 8)
    _quantizer.run(launch, "opdock_quantize", threads, x, parts, seed, bits, group_size)
    return codes, scales, offsets


def _flops(out: Parts, x: Tensor, bits: int, group_size: int, symmetric: bool, *_: Any) -> int:
    return (3 if symmetric else 5) * x.numel()  # the extremes, the offset, the scale, the rounding


def _trial(kernel: Kernel, draw: Draw) -> list[Tensor]:
    """Codes are compared as values, and loosely, since a tie may round either way."""
    x, found = draw(WIDTH), []
    for symmetric in (True, False):
        codes, scales, offsets = (each.cpu() for each in kernel(x, 8, 64, symmetric, None))
        parts = codes, scales, None if symmetric else offsets
        found.append(_quantizer.dequantize(*parts, x.shape, torch.bfloat16, 8, 64))
    return found


def _rivals(x: Tensor, bits: int, symmetric: bool) -> Rivals:
    ours = partial(quantize, x, bits, GROUP, symmetric=symmetric)
    return Rivals(ours, partial(torch_quantize, x, bits, symmetric), x.nbytes, ours().nbytes)


OP = Definition(
    schema="opdock::quantize(Tensor x, int bits, SymInt group_size, bool symmetric, Tensor? seed) "
    "-> (Tensor, Tensor, Tensor)",
    function=quantize,
    check=_check,
    reference=_quantizer.quantize,
    fake=_empty_parts,
    native=_native,
    dtypes=None,
    takes_empty=False,
    trial=on_drawn_inputs(_trial),
    examples=[partial(cases_of, "quantize", _rivals)],
    flops=_flops,
)
_run = register(OP).run
