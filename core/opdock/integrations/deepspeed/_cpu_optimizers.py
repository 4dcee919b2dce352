"""DeepSpeed's `cpu_adam`, `cpu_adagrad` and `cpu_lion` modules, on our ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock import ops
from opdock.errors import OpdockError
from opdock.integrations.deepspeed import _maths
from opdock.integrations.deepspeed._batching import Queue
from opdock.integrations.deepspeed._native import NativeModule
from opdock.integrations.deepspeed._rollback import undo_adam
from opdock.integrations.deepspeed._stepper import Stepper


class CpuModule(NativeModule):
    """DeepSpeed knows each of its optimizers by a number."""

    _op: str
    _state_names: tuple[str, ...]

    def __init__(self, load_stock: Callable[[], Any]) -> None:
        super().__init__(load_stock)
        self._queues = _Queues()
        ops.load(self._op)  # DeepSpeed too builds now, and not in the first step

    def _queue_of(self, optimizer: Any) -> Queue:
        return self._queues[optimizer.opt_id]

    def _create(self, optimizer_id: int, maths: Callable[..., Any]) -> int:
        stepper = Stepper(self._op, *self._state_names)
        self._queues[optimizer_id] = Queue(maths, stepper.run, 2 + len(self._state_names))
        return 0

    def _destroy(self, optimizer_id: int) -> int:
        self._queues.pop(optimizer_id, None)
        return 0

    def _update(self, optimizer_id: int, *arguments: Any) -> int:
        """The arguments are the step's numbers, then the parameter, its gradient and its state."""
        self._queues[optimizer_id].add(arguments)
        return 0


class _Queues(dict[int, Queue]):
    def __missing__(self, optimizer_id: int) -> Queue:
        raise OpdockError(
            f"DeepSpeed's CPU optimizer {optimizer_id} was destroyed, or never created.",
            fix="call the module's create function with this number first",
        )


class CpuAdam(CpuModule):
    _op, _state_names = "adam", ("exp_avg", "exp_avg_sq")

    def __init__(self, load_stock: Callable[[], Any]) -> None:
        super().__init__(load_stock)
        self._created: dict[int, tuple[Any, ...]] = {}
        self._known_to_stock: set[int] = set()

    def create_adam(self, optimizer_id: int, *settings: Any) -> int:
        _lr, _beta1, _beta2, _eps, _decay, adamw_mode, _should_log = settings
        self._created[optimizer_id] = settings
        self._known_to_stock.discard(optimizer_id)
        return self._create(optimizer_id, lambda *numbers: _maths.adam(adamw_mode, *numbers))

    def destroy_adam(self, optimizer_id: int) -> int:
        self._created.pop(optimizer_id, None)
        if optimizer_id in self._known_to_stock:
            self._known_to_stock.remove(optimizer_id)
            self._load_stock().destroy_adam(optimizer_id)
        return self._destroy(optimizer_id)

    adam_update = CpuModule._update

    def adam_update_scaled(self, optimizer_id: int, *arguments: Any) -> int:
        *numbers, param, grad, exp_avg, exp_avg_sq, grad_scale = arguments
        return self._update(optimizer_id, *numbers, grad_scale, param, grad, exp_avg, exp_avg_sq)

    def adam_update_scaled_copy(self, optimizer_id: int, *arguments: Any) -> int:
        *rest, copy = arguments
        param: Tensor = rest[-5]
        if copy.dtype != torch.bfloat16 or copy.numel() != param.numel():
            raise ValueError(
                f"the copy must be {param.numel()} bfloat16 elements, "
                f"not {copy.numel()} of {copy.dtype}"
            )
        self.adam_update_scaled(optimizer_id, *rest)
        self._queues[optimizer_id].flush()
        copy.copy_(param.reshape(copy.shape))
        return 0

    def adam_rollback(self, optimizer_id: int, *arguments: Any) -> int:
        undo_adam(self._queues[optimizer_id].maths(*arguments[:-4]), *arguments[-4:])
        return 0

    def adam_copy_supported(self) -> bool:
        return True

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        return 1  # our kernel rounds every element alike, wherever a piece begins

    def _stock(self) -> Any:
        """ZenFlow's functions look an optimizer up by its number, in DeepSpeed's own module."""
        stock = self._load_stock()
        for optimizer_id in self._created.keys() - self._known_to_stock:
            stock.create_adam(optimizer_id, *self._created[optimizer_id])
            self._known_to_stock.add(optimizer_id)
        return stock


class CpuAdagrad(CpuModule):
    _op, _state_names = "adagrad", ("exp_avg_sq",)
    adagrad_update, destroy_adagrad = CpuModule._update, CpuModule._destroy

    def create_adagrad(self, optimizer_id: int, *settings: Any) -> int:
        return self._create(optimizer_id, _maths.adagrad)


class CpuLion(CpuModule):
    _op, _state_names = "lion", ("exp_avg",)
    lion_update, destroy_lion = CpuModule._update, CpuModule._destroy

    def create_lion(self, optimizer_id: int, *settings: Any) -> int:
        return self._create(optimizer_id, _maths.lion)
