"""`ops.decode`, against its reference in float64. tests/optimize compares it with real models."""

import copy
import dataclasses
import itertools

import pytest
import torch

import opdock
from opdock import ops
from opdock.ops._builtin._decode_examples import Sizes, arguments
from opdock.ops._builtin._decoder import MATRICES, NORMS
from opdock.ops._examples import values


def drawn(bits=(0,), dtype=torch.float32, options=None, **sizes):
    seeds, device = itertools.count(), torch.get_default_device()

    def draw(*shape):
        return values(shape, dtype, device, next(seeds))

    return list(arguments(draw, Sizes(**sizes), bits, **options or {}))


def exact(x, decoder, cache, start, cos, sin, key_mask):
    """The result and the cache, from the same weights in float64 on the CPU."""

    def wide(each):
        each = (
            ops.dequantize(each.to("cpu"), torch.float32)
            if isinstance(each, ops.Quantized)
            else each
        )
        return None if each is None else each.cpu().double()

    layers = [
        ops.DecoderLayer(
            **{name: wide(getattr(layer, name)) for name in (*MATRICES, *NORMS)},
            biases={name: wide(each) for name, each in layer.biases.items()},
        )
        for layer in decoder.layers
    ]
    names = "head_size", "eps", "scale", "activation", "norm_offset"
    decoder = ops.Decoder(layers, wide(decoder.norm), **{n: getattr(decoder, n) for n in names})
    cache, key_mask = wide(cache), None if key_mask is None else key_mask.cpu()
    return ops.decode(wide(x), decoder, cache, start, wide(cos), wide(sin), key_mask), cache


def assert_right(given):
    wanted, before, (x, _, cache, start) = exact(*given), given[2].clone(), given[:4]
    found = ops.decode(*given)
    assert found.dtype == x.dtype
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}[x.dtype]
    for ours, theirs in zip((found, cache), wanted, strict=True):
        size = float(theirs.abs().max())
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=tolerance * size)
    before[..., start : start + x.size(1), :] = cache[..., start : start + x.size(1), :]
    assert torch.equal(cache, before)


CASES = {
    "8 bits": {"bits": [8], "tokens": 1},
    "4 bits": {"bits": [4], "layers": 2},
    "mixed bits, 7 rows": {"bits": [4, 8, 0, 4], "layers": 2, "batch": 7, "tokens": 1},
    "bf16": {"dtype": torch.bfloat16, "bits": [0, 0, 8], "batch": 2},
    "fp16": {"dtype": torch.float16, "bits": [0, 0, 4]},
    "sizes that fill no pack": {"width": 48, "inner": 80, "heads": 3, "key_heads": 3},
    "wide heads": {"head_size": 96, "heads": 2, "key_heads": 1, "width": 288, "tokens": 1},
    "an empty cache": {"start": 0, "batch": 2, "tokens": 3},
    "a long cache": {"start": 319, "heads": 2, "key_heads": 1},
    "Gemma's": {"options": {"activation": "gelu_tanh", "norm_offset": 1.0, "eps": 0.5}},
    "exact GELU": {"options": {"activation": "gelu", "scale": 2.0}},
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_the_cache_are_right(steps, case):
    assert_right(drawn(**CASES[case]))
    assert len(steps) == 1


def test_angles_may_be_shared_and_inputs_strided(steps):
    x, decoder, cache, start, cos, sin, _ = drawn(batch=2)
    x = x.transpose(0, 1).contiguous().transpose(0, 1)
    assert_right([x, decoder, cache, start, cos[:1], sin[:1], None])
    assert steps


def test_a_token_that_sees_nothing_is_finite_and_a_nan_spreads_only_in_its_row(steps):
    given = drawn(batch=2)
    given[6][0] = False
    assert_right(given)
    given[6][1], given[2][0, 0, 1, 0, 0, 0] = True, torch.nan
    assert ops.decode(*given).isnan().flatten(1).all(1).tolist() == [False, True]
    assert len(steps) == 2


@pytest.mark.cpu_only
def test_the_bits_do_not_depend_on_the_threads(steps):
    given, results, usual = (
        drawn([8, 4, 0], width=256, inner=320, layers=3, start=99),
        [],
        torch.get_num_threads(),
    )
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(ops.decode(*given))
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(results[0], each) for each in results)
    assert len(steps) == 3


def test_weights_that_change_or_move_are_followed(steps):
    given = drawn(tokens=1)
    layer = given[1].layers[0]
    ops.decode(*given)
    layer.up.mul_(2)
    layer.down.data = layer.down.flip(0)
    assert_right(given)
    given[1] = copy.deepcopy(given[1])
    layer.gate.zero_()
    assert_right(given)
    assert len(steps) == 3
    given[1].layers[0].gate.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        ops.decode(*given)


def test_a_weight_that_is_transposed_in_place_is_followed(steps):
    given = drawn(tokens=1)
    ops.decode(*given)
    assert len(steps) == 1
    query = given[1].layers[0].query
    query.data = query.t()
    assert_right(given)


@pytest.mark.parametrize("sizes", [{"head_size": 6}, {"width": 40}, {"bits": [8], "width": 48}])
def test_the_reference_serves_other_sizes(steps, sizes):
    assert_right(drawn(**sizes))
    assert not steps


@pytest.mark.cpu_only
def test_a_dispatch_mode_sees_one_op(steps):
    given = drawn([8, 4, 0])
    wanted = exact(*given)[0]
    results = []
    counted = opdock.flops.profile(lambda: results.append(ops.decode(*given)), ())
    weights = 64 * (64 + 32 + 32 + 64 + 3 * 64)
    assert (counted.macs, counted.uncounted) == (2 * (weights + 2 * 64 * 5), {})
    torch.testing.assert_close(results[0], wanted.float(), rtol=0, atol=1e-4)
    assert steps


def spoil_layer(**changes):
    def spoil(given):
        layer = given[1].layers[0]
        parts = {name: change(getattr(layer, name)) for name, change in changes.items()}
        ops.Decoder([layer, dataclasses.replace(layer, **parts)], given[1].norm, head_size=16)

    return spoil


def spoil_argument(place, change):
    return lambda given: ops.decode(*given[:place], change(given[place]), *given[place + 1 :])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_argument(0, lambda x: x[..., 1:]), r"x must have shape \(batch, tokens, 64\)"),
        (spoil_argument(0, torch.Tensor.half), "x holds torch.float16"),
        (spoil_argument(0, torch.Tensor.requires_grad_), "has no gradient"),
        (spoil_argument(1, lambda decoder: decoder.layers), "must be an opdock.ops.Decoder"),
        (spoil_argument(2, lambda cache: cache[:, :1]), r"shape \(1, 2, 1, 2, capacity, 16\)"),
        (spoil_argument(3, lambda start: 5), "capacity of 6, too small for 2 tokens from 5"),
        (spoil_argument(3, lambda start: -1), "start must be from 0"),
        (spoil_argument(4, lambda cos: cos[..., :8]), "cos and sin must both have shape"),
        (spoil_argument(6, lambda mask: mask[:, :5]), "as long as the cache's capacity"),
        (spoil_layer(key=torch.Tensor.t), r"key of layer 1 must have shape \(32, 64\)"),
        (spoil_layer(up=torch.Tensor.half), "up of layer 1 holds torch.float16"),
        (spoil_layer(biases=lambda b: {"q": b["query"]}), "biases has 'q'"),
    ],
)
def test_bad_input_raises_before_the_cache_is_written(spoil, message):
    given = drawn()
    before = given[2].clone()
    with pytest.raises((TypeError, ValueError), match=message):
        spoil(given)
    assert torch.equal(given[2], before)
