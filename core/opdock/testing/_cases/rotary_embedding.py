from collections.abc import Iterator

import torch
from torch import Tensor

from opdock import ops
from opdock.testing._cases import Case
from opdock.testing._cases._blocks import Draw, Form, block_cases

_HEAD = 128


def _in_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def _interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def _arguments(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    """Heads come before positions, as a transposed view, which is how attention has them."""
    angles = draw(rows, _HEAD // 2)
    return [draw(1, rows, width // _HEAD, _HEAD).transpose(1, 2)], [angles.cos(), angles.sin()]


FORMS = (
    Form("", ops.rotary_embedding, _in_halves, _arguments),
    Form(
        "interleaved",
        lambda x, cos, sin: ops.rotary_embedding(x, cos, sin, interleaved=True),
        _interleaved,
        _arguments,
    ),
)


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return block_cases("rotary_embedding", FORMS, device, elements)
