"""`quantized_linear`, beside a float64 product with the weight that the manual's format gives."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from opdock import ops
from opdock.ops._builtin import _packed_product
from support.devices import seeded
from support.quantizing import DTYPES, read_as_the_manual_says

KINDS = list(itertools.product((8, 4), (True, False)))
DIRECT, UNPACKS = "opdock_quantized_linear", "opdock_dequantize"


def layer(inputs, shape, bits=8, symmetric=True, group_size=64, dtype=torch.float32):
    """Groups differ in size, so that a scale taken from the wrong one shows."""
    generator = seeded(0)
    sizes = 1 + torch.arange(math.prod(shape)).view(shape) // group_size % 5
    weight = torch.randn(shape, generator=generator) * sizes
    x = torch.randn(*inputs, shape[1], generator=generator).to(dtype)
    bias = (10 * torch.randn(shape[0], generator=generator)).to(dtype)
    return x, ops.quantize(weight, bits, group_size, symmetric=symmetric), bias


def assert_is_product(found, x, weight, bias=None):
    x, weight = x.detach().double(), weight.double()
    exact = functional.linear(x, weight, None if bias is None else bias.detach().double())
    # The result's rounding, and that of each term in 16 bits, or of each partial sum in fp32.
    terms = functional.linear(x.square(), weight.square()).sqrt()
    eps = torch.finfo(found.dtype).eps
    bound = eps * exact.abs() + (32 if found.dtype == torch.float32 else 2) * eps * terms
    assert found.shape == exact.shape
    assert found.is_contiguous()
    assert ((found.double() - exact).abs() <= bound).all()


def assert_right(x, q, bias):
    found = ops.quantized_linear(x, q, bias)
    assert found.dtype == x.dtype
    assert_is_product(found, x, read_as_the_manual_says(q).view(q.shape), bias)


@pytest.fixture
def small_tiles(monkeypatch):
    for name in ("_CPU_TILE", "_GPU_TILE", "_LEAST_TILE_ROWS"):
        monkeypatch.setattr(_packed_product, name, 64)


@pytest.mark.parametrize(("bits", "symmetric"), KINDS)
@pytest.mark.parametrize(
    ("shape", "group_size"),
    [((70, 128), 64), ((19, 96), 64), ((5, 1120), 96), ((3, 32), 32), ((17, 64), 2**40)],
)
def test_a_few_rows_read_the_packed_weight(launched, shape, group_size, bits, symmetric):
    for inputs, dtype in zip([(), (7,), (2, 4)], DTYPES, strict=True):
        x, q, bias = layer(inputs, shape, bits, symmetric, group_size, dtype)
        assert_right(x, q, bias)
        assert_right(x.float(), q, None)
    assert (launched[DIRECT], launched[UNPACKS]) == (6, 0)


@pytest.mark.parametrize(("bits", "symmetric"), KINDS)
@pytest.mark.parametrize(
    ("inputs", "shape", "group_size", "tiles"),
    [(70, (130, 32), 32, 3), (1, (131, 7), 10, 3), (3, (150, 32), 2002, 3), (2, (9, 5), 128, 1)],
)
def test_many_rows_and_odd_groups_unpack_tiles(
    launched, small_tiles, inputs, shape, group_size, tiles, bits, symmetric
):
    for dtype in DTYPES:
        x, q, bias = layer((inputs,), shape, bits, symmetric, group_size, dtype)
        assert_right(x, q, None if dtype == torch.float16 else bias)
    assert (launched[DIRECT], launched[UNPACKS]) == (0, 3 * tiles)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [(), (2, 35)])
def test_gradients_keep_only_the_packed_weight(launched, small_tiles, inputs, dtype):
    x, q, bias = layer(inputs, (130, 96), 4, False, dtype=dtype)
    x, bias, saved = x.requires_grad_(), bias.float().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = ops.quantized_linear(x, q, bias)
    assert sum(each.nbytes for each in saved) == q.nbytes
    grad = torch.randn(out.shape, generator=seeded(1)).to(dtype)
    launched.clear()
    out.add_(1).backward(grad)  # as LoRA adds to it, in place
    assert launched[UNPACKS] == 3
    assert_is_product(x.grad, grad, read_as_the_manual_says(q).view(q.shape).t())
    torch.testing.assert_close(bias.grad, grad.float().view(-1, 130).sum(0))


@pytest.mark.parametrize("inputs", [3, 70])
def test_tensors_may_lie_anyhow(inputs):
    x, q, bias = layer((inputs,), (20, 64), 4, False)

    def shifted(tensor):
        return torch.cat([tensor.view(-1)[:1], tensor.view(-1)])[1:].view(tensor.shape)

    moved = ops.Quantized.from_tensors({k: shifted(v) for k, v in q.to_tensors().items()})
    assert_right(x, moved, shifted(bias))
    assert_right(shifted(x), q, bias.half())
    assert_right(x.t().contiguous().t(), q, bias[:1].expand(20))


@pytest.mark.parametrize("inputs", [2, 70])
@pytest.mark.parametrize(("bits", "symmetric"), KINDS)
def test_what_is_not_finite_spoils_only_its_own_results(inputs, bits, symmetric):
    x, weight = torch.ones(inputs, 64), torch.ones(20, 64)
    weight[3, 40], weight[5], x[1, 7] = math.inf, 0, math.nan
    out = ops.quantized_linear(x, ops.quantize(weight, bits, 32, symmetric=symmetric))
    torch.testing.assert_close(out, x @ weight.nan_to_num(posinf=math.nan).t(), equal_nan=True)


@pytest.mark.parametrize(("inputs", "shape"), [(0, (4, 32)), (2, (0, 32)), (2, (4, 0))])
def test_empty_tensors(inputs, shape):
    x, q, bias = layer((inputs,), shape)
    out = ops.quantized_linear(x.requires_grad_(), q, bias)
    assert torch.equal(out, bias.expand(inputs, -1))
    out.sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_a_long_input(launched):
    assert_right(*layer((3,), (3, 2752), 4))
    assert launched[DIRECT] == 1


@pytest.mark.cpu_only
@pytest.mark.parametrize("inputs", [1, 16])
def test_the_number_of_threads_changes_no_bit(launched, inputs):
    arguments, threads = layer((inputs,), (2001, 480), 8, True, 128), torch.get_num_threads()
    try:
        found = [torch.set_num_threads(n) or ops.quantized_linear(*arguments) for n in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
    assert_right(*arguments)
    assert launched[DIRECT] == 3
