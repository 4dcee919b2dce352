"""Hugging Face's Trainer on opdock's optimizers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opdock._extras import require

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from transformers import Trainer

__all__ = ["install"]


def install(trainer: Trainer, optimizer: type[Optimizer] | None = None, **options: Any) -> None:
    """Make `trainer` train with an optimizer of opdock's, which also clips inside its step.

    The learning rate, the weight decay and its groups, and `max_grad_norm` stay those of the
    trainer's `TrainingArguments`.

    Args:
        trainer: a `transformers.Trainer`, or any subclass, that has not trained yet.
        optimizer: a class from `opdock.optim`; by default, our form of the one that `optim` names.
        options: more arguments for that class, such as `stochastic_rounding=True`.
    """
    require("opdock.integrations.transformers", "transformers", "accelerate")
    from opdock.integrations.transformers import _clipping, _optimizer_factory

    _optimizer_factory.check_trainer(trainer)
    trainer.get_optimizer_cls_and_kwargs = _optimizer_factory.OptimizerFactory(
        trainer, optimizer, options
    )
    _clipping.attach(trainer)
