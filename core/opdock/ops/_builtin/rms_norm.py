"""The `rms_norm` op."""

from typing import Any, overload

from torch import Tensor
from torch.nn import functional

from opdock.ops._builtin import _checks
from opdock.ops._builtin._norm import norm
from opdock.ops._dispatch import register
from opdock.ops._examples import Form

__all__ = ["rms_norm"]


@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: None = None
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Any:
    """Return `x / sqrt(mean(x**2) + eps) * weight`, over the last dimension.

    With a `residual`, normalise `x + residual`, and return the result and that sum.
    """
    eps = eps if type(eps) is float else _checks.number(eps, "eps", least=0.0)
    results = _run(x, weight, None, residual, eps)
    return results[0] if residual is None else (results[0], results[1])


def _torchs(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _after_sum(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _torchs(total, weight), total


_FORMS = (
    Form("", rms_norm, _torchs, lambda draw, m, n: ((draw(m, n), draw(n)), ())),
    Form(
        "residual",
        lambda x, residual, weight: rms_norm(x, weight, residual=residual),
        _after_sum,
        lambda draw, m, n: ((draw(m, n), draw(m, n), draw(n)), ()),
        reads=5,
        writes=3,
    ),
)


# Its operations: square, sum, divide, scale.
OP = norm("rms_norm", centres=False, operations=4, function=rms_norm, examples=_FORMS)
_run = register(OP).run
