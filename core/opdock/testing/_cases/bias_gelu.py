from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from opdock import ops
from opdock.testing._cases import Case
from opdock.testing._cases._blocks import Draw, Form, block_cases


def _arguments(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    return [draw(rows, width), draw(width)], []


FORMS = (
    Form("", ops.bias_gelu, lambda x, bias: functional.gelu(x + bias), _arguments),
    Form(
        "tanh",
        lambda x, bias: ops.bias_gelu(x, bias, approximate="tanh"),
        lambda x, bias: functional.gelu(x + bias, approximate="tanh"),
        _arguments,
    ),
)


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return block_cases("bias_gelu", FORMS, device, elements)
