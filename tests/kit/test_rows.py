"""rows.h, through the manual's cross-entropy and the functions of packs. It runs on GPUS too."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from kit.running import DTYPES, matrix

# Around the lengths of a pack, a warp's packs and a block's.
WIDTHS = [1, 7, 8, 31, 32, 33, 64, 257, 515, 2049]
CURVES = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "tanh_gelu": partial(functional.gelu, approximate="tanh"),
}


def cross_entropy(runner, logits, labels):
    losses, log_sums = torch.zeros(2, len(logits))
    arguments = *matrix(logits), labels, losses, log_sums
    runner.rows("cross_entropy.cpp", "cross_entropy", *arguments, like=logits)
    return losses, log_sums


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cross_entropy_and_its_gradient_at_every_width(anywhere, dtype):
    random = torch.Generator().manual_seed(0)
    for width in WIDTHS:
        logits = (torch.randn(5, width, generator=random) * 4 - 200).to(dtype)
        labels = torch.tensor([0, width - 1, width // 2, width // 3, width - 1])
        exact, grad = logits.double().requires_grad_(), torch.randn(5, generator=random)
        wanted = functional.cross_entropy(exact, labels, reduction="none")
        wanted.backward(grad.double())

        losses, log_sums = cross_entropy(anywhere, logits, labels)
        ulp = 2**-16  # of a float near 200, as the log of each sum is
        torch.testing.assert_close(losses, wanted.float(), rtol=0, atol=ulp)

        memory = torch.full((6, width), 9, dtype=dtype)
        arguments = grad, *matrix(logits), labels, log_sums, *matrix(memory)
        anywhere.rows("cross_entropy.cpp", "cross_entropy_backward", *arguments, like=logits)
        close = {"rtol": torch.finfo(dtype).eps, "atol": 3 * ulp}
        torch.testing.assert_close(memory[:5].double(), exact.grad, **close)
        assert (memory[5] == 9).all()


def test_cross_entropy_of_masked_logits_nans_and_bad_labels(anywhere):
    logits, labels = torch.zeros(6, 41), torch.tensor([40, 0, 0, 0, -1, 41])
    logits[:2, :39] = logits[2] = -math.inf
    logits[3, 40] = math.nan
    wanted = torch.tensor([math.log(2), math.inf, *[math.nan] * 4])
    torch.testing.assert_close(cross_entropy(anywhere, logits, labels)[0], wanted, equal_nan=True)


def plain_functions(x):
    """In the order of packs.cpp, where the curves follow."""
    return {
        "copy": x,
        "columns": torch.arange(x.shape[1]).expand_as(x),
        "operators": 1 + x / 2,
        "mad": 1.5 * x,
        "where_less": x.where(x < 1, 7),
        "abs": x.abs(),
        "min": x.clamp(max=1),
        "max": x.clamp(min=1),
        **{name: getattr(x, name)() for name in ("sqrt", "exp", "log", "tanh")},
    }


def apply_functions(runner, x):
    names = [*plain_functions(x), *(name + end for name in CURVES for end in ("", " slope"))]
    out = torch.zeros(len(names), *x.shape)
    runner.rows("packs.cpp", "functions", *matrix(x), *matrix(out), len(x), like=x)
    return dict(zip(names, out, strict=True))


def assert_plain_functions_are_right(runner, x):
    found = apply_functions(runner, x)
    wanted = {name: each.float() for name, each in plain_functions(x.double()).items()}
    found = {name: found[name] for name in wanted}
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=2e-38, equal_nan=True)


def test_the_functions_of_packs_on_rows_long_enough_to_be_split(anywhere):
    width = 16384 + 19
    rows = torch.linspace(-100, 100, width), torch.linspace(-2, 2, width)
    assert_plain_functions_are_right(anywhere, torch.stack([*rows, torch.logspace(-44, 38, width)]))


def test_the_functions_of_packs_at_their_limits(anywhere):
    x = [0.0, -0.0, 1.0, 88.0, 88.72, 88.73, -87.0, -88.0, 1e-45, math.inf, -math.inf, math.nan]
    assert_plain_functions_are_right(anywhere, torch.tensor([x]))


def test_each_curve_has_its_value_and_its_slope(anywhere):
    x = torch.linspace(-30, 30, 3001)[None]
    found, exact = apply_functions(anywhere, x), x.double().requires_grad_()
    for name, function in CURVES.items():
        value = function(exact)
        (slope,) = torch.autograd.grad(value.sum(), exact)
        wanted = {name: value.float(), f"{name} slope": slope.float()}
        torch.testing.assert_close({k: found[k] for k in wanted}, wanted, rtol=1e-6, atol=3e-7)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_described_kernel_gives_the_same_in_every_form(anywhere, dtype, out_dtype):
    for width in (16, 72, 515, 2048, 4104, 8200):
        x = (torch.arange(3 * width).view(3, width) % 61 + 1).to(dtype)
        out, first, second = (
            torch.zeros(3, width, dtype=t) for t in (out_dtype, *[torch.float32] * 2)
        )
        arguments = (word for each in (x, out, first, second) for word in matrix(each))
        anywhere.rows("fast_forms.cpp", "twice", *arguments, like=x)
        wanted = [2 * x, x + x[:, :1], 2 * x]
        torch.testing.assert_close([out, first, second], wanted, rtol=0, atol=0, check_dtype=False)
