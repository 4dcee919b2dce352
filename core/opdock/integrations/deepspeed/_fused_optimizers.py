"""DeepSpeed's `fused_adam`, `fused_lion` and `fused_lamb` modules, on our ops.

As in DeepSpeed's kernels, the overflow flag is never read. `chunk_size` is ignored.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.integrations.deepspeed import _maths
from opdock.integrations.deepspeed._batching import Queue
from opdock.integrations.deepspeed._native import NativeModule
from opdock.integrations.deepspeed._stepper import LambStepper, Stepper, Update


class FusedAdam(NativeModule):
    def __init__(self, load_stock: Callable[[], Any]) -> None:
        super().__init__(load_stock)
        self._stepper = Stepper("adam", "exp_avg", "exp_avg_sq")

    def multi_tensor_adam(
        self,
        chunk_size: int,
        noop_flag: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        step: int,
        mode: int,
        bias_correction: int,
        decay: float,
    ) -> None:
        update = _maths.adam(mode == 1, step, lr, beta1, beta2, eps, decay, bias_correction == 1)
        grads, params, *states = map(list, tensor_lists)
        self._stepper.run(update, params, grads, *states)


class FusedLion(NativeModule):
    def __init__(self, load_stock: Callable[[], Any]) -> None:
        super().__init__(load_stock)
        self._stepper = Stepper("lion", "exp_avg")

    def multi_tensor_lion(
        self,
        chunk_size: int,
        noop_flag: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        lr: float,
        beta1: float,
        beta2: float,
        step: int,
        decay: float,
    ) -> None:
        grads, params, *states = map(list, tensor_lists)
        self._stepper.run(_maths.lion(step, lr, beta1, beta2, decay), params, grads, *states)


class FusedLamb(NativeModule):
    def __init__(self, load_stock: Callable[[], Any]) -> None:
        super().__init__(load_stock)
        self._stepper = LambStepper("lamb", "exp_avg", "exp_avg_sq")
        self._per_thread = threading.local()

    def _queue_of(self, optimizer: object = None) -> Queue:
        """`lamb` is not told its optimizer, so each thread has one queue."""
        if not hasattr(self._per_thread, "queue"):
            self._per_thread.queue = Queue(_maths.lamb, self._run, 6)
        queue: Queue = self._per_thread.queue
        return queue

    def lamb(
        self,
        param: Tensor,
        copy: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad: Tensor,
        *numbers: Any,
    ) -> Tensor:
        """Update one parameter, and return a tensor for its trust ratio."""
        if copy.numel() not in (0, param.numel()):
            raise ValueError(
                f"an output parameter must have 0 or {param.numel()} elements, not {copy.numel()}"
            )
        ratio = torch.empty(1, dtype=torch.float32, device=param.device)
        self._queue_of().add((*numbers, ratio, copy, param, grad, exp_avg, exp_avg_sq))
        return ratio

    def _run(self, update: Update, ratios: list[Tensor], copies: list[Tensor], *rest: Any) -> None:
        torch._foreach_copy_(ratios, self._stepper.run(update, *rest).split(1))
        for copy, param in zip(copies, rest[0], strict=True):
            if copy.numel():
                copy.data.copy_(param.reshape(copy.shape))
