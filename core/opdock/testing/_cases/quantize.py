from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opdock import ops
from opdock.testing._cases import Case, Rivals
from opdock.testing._cases._quantizing import GROUP, cases_of, torch_quantize


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return cases_of("quantize", _rivals, device, elements)


def _rivals(x: Tensor, bits: int, symmetric: bool) -> Rivals:
    ours = partial(ops.quantize, x, bits, GROUP, symmetric=symmetric)
    return Rivals(ours, partial(torch_quantize, x, bits, symmetric), x.nbytes + ours().nbytes)
