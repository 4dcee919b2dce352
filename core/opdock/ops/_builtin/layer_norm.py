"""The `layer_norm` op."""

from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import functional

from opdock.ops._builtin import _checks
from opdock.ops._builtin._blocks import Maybe, result, widened
from opdock.ops._builtin._norm import norm
from opdock.ops._dispatch import register
from opdock.ops._examples import Form

__all__ = ["layer_norm"]


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: None = None,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """Return `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last dimension.

    With a `residual`, normalise `x + residual`, and return the result and that sum.
    """
    eps = eps if type(eps) is float else _checks.number(eps, "eps", least=0.0)
    results = _run(x, weight, bias, residual, eps)
    return results[0] if residual is None else (results[0], results[1])


def _in_torch(x: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, eps: float) -> list[Tensor]:
    total = inner = x if residual is None else (x + residual).contiguous()
    dtype = total.dtype
    if (weight is not None and weight.dtype != dtype) or (bias is not None and bias.dtype != dtype):
        inner = widened(total)
        weight, bias = (None if each is None else each.to(inner.dtype) for each in (weight, bias))
    out = result(torch.layer_norm(inner, (x.size(-1),), weight, bias, eps), x.dtype)
    return [out] if residual is None else [out, total]


def _torchs(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _after_sum(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _torchs(total, weight, bias), total


_FORMS = (
    Form("", layer_norm, _torchs, lambda draw, m, n: ((draw(m, n), draw(n), draw(n)), ())),
    Form(
        "residual",
        lambda x, residual, weight, bias: layer_norm(x, weight, bias, residual=residual),
        _after_sum,
        lambda draw, m, n: ((draw(m, n), draw(m, n), draw(n), draw(n)), ()),
        reads=5,
        writes=3,
    ),
)


OP = norm(
    "layer_norm",
    centres=True,
    operations=7,  # mean, centre, square, sum, divide, scale, shift
    function=layer_norm,
    examples=_FORMS,
    small=1 << 20,
    in_torch=_in_torch,
)
_run = register(OP).run
