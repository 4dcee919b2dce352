from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdock.ops._builtin.adagrad import OP, AdagradOptions, adagrad_options
from opdock.ops._multi_tensor import _step
from opdock.optim._group import new_state
from opdock.optim._optimizer import MultiTensorOptimizer


class Adagrad(MultiTensorOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with Adam's max_grad_norm, state_dtype and stochastic_rounding."""

    _op = OP

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
            "max_grad_norm": max_grad_norm,
            "state_dtype": state_dtype,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """State is made at once: `share_memory` and distributed checkpoints expect all or none."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for param in group["params"]:
            held = self.state[param]
            held.update(new_state(param, self._first_state(group), group, held))

    def _first_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"sum": float(group["initial_accumulator_value"])}

    def _takes_sparse(self, group: Mapping[str, Any]) -> bool:
        return not group["weight_decay"]

    def _options(self, group: Mapping[str, Any]) -> AdagradOptions:
        _step.number("initial_accumulator_value", group["initial_accumulator_value"])
        return adagrad_options(group["lr"], group["lr_decay"], group["eps"], group["weight_decay"])
