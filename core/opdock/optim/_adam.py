from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opdock.ops._builtin import adam_8bit
from opdock.ops._builtin.adam import OP, AdamOptions, adam_options
from opdock.optim import _coded_state
from opdock.optim._optimizer import MultiTensorOptimizer


class Adam(MultiTensorOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with more options.

    Args:
        max_grad_norm: clip inside the step, by the norm of all gradients. The gradients stay as
            they are, and `grad_norm` holds the norm.
        state_dtype: the dtype of the moments; by default, each parameter's own.
        stochastic_rounding: round 16-bit parameters and moments up or down at random, so that
            small updates count on average.
        state_bits: 8 keeps the moments of tensors of 4096 elements or more in about a byte an
            element each, and the rest in fp32. 32 keeps all in fp32.
        offload: for parameters on a device, keep the state and fp32 master weights in pinned host
            memory, and step them there.

    `foreach` and `capturable` change nothing. `fused` only lets GradScaler unscale inside the step.
    """

    _op = OP
    _coded_op = adam_8bit.OP
    _can_offload = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        state_bits: int | None = None,
        offload: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "max_grad_norm": max_grad_norm,
            "state_dtype": state_dtype,
            "stochastic_rounding": stochastic_rounding,
            "state_bits": state_bits,
            "offload": offload,
        }
        super().__init__(params, defaults)

    def _first_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return dict.fromkeys(names[: 3 if group["amsgrad"] else 2], 0.0)

    def _options(self, group: Mapping[str, Any]) -> AdamOptions:
        _coded_state.check_options(group)
        names = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad")
        return adam_options(*(group[name] for name in names))


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the further options of `opdock.optim.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        state_bits: int | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            state_dtype=state_dtype,
            stochastic_rounding=stochastic_rounding,
            state_bits=state_bits,
            offload=offload,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in torch: Adam's checkpoint does not make this Adam
            group["decoupled_weight_decay"] = True
