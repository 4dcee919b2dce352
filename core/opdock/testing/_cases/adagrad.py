from functools import partial

import torch
from torch import Tensor

from opdock import optim
from opdock.testing._cases._optimizers import Contest


def _fastest(params: list[Tensor]) -> torch.optim.Optimizer:
    """Only some releases of torch fuse it on a GPU."""
    is_fused = params[0].is_cpu or (
        params[0].is_cuda
        and torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adagrad_", "CUDA")
    )
    return torch.optim.Adagrad(params, fused=is_fused or None)


cases = Contest(
    "adagrad",
    optim.Adagrad,
    exact=partial(torch.optim.Adagrad, foreach=False),
    fastest=_fastest,
    passes=5,
    options={"lr": 0.25, "eps": 0.1, "weight_decay": 0.5, "initial_accumulator_value": 0.5},
).cases
