from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from opdock import ops
from opdock.testing._cases import Case
from opdock.testing._cases._blocks import Form, block_cases


def _torchs(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _after_sum(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _torchs(total, weight), total


FORMS = (
    Form("", ops.rms_norm, _torchs, lambda draw, m, n: ((draw(m, n), draw(n)), ())),
    Form(
        "residual",
        lambda x, residual, weight: ops.rms_norm(x, weight, residual=residual),
        _after_sum,
        lambda draw, m, n: ((draw(m, n), draw(m, n), draw(n)), ()),
    ),
)


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return block_cases("rms_norm", FORMS, device, elements)
