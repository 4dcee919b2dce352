"""What the kernels compute. test_emulated.py runs all of these on the GPU kernels too."""

import dataclasses
import math
import random

import numpy
import pytest
import torch

from opdock import ops
from support.devices import seeded
from support.quantizing import DTYPES, MODES, awkward_groups, checked_round_trip, identical


def normal(*shape, seed=0):
    return torch.randn(shape, generator=seeded(seed))


def test_the_packed_bytes_are_those_in_the_manual(kernel_calls):
    x = torch.tensor([7.0, -7.0, 2.5, -1.0, 14.0])
    q = ops.quantize(x, 4, 4)
    assert (q.codes.tolist(), q.scales.tolist(), q.offsets) == ([0x97, 0xF2, 0x07], [1, 2], None)
    assert ops.dequantize(q).tolist() == [7, -7, 2, -1, 14]
    q = ops.quantize(torch.tensor([-10.0, 500.0, -7.0]), 8, 4, symmetric=False)
    assert (q.codes.tolist(), q.scales.tolist(), q.offsets.tolist()) == ([0, 255, 2], [2], [-10])
    assert (q.nbytes, q.symmetric, kernel_calls["calls"]) == (11, False, 3)


def drawn_tensor(draw):
    shape = [draw.choice([1, 2, 3, 5, 8, 13, 16]) for _ in range(draw.randrange(4))]
    dtype = draw.choice(DTYPES)
    reach = 12 if dtype == torch.float16 else 120
    size = 2.0 ** draw.choice([0, 0, draw.uniform(-reach - 12, reach)])
    x = (normal(*(2 * n for n in shape), seed=draw.getrandbits(32)) + draw.choice([0, 0, 9])) * size
    x = x.to(dtype)[tuple(draw.choice([slice(n), slice(1, None, 2)]) for n in shape)]
    return draw.choice(
        [
            x.contiguous(),
            x.permute(draw.sample(range(x.dim()), x.dim())),
            x.expand(3, *shape),
            torch._neg_view(x.contiguous()),
            torch.cat([x.new_zeros(1), x.reshape(-1)])[1:].view(shape),  # not aligned
        ]
    )


@pytest.mark.parametrize("seed", range(2))
def test_drawn_shapes_strides_dtypes_and_options(kernel_calls, seed):
    draw = random.Random(seed)
    for _ in range(40):
        x, mode = drawn_tensor(draw), draw.choice(MODES)
        group_size = draw.choice([draw.randrange(1, 70), 2 ** draw.randrange(10), 2**62])
        before = x.clone()
        checked_round_trip(x, group_size=group_size + group_size % (8 // mode["bits"]), **mode)
        identical(x.resolve_neg(), before)
    assert (kernel_calls["quantize"], kernel_calls["dequantize"]) == (40, 80)


@pytest.mark.parametrize("group_size", [8, 128, 130, 1000, 2048, 5002])
def test_groups_of_each_kind_across_tiles(kernel_calls, group_size):
    for dtype, mode in zip(DTYPES, (MODES[2], MODES[1], MODES[7]), strict=True):
        checked_round_trip(normal(9001).to(dtype), group_size=group_size, **mode)
    assert kernel_calls["quantize"] == 3


def test_more_groups_and_tiles_than_a_small_gpu_has_blocks(kernel_calls):
    checked_round_trip(normal(135_001), 8, 4000, False, None)
    assert kernel_calls["quantize"] == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_tiny_huge_and_non_finite_groups(kernel_calls, dtype):
    x = awkward_groups(dtype)
    finite = x.isfinite().all(1, keepdim=True).expand_as(x)
    for mode in MODES:
        q, y = checked_round_trip(x, group_size=8, **mode)
        assert torch.equal(y.isfinite(), finite)
        assert not q.codes.view(len(x), -1)[~finite[:, 0]].any()
    assert kernel_calls["quantize"] == len(MODES)


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_one_bad_value_anywhere_spoils_its_own_group_alone(kernel_calls, bad):
    for dtype, size in zip(DTYPES, (40, 37, 64), strict=True):
        x = normal(2 * size, size).to(dtype)
        x[::2].diagonal().fill_(bad)
        y = ops.dequantize(ops.quantize(x, 8, size))
        assert y[::2].isnan().all()
        assert y[1::2].isfinite().all()
    assert kernel_calls["calls"] == 6


@pytest.mark.parametrize("mode", MODES)
def test_what_comes_back_exactly(kernel_calls, mode):
    x = torch.stack([torch.zeros(20), torch.full((20,), 0.3), normal(20).relu()])
    q, y = checked_round_trip(x, group_size=20, **mode)
    assert q.scales[0] == 2.0**-126
    assert not y[x == 0].any()
    assert mode["symmetric"] or torch.equal(y[1], x[1])
    assert kernel_calls["quantize"] == 1


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2)])
def test_an_empty_tensor_keeps_its_shape(kernel_calls, shape):
    q, _ = checked_round_trip(torch.empty(shape), 4, 128, False, 1)
    assert (q.nbytes, kernel_calls["calls"]) == (0, 0)


@pytest.mark.parametrize("mode", MODES[1::2])
def test_stochastic_rounding_has_no_bias_where_nearest_has(kernel_calls, mode):
    bits, symmetric = mode["bits"], mode["symmetric"]
    top = 2 ** (bits - symmetric) - 1
    row = torch.tensor([0, top, 1.25, 2.9, -3.3 if symmetric else 3.3, 0.02, 4, top - 0.1])
    x, rows = row.repeat(2500, 1), 2500
    y = checked_round_trip(x, group_size=8, **mode)[1]
    five_deviations = 5 * (row.frac().abs() * (1 - row.frac().abs()) / rows).sqrt()
    assert ((y.mean(0) - row).abs() <= five_deviations).all()
    assert torch.equal(ops.dequantize(ops.quantize(x, bits, 8, symmetric=symmetric)), x.round())
    assert kernel_calls["quantize"] == 2


def test_noise_follows_the_seed_or_else_torchs_generator(kernel_calls):
    def codes(seed=None):
        return tuple(ops.quantize(normal(300), stochastic_rounding=True, seed=seed).codes.tolist())

    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        drawn = [codes(), codes()]
        torch.manual_seed(1)
        given = [codes(seed) for seed in (0, 1, 2**32, 2**63 - 1, 0)]
        assert codes() == drawn[0]  # so a given seed drew nothing
    assert given[0] == given[-1]
    assert len({*drawn, *given}) == 6
    assert kernel_calls["quantize"] == 8


def test_dequantize_takes_another_dtype_and_parts_that_lie_anyhow(kernel_calls):
    q = ops.quantize(normal(999) * 3e4, 4, 16, symmetric=False)
    wide = ops.dequantize(q)
    for dtype in DTYPES[1:]:
        identical(ops.dequantize(q, dtype), wide.to(dtype))
    assert wide.half().isinf().any()
    scattered = dataclasses.replace(
        q,
        codes=torch.cat([q.codes[:1], q.codes])[1:],
        scales=q.scales.repeat_interleave(2)[::2],
        offsets=torch._neg_view(-q.offsets),
    )
    identical(ops.dequantize(scattered), wide)
    assert kernel_calls["dequantize"] == 4


def test_bits_may_be_a_numpy_integer(kernel_calls):
    q = ops.quantize(torch.tensor([7.0, -7.0]), numpy.int64(4), 2)
    assert (type(q.bits), q.codes.tolist()) == (int, [0x97])
    assert kernel_calls["quantize"] == 1
