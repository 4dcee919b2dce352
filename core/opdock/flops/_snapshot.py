"""Saves a model, its inputs and the random generators, and restores them after profiling.

Buffers are copied at once, since a native kernel may write to one unseen. Any other tensor is
copied only when an op is about to write to it, so that the weights are not held twice.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opdock._torch_state import RandomState, started_modules
from opdock.flops._tensors import is_dense, storage_key, tensors_in


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._data = tensor.data  # writing through this leaves autograd's version alone
        self._form = _form(tensor)
        self._requires_grad = tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        self._values: Tensor | None = None

    def copy_values(self) -> None:
        if self._values is None and not self.tensor.is_meta:
            self._values = _unexpanded(self._data).clone()

    def restore(self) -> None:
        tensor = self.tensor
        if _form(tensor) != self._form:
            tensor.data = self._data
        if self._values is not None and not _same(_unexpanded(self._data), self._values):
            with torch.inference_mode(self._data.is_inference()):
                _unexpanded(self._data).copy_(self._values)
        if tensor.is_leaf and tensor.requires_grad != self._requires_grad:
            tensor.requires_grad = self._requires_grad
        if tensor.is_leaf and tensor.grad is not self.grad:
            tensor.grad = self.grad


def _form(tensor: Tensor) -> tuple[object, ...]:
    layout = (tensor.shape, tensor.stride()) if _is_plain(tensor) else ()
    return storage_key(tensor), tensor.dtype, *layout


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and is_dense(tensor)


def _unexpanded(tensor: Tensor) -> Tensor:
    """A view without the expanded dimensions, since torch refuses to write through those."""
    for dim, stride in enumerate(tensor.stride() if _is_plain(tensor) else ()):
        if stride == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _same(a: Tensor, b: Tensor) -> bool:
    """Compare bits where we can: memory that was not changed may be read-only, and hold NaN."""
    if type(a) is not Tensor or not _is_plain(a):
        return False
    if not a.is_floating_point():
        return torch.equal(a, b)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.resolve_neg().view(bits), b.view(bits))


def _restore_items(container: Any, items: Any) -> None:
    """Touch the container only if it changed, since torch.compile may have guards on it."""
    now = _items(container)
    if len(now) == len(items) and all(a is b for a, b in zip(now, items, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class Snapshot:
    def __init__(self, model: nn.Module, inputs: object) -> None:
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        self._tensors: defaultdict[int, list[_SavedTensor]] = defaultdict(list)
        buffers = list(model.buffers())
        # A scripted module shows its tensors only through these two.
        self._remember((*model.parameters(), *buffers, model, inputs, *tensors_in(inputs)))
        self.before_write(buffers)
        devices = {saved.tensor.device for group in self._tensors.values() for saved in group}
        self.uses_meta = any(device.type == "meta" for device in devices)
        for name, module in started_modules().items():  # a function may hold tensors we cannot see
            devices.add(torch.device(name, module.current_device()))
        self.accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self._undo.append(RandomState(self.accelerators).restore)

    def before_write(self, tensors: object) -> None:
        for tensor in tensors_in(tensors):
            for saved in self._tensors.get(storage_key(tensor), ()):
                saved.copy_values()

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        torch.clear_autocast_cache()  # it may hold casts of weights that have just been put back

    def _remember(self, start: object) -> None:
        pending = [start]
        while pending:
            value = pending.pop()
            if not isinstance(value, _REMEMBERED) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value  # held, so that its id is not reused
            if isinstance(value, dict | list | set | deque):
                items = _items(value)
                self._undo.append(partial(_restore_items, value, items))
                pending += items
            elif isinstance(value, tuple):
                pending += value
            elif isinstance(value, nn.Module):
                pending.append(vars(value))
            elif isinstance(value, Tensor):
                saved = _SavedTensor(value)
                self._tensors[storage_key(value)].append(saved)
                self._undo.append(saved.restore)
                pending.append(saved.grad)
            else:
                self._undo.append(partial(value.set_state, value.get_state()))


_REMEMBERED = (dict, list, set, deque, tuple, nn.Module, Tensor, torch.Generator)
