"""The swap for a whole language model, which has its head defer the logits in training."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch.nn import Module

from opdock import _signals
from opdock.nn._optimize import _deferred
from opdock.nn._optimize._layers import layout_of
from opdock.nn._optimize._swap import NOTHING, Finding, Swap

_LABELS = ("labels", "targets")


class Loss(Swap):
    def __init__(self, name: str, place: int) -> None:
        self._name, self._place = name, place
        self.forms = {"loss": "ops.linear_cross_entropy, for a plain cross_entropy in training"}

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self._place] if len(args) > self._place else kwargs.get(self._name)
        if labels is None or not (module.training and torch.is_grad_enabled()):
            return NotImplemented
        with _deferred.wanted():
            return type(module).forward(module, *args, **kwargs)


def head_of(module: Module) -> Module | None:
    """The layer that makes its logits, by Hugging Face's conventions."""
    head = None
    if hasattr(type(module), "get_output_embeddings"):
        try:
            head = module.get_output_embeddings()  # type: ignore[operator]
        except (AttributeError, NotImplementedError) as error:  # a model with no head
            _signals.reraise_if_from_handler(error)
    return head if isinstance(head, Module) else module._modules.get("lm_head")


def find_loss(module: Module, parts: Collection[str]) -> Finding:
    if "loss" not in parts or (head := head_of(module)) is None:
        return NOTHING
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    name = next((each for each in _LABELS if each in names), None)
    if name is None:
        return None, {"loss": "its forward takes no labels; call ops.linear_cross_entropy yourself"}
    if layout_of(head) is None:
        return None, {"loss": f"its head, a {type(head).__name__}, is not a plain linear layer"}
    return Loss(name, names.index(name)), {}
