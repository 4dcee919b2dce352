from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opdock import ops
from opdock.testing._cases import Case, Rivals
from opdock.testing._cases._quantizing import GROUP, cases_of, torch_dequantize


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    return cases_of("dequantize", _rivals, device, elements)


def _rivals(x: Tensor, bits: int, symmetric: bool) -> Rivals:
    q = ops.quantize(x, bits, GROUP, symmetric=symmetric)
    return Rivals(partial(ops.dequantize, q), partial(torch_dequantize, q), x.nbytes + q.nbytes)
