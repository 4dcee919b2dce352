"""Small decoders, for the trial of the `decode` op and for `opdock check` and `opdock bench`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops._builtin._decode_reference import reference
from opdock.ops._builtin._decoder import MATRICES, Decoder, DecoderLayer
from opdock.ops._builtin.quantize import quantize
from opdock.ops._definition import Kernel
from opdock.ops._examples import DTYPES, Case, Draw, Rivals, name_of, require_close, values


class Sizes(NamedTuple):
    layers: int = 1
    width: int = 64
    heads: int = 4
    key_heads: int = 2
    head_size: int = 16
    inner: int = 64
    batch: int = 1
    tokens: int = 2
    start: int = 3


def arguments(draw: Draw, sizes: Sizes, bits: Sequence[int], **options: Any) -> tuple[Any, ...]:
    """The matrices take their bits in turn from `bits`, where 0 is dense."""
    s, turns = sizes, itertools.cycle(bits)
    queries, keys = s.heads * s.head_size, s.key_heads * s.head_size
    outputs = queries, keys, keys, s.width, s.inner, s.inner, s.width
    inputs = s.width, s.width, s.width, queries, s.width, s.width, s.inner

    def matrix(rows: int, columns: int) -> Any:
        dense, own = draw(rows, columns) * columns**-0.5, next(turns)
        # On the CPU, so that a trial's two sides get the same codes from one quantizer.
        return quantize(dense.cpu(), own, 64, symmetric=own == 8).to(dense.device) if own else dense

    layers = [
        DecoderLayer(
            **dict(zip(MATRICES, map(matrix, outputs, inputs), strict=True)),
            attention_norm=draw(s.width),
            mlp_norm=draw(s.width),
            key_norm=draw(s.head_size),
            biases={"query": draw(queries), "down": draw(s.width)},
        )
        for _ in range(s.layers)
    ]
    decoder = Decoder(layers, draw(s.width), head_size=s.head_size, **options)
    capacity = s.start + s.tokens + 1
    cache = draw(s.layers, 2, s.batch, s.key_heads, capacity, s.head_size)
    angles = draw(s.batch, s.tokens, s.head_size)
    key_mask = draw(s.batch, capacity) > -1
    return (
        draw(s.batch, s.tokens, s.width),
        decoder,
        cache,
        s.start,
        angles.cos(),
        angles.sin(),
        key_mask,
    )


def trial(kernel: Kernel, draw: Draw) -> tuple[Tensor, Tensor]:
    given = arguments(draw, Sizes(), (8, 4, 0))
    return kernel(*given), given[2]


def cases(decode: Callable[..., Tensor], device: torch.device, elements: int) -> Iterator[Case]:
    width = 64 * max(1, int((elements / 48) ** 0.5) // 64)
    timed = Sizes(4, width, width // 64, width // 64, 64, 3 * width, 1, 1, 128)
    for bits, dtype in [(8, torch.float32), (4, torch.float32), *((0, each) for each in DTYPES)]:
        title = f"4 layers of {width} {name_of(dtype)}" + f", {bits} bits" * bool(bits)
        draw = partial(_drawer, dtype, device)
        yield Case(
            title, partial(_check, decode, draw, bits), partial(_rivals, decode, draw, bits, timed)
        )


def _drawer(dtype: torch.dtype, device: torch.device) -> Draw:
    seeds = itertools.count()
    return lambda *shape: values(shape, dtype, device, next(seeds))


def _check(decode: Callable[..., Tensor], drawer: Callable[[], Draw], bits: int) -> None:
    ours, theirs = (arguments(drawer(), Sizes(layers=2, start=70), [bits]) for _ in range(2))
    for found, wanted in zip(
        (decode(*ours), ours[2]), (reference(*theirs), theirs[2]), strict=True
    ):
        # Errors add up over the layers, so they are judged against the largest value.
        size = (
            64 * float(wanted.abs().max())
            if found.dtype == torch.float32
            else float(wanted.abs().max()) * 4
        )
        require_close(
            "decode", found.cpu().double() / size, wanted.cpu().double() / size, found.dtype
        )


def _rivals(
    decode: Callable[..., Tensor], drawer: Callable[[], Draw], bits: int, sizes: Sizes
) -> Rivals:
    ours, dense = (arguments(drawer(), sizes, [each]) for each in (bits, 0))
    read = ours[2].nbytes + sum(each.nbytes for each in ours[1]._tensors)
    return Rivals(partial(decode, *ours), partial(reference, *dense), read, ours[0].nbytes)
