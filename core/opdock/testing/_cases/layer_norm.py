from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from opdock import ops
from opdock.testing._cases import Case
from opdock.testing._cases._blocks import Form, block_cases


def _torchs(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _after_sum(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _torchs(total, weight, bias), total


FORMS = (
    Form("", ops.layer_norm, _torchs, lambda draw, m, n: ((draw(m, n), draw(n), draw(n)), ())),
    Form(
        "residual",
        lambda x, residual, weight, bias: ops.layer_norm(x, weight, bias, residual=residual),
        _after_sum,
        lambda draw, m, n: ((draw(m, n), draw(m, n), draw(n), draw(n)), ()),
    ),
)


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return block_cases("layer_norm", FORMS, device, elements)
