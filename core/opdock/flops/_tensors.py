"""Finds the tensors of a call, and asks what kind they are."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn


def tensors_in(value: object) -> Iterator[Tensor]:
    """Look inside sequences, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(type(value)):
        fields = dataclasses.fields(value)  # type: ignore[arg-type]
        yield from tensors_in([getattr(value, field.name, None) for field in fields])


def like_input(model: nn.Module) -> Tensor:
    """A tensor with the dtype and the device that the model's input most likely needs."""
    parameters = list(model.parameters())
    floats = (parameter for parameter in parameters if parameter.is_floating_point())
    return next(floats, torch.empty(0, device=parameters[0].device if parameters else None))


def like_most_weights(model: nn.Module) -> Tensor:
    """A tensor with the dtype and the device of the products, which small fp32 norms do not set."""
    floats = (parameter for parameter in model.parameters() if parameter.is_floating_point())
    return max(floats, key=Tensor.numel, default=like_input(model))


def is_sparse(tensor: Tensor) -> bool:
    return "sparse" in str(tensor.layout)


def is_dense(tensor: Tensor) -> bool:
    return not (tensor.is_nested or is_sparse(tensor))


def elements(tensor: Tensor) -> int:
    """How many values the tensor stores."""
    if tensor.layout == torch.sparse_coo:
        return tensor._values().numel()
    return tensor.values().numel() if is_sparse(tensor) else tensor.numel()


def storage_key(tensor: Tensor) -> int:
    """A key that a tensor shares with its views."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)
