"""Tells Trainer which optimizer to make. Trainer still forms the decay groups itself.

`optimizer_cls_and_kwargs` would not do: Trainer passes it no learning rate, and a rate put there
would miss the new arguments of each trial in a hyperparameter search.
"""

import inspect
from typing import Any

import torch
from transformers import Trainer

from opdock import optim
from opdock._log import warn
from opdock.errors import OpdockError
from opdock.nn._quantized_layers import QuantizedLayer
from opdock.optim._optimizer import MultiTensorOptimizer

#: By the value of `optim` in TrainingArguments: our class, which takes the arguments of torch's.
_EQUIVALENTS = {"adamw_torch": "AdamW", "adamw_torch_fused": "AdamW", "adagrad": "Adagrad"}
_WITH_8_BITS = ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit")
_SET_BY_TRAINER = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be an instance of transformers.Trainer, not {trainer!r}")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise OpdockError(
            "this Trainer already has an optimizer.",
            fix="call install before train, and give Trainer neither optimizers= nor "
            "optimizer_cls_and_kwargs=",
        )
    is_quantized = any(isinstance(each, QuantizedLayer) for each in trainer.model.modules())
    if is_quantized and not any(
        p.requires_grad and p.dim() > 1 for p in trainer.model.parameters()
    ):
        warn("quantized weights never train, and this model has no other matrix; add LoRA adapters")


class OptimizerFactory:
    """Stands in for one trainer's `get_optimizer_cls_and_kwargs`."""

    def __init__(self, trainer: Any, optimizer: Any, options: dict[str, Any]) -> None:
        is_ours = isinstance(optimizer, type) and issubclass(optimizer, MultiTensorOptimizer)
        if not (optimizer is None or is_ours):
            raise TypeError(f"optimizer must be a class from opdock.optim, not {optimizer!r}")
        for name, argument in _SET_BY_TRAINER.items():
            if name in options:
                raise ValueError(f"{name} is Trainer's to set; use TrainingArguments({argument}=)")
        self._optimizer, self._options = optimizer, options
        chosen, arguments = self(trainer.args)
        chosen([torch.empty(0, device="cpu")], **arguments)  # so that a bad option fails now

    def __call__(self, args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        chosen, extra = (self._optimizer, {}) if self._optimizer else _equivalent_optimizer(args)
        arguments = {"lr": args.learning_rate, **extra}
        if {"betas", "eps"} <= inspect.signature(chosen).parameters.keys():  # Adam's family
            arguments.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
        return chosen, arguments | self._options


def _equivalent_optimizer(args: Any) -> tuple[Any, dict[str, Any]]:
    name = getattr(args.optim, "value", args.optim)
    if name in _WITH_8_BITS:
        if args.optim_args:  # they are another package's
            raise OpdockError(
                f"optim_args has no meaning for opdock's form of {name}.",
                fix="leave it out, and give install the options, such as stochastic_rounding=True",
            )
        return optim.AdamW, {"state_bits": 8}
    if name not in _EQUIVALENTS:
        raise OpdockError(
            f"opdock has no optimizer that matches optim={name!r}.",
            fix=f"set optim to one of {', '.join(_EQUIVALENTS)}, adamw_8bit, or name a class: "
            "install(trainer, opdock.optim.AdamW)",
        )
    return getattr(optim, _EQUIVALENTS[name]), Trainer.get_optimizer_cls_and_kwargs(args)[1]
