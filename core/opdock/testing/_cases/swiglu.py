from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from opdock import ops
from opdock.testing._cases import Case
from opdock.testing._cases._blocks import Form, block_cases


def _torchs(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


FORMS = (
    Form("", ops.swiglu, _torchs, lambda draw, m, n: ((draw(m, n), draw(m, n)), ())),
    Form(
        "halves",
        ops.swiglu,
        lambda both: _torchs(*both.chunk(2, -1)),
        lambda draw, m, n: ((draw(m, 2 * n),), ()),
    ),
)


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return block_cases("swiglu", FORMS, device, elements)
