"""`save_quantized` and `load_quantized`. Neither unpacks a weight."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from opdock._extras import require
from opdock._torch_state import isolated_torch_state
from opdock.errors import OpdockError
from opdock.integrations._safetensors import _file, _generation_config
from opdock.integrations._safetensors._slots import Slot, identity_of, misfits, slots_of
from opdock.io._checks import FilePath, checked_path
from opdock.nn._optimize._forward import uninstall
from opdock.nn._packed_weight import PackedWeight
from opdock.nn._quantized_layers import pack_layer
from opdock.ops import _tensors
from opdock.ops._quantized import Quantized

M = TypeVar("M", bound=Module)

_MOST_MISFITS = 5


def save_quantized(model: Module, path: FilePath) -> None:
    """Write all of a quantized model's tensors to one safetensors file, atomically."""
    slots, name = slots_of(model), checked_path(path)
    require("opdock.save_quantized", "safetensors", "numpy")
    _check_whole(model, slots)
    entries: dict[str, dict[str, Any]] = {}
    tensors: dict[str, Tensor] = {}
    first_of: dict[int, str] = {}
    with isolated_torch_state():
        for key, slot in slots.items():
            first, layer = first_of.setdefault(slot.tie, key), slot.module
            entries[key] = {
                "key": first,
                "shape": list(slot.tensor.shape),
                "state": slot.is_state,
                "quantized": slot.is_quantized,
                "transposed": slot.is_quantized and layer._is_transposed,
            }
            if first == key and slot.is_quantized:
                tensors |= layer.quantized.to_tensors(f"{key}.")  # type: ignore[union-attr, operator]
            elif first == key:
                tensors[key] = slot.tensor
        tensors = _on_the_host(tensors)
        manifest: dict[str, Any] = {"config": identity_of(model), "entries": entries}
        manifest["generation_config"] = _generation_config.to_save(model)
        _file.write(name, tensors, manifest)


def load_quantized(model: M, path: FilePath, *, device: torch.device | str | None = None) -> M:
    """Give a model the tensors that `save_quantized` wrote, with their dtypes, in place.

    The model may be on the meta device, and need not be quantized. It is changed only once the
    whole file has been read and checked.

    Args:
        device: by default each tensor goes where the one that it replaces is, and in place of a
            meta tensor to torch's default device.
    """
    slots, name = slots_of(model), checked_path(path)
    require("opdock.load_quantized", "safetensors", "numpy")
    default = torch.get_default_device()
    default = torch.device("cpu") if default.type == "meta" else default
    values: dict[str, Any] = {}
    with isolated_torch_state(), _file.opened(name) as file:
        if found := list(misfits(model, slots, file.manifest)):
            raise _for_another_model(name, found)
        entries = {key: each for key, each in file.manifest["entries"].items() if key in slots}
        for key, entry in entries.items():
            if entry["key"] not in values:
                old = slots[key].tensor
                place = device if device is not None else default if old.is_meta else old.device
                values[entry["key"]] = _read(file, entry, place, old)
    _generation_config.restore(model, file.manifest.get("generation_config"))
    for key, entry in entries.items():
        (module, attribute, _), value = slots[key], values[entry["key"]]
        if entry["quantized"]:
            uninstall(module)
            pack_layer(module, value, value.dtype, entry["transposed"])
        else:
            setattr(module, attribute, value)
    return model


def _check_whole(model: Module, slots: Mapping[str, Slot]) -> None:
    """Raise unless the file would hold all of the model."""
    if not any(slot.is_quantized for slot in slots.values()):
        raise ValueError("the model has no quantized layer; call quantize_weights first")
    for key, slot in slots.items():
        tensor = slot.tensor
        if is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{key} has no values, so the model cannot be saved; load it first")
        if not (slot.is_quantized or (_tensors.is_plain(tensor) and _tensors.is_strided(tensor))):
            raise TypeError(f"{key} is not a plain dense tensor; use torch.save for this model")
    for name, module in model.named_modules():
        if type(module).get_extra_state is not Module.get_extra_state:
            raise TypeError(f"{name or 'the model'} has extra state; use torch.save for this model")


def _on_the_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap."""
    found, storages = {}, set()
    for key, tensor in tensors.items():
        found[key] = tensor.detach().cpu().contiguous()
        if (storage := found[key].untyped_storage().data_ptr()) in storages:
            found[key] = found[key].clone()
        else:
            storages.add(storage)
    return found


def _read(file: _file.Reader, entry: Mapping[str, Any], device: Any, old: Tensor) -> Any:
    """Copied even on the CPU, into memory that torch has aligned and may resize."""
    key = entry["key"]
    if entry["quantized"]:
        keys = (f"{key}.{part}" for part in ("header", "codes", "scales", "offsets"))
        stored = {each: file.tensor(each) for each in keys if file.has(each)}
        quantized = Quantized.from_tensors(stored, f"{key}.")
        parts: dict[str, Any] = quantized._parts()
        parts = {name: part.to(device, copy=True) for name, part in parts.items()}
        return dataclasses.replace(quantized, **parts)
    tensor = file.tensor(key).to(device, copy=True)
    if isinstance(old, PackedWeight):  # it was frozen only because it was packed
        return Parameter(tensor)
    return Parameter(tensor, old.requires_grad) if isinstance(old, Parameter) else tensor


def _for_another_model(path: str, found: list[str]) -> OpdockError:
    more = [f"and {len(found) - _MOST_MISFITS} more"] * (len(found) > _MOST_MISFITS)
    return OpdockError(
        f"{path} is for another model, so this one was left unchanged.",
        found="\n".join(found[:_MOST_MISFITS] + more),
        fix="make the model from the class and config of the one that was saved",
    )
