import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdock.ops._builtin.lamb import OP, LambOptions, lamb_options, step_with_trust
from opdock.ops._multi_tensor._batch import Work
from opdock.ops._multi_tensor._table import StepOptions
from opdock.optim._optimizer import MultiTensorOptimizer


class Lamb(MultiTensorOptimizer):
    """Lamb (You et al., 2020): AdamW's direction, scaled to the size of each parameter.

    Args:
        trust_limits: the least and the most that the ratio of the parameter's norm to its
            direction's may be. `(1, 1)` gives AdamW, which is usual for biases and norms.
        bias_correction: correct both moments, as Adam does.
        eps_inside_sqrt: add `eps` before the root is taken.

    Each other keyword-only option means what it does in `opdock.optim.Adam`.
    """

    _op = OP
    _needs_whole_tensors = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        trust_limits: tuple[float, float] = (0.0, math.inf),
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        maximize: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "trust_limits": trust_limits,
            "bias_correction": bias_correction,
            "eps_inside_sqrt": eps_inside_sqrt,
            "maximize": maximize,
            "fused": fused,
            "max_grad_norm": max_grad_norm,
            "state_dtype": state_dtype,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def _options(self, group: Mapping[str, Any]) -> LambOptions:
        names = ("lr", "betas", "eps", "weight_decay", "bias_correction", "eps_inside_sqrt")
        return lamb_options(*(group[name] for name in (*names, "trust_limits")))

    def _run(self, work: Work, step: StepOptions, options: Any) -> None:
        step_with_trust(work, step, options)
