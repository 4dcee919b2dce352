from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdock.ops._builtin.lion import OP, LionOptions, lion_options
from opdock.optim._optimizer import MultiTensorOptimizer


class Lion(MultiTensorOptimizer):
    """Lion (Chen et al., 2023): each element moves by `lr`, against the sign of its momentum.

    Decay is decoupled. Each keyword-only option means what it does in `opdock.optim.Adam`.
    """

    _op = OP
    _maths_counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "fused": fused,
            "max_grad_norm": max_grad_norm,
            "state_dtype": state_dtype,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg": 0.0}

    def _options(self, group: Mapping[str, Any]) -> LionOptions:
        return lion_options(group["lr"], group["betas"], group["weight_decay"])
