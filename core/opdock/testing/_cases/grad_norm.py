from collections.abc import Iterator
from functools import partial

import torch

from opdock import ops
from opdock.testing._cases import Case, Rivals
from opdock.testing._cases._values import CHECKED, grads_of, parameters, require_close, tensor_lists


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    for title, sizes, dtype in tensor_lists(elements):
        yield Case(title, partial(_check, dtype, device), partial(_rivals, sizes, dtype, device))


def _check(dtype: torch.dtype, device: torch.device) -> None:
    grads = grads_of(parameters([CHECKED, 7], dtype, device))
    exact = torch.cat(grads).cpu().double().norm()
    require_close("grad_norm", ops.grad_norm(grads), exact, torch.float32)


def _rivals(sizes: list[int], dtype: torch.dtype, device: torch.device) -> Rivals:
    grads = grads_of(parameters(sizes, dtype, device))
    theirs = partial(torch.nn.utils.get_total_norm, grads)
    return Rivals(partial(ops.grad_norm, grads), theirs, sum(sizes) * dtype.itemsize)
