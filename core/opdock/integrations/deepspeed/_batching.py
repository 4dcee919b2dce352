"""Most of DeepSpeed's optimizers call their kernel once for each tensor, which is slow from Python.

So while their `step` runs the calls are only noted. They are made together before it returns.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock.integrations.deepspeed._native import NativeModule
from opdock.integrations.deepspeed._stepper import Update


class Queue:
    """A call has numbers, then `width` tensors.

    `maths` makes an `Update` of the numbers. `run` takes that, and `width` lists of tensors.
    """

    def __init__(
        self, maths: Callable[..., Update], run: Callable[..., object], width: int
    ) -> None:
        self.maths, self._run, self._width = maths, run, width
        self._tensors: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)  # by their numbers
        self.is_held = False

    def add(self, call: tuple[Any, ...]) -> None:
        self._tensors[call[: -self._width]].extend(call[-self._width :])
        if not self.is_held:
            self.flush()

    def flush(self) -> None:
        queued, self._tensors = self._tensors, defaultdict(list)
        updates = [self.maths(*numbers) for numbers in queued]
        for update, tensors in zip(updates, queued.values(), strict=True):
            self._run(update, *(tensors[column :: self._width] for column in range(self._width)))


def batch_steps(optimizer_class: Any, module_attribute: str, takes_sparse: bool = False) -> None:
    # torch wraps `step` when it makes the first instance. Its hooks must stay outside ours.
    is_hooked = getattr(optimizer_class.step, "hooked", False)
    stock = optimizer_class.step.__wrapped__ if is_hooked else optimizer_class.step

    @functools.wraps(stock)
    def step(self: Any, closure: Any = None, *arguments: Any, **keywords: Any) -> Any:
        module = getattr(self, module_attribute, None)
        # With a sparse gradient, `step` reads the result of each call at once.
        if not isinstance(module, NativeModule) or (
            takes_sparse and (closure or _has_sparse_gradient(self))
        ):
            return stock(self, closure, *arguments, **keywords)
        queue = module._queue_of(self)
        queue.is_held = True
        try:
            return stock(self, closure, *arguments, **keywords)
        finally:
            queue.is_held = False
            queue.flush()

    optimizer_class.step = step
    if is_hooked:
        optimizer_class.step = torch.optim.Optimizer.profile_hook_step(step)
        optimizer_class.step.hooked = True


def _has_sparse_gradient(optimizer: torch.optim.Optimizer) -> bool:
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return any(grad is not None and grad.is_sparse for grad in grads)
