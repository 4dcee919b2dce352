"""`quantized_linear` among torch's compiler, autocast and transforms, and with bad arguments."""

import dataclasses

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opdock
from opdock import ops
from support.devices import device_type, seeded

DIRECT = "opdock_quantized_linear"


@pytest.fixture
def layer():
    x, weight, bias = (torch.randn(each, generator=seeded(0)) for each in ((3, 64), (20, 64), 20))
    return x.requires_grad_(), ops.quantize(weight, 4, 32, symmetric=False), bias.requires_grad_()


def dense(x, q, bias=None):
    return functional.linear(x, ops.dequantize(q, torch.float32).to(x.dtype), bias)


def both_passes(function, x, q, bias):
    out = function(x, q, bias)
    return out, *torch.autograd.grad(out.sin().sum(), (x, bias))


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(launched, layer, dynamic):
    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": dynamic}
    found = both_passes(torch.compile(ops.quantized_linear, **options), *layer)
    torch.compiler.reset()
    assert launched[DIRECT] == 1
    assert_close(found, both_passes(dense, *layer))


def test_autocast_gives_its_dtype_as_for_torchs_layer(layer):
    x, q, bias = layer
    with torch.autocast(device_type(), torch.bfloat16):
        out, grad_x, grad_bias = both_passes(ops.quantized_linear, *layer)
    assert torch.equal(out, ops.quantized_linear(x.bfloat16(), q, bias))
    assert (out.dtype, grad_x.dtype, grad_bias.dtype) == (torch.bfloat16, x.dtype, bias.dtype)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(layer, is_reentrant):
    x, _, bias = layer
    checkpoint(ops.quantized_linear, *layer, use_reentrant=is_reentrant).sin().sum().backward()
    assert_close((x.grad, bias.grad), both_passes(dense, *layer)[1:])


def test_second_derivatives_transforms_and_float64(layer):
    x, q, bias = layer

    def results(function):
        (slope,) = torch.autograd.grad(function(*layer).sin().sum(), x, create_graph=True)
        return (
            torch.autograd.grad(slope.sum(), x),
            torch.func.grad(lambda x: function(x, q).sin().sum())(x),
            torch.vmap(lambda row: function(row, q, bias))(x),
            function(x.double(), q, bias.double()),
        )

    torch.testing.assert_close(results(ops.quantized_linear), results(dense), rtol=1e-3, atol=1e-3)


def test_meta_tensors_give_a_shape(layer):
    out = ops.quantized_linear(*(each.to("meta") for each in layer))
    assert (out.shape, out.is_meta) == ((3, 20), True)


def test_it_counts_as_torchs_layer_does(layer):
    result = opdock.flops.profile(ops.quantized_linear, layer, backward=True)
    assert result.macs == result.backward_macs == 3 * 20 * 64
    assert result.flops == 2 * result.macs


@pytest.mark.cpu_only
def test_opcheck(layer):
    x, q, bias = layer
    checks = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
    for rows, last in ((x, bias), (x.repeat(2, 20, 1).half(), None)):
        arguments = rows, q.codes, q.scales, q.offsets, q.shape, 4, 32, last
        found = torch.library.opcheck(torch.ops.opdock.quantized_linear, arguments, **checks)
        assert set(found.values()) == {"SUCCESS"}


def changed(**fields):
    return lambda x, q, bias: (x, dataclasses.replace(q, **fields), bias)


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda x, q, b: (x, ops.dequantize(q), b), TypeError, "quantize the weight first"),
        (lambda x, q, b: (None, q, b), TypeError, "x must be a tensor"),
        (lambda x, q, b: (x.long(), q, b), TypeError, "x must hold"),
        (lambda x, q, b: (x[0, 0], q, b), ValueError, "at least one dimension"),
        (lambda x, q, b: (x[:, :20], q, b), ValueError, r"x must have shape \(\.\.\., 64\)"),
        (lambda x, q, b: (x, q, b[:5]), ValueError, r"bias must have shape \(20,\)"),
        (lambda x, q, b: (x, q.to("meta"), b), ValueError, "weight is on meta"),
        (changed(shape=(2, 10, 64)), ValueError, r"must have shape \(out, in\)"),
        (changed(shape=(40, 64)), ValueError, "codes must have shape"),
        (changed(group_size=64), ValueError, "scales must have shape"),
        (changed(bits=8), ValueError, "codes must have shape"),
        (changed(version=2), opdock.OpdockError, "format version 2"),
    ],
)
def test_bad_arguments_reach_no_kernel_even_after_good_ones(launched, layer, spoil, error, words):
    for _ in range(3):  # so that the call is remembered
        ops.quantized_linear(*layer)
    with pytest.raises(error, match=words):
        ops.quantized_linear(*spoil(*layer))
    assert launched[DIRECT] == 3
