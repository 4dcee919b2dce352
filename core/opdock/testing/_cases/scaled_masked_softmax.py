from collections.abc import Iterator

import torch
from torch import Tensor

from opdock import ops
from opdock.testing._cases import Case
from opdock.testing._cases._blocks import Draw, Form, block_cases

_SCALE = 0.125


def _torchs(x: Tensor, mask: Tensor) -> Tensor:
    return (x * _SCALE).masked_fill_(mask, -torch.inf).softmax(-1)


def _padded(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    """Two sequences of four heads, with a sixth of their keys left out."""
    return [draw(2, 4, rows // 8, width)], [draw(2, 1, 1, width) > 1]


def _causal(draw: Draw, rows: int, width: int) -> tuple[list[Tensor], list[Tensor]]:
    queries = min(rows, width)
    x = draw(rows // queries, queries, width)
    return [x], [x.new_ones((queries, width), dtype=torch.bool).triu(width - queries + 1)]


FORMS = (
    Form("", lambda x, mask: ops.scaled_masked_softmax(x, mask, _SCALE), _torchs, _padded),
    Form(
        "causal",
        lambda x, _: ops.scaled_masked_softmax(x, scale=_SCALE, causal=True),
        _torchs,
        _causal,
    ),
)


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return block_cases("scaled_masked_softmax", FORMS, device, elements)
