"""The places in a model that hold a tensor, and whether a file's entries fit them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from opdock.nn._quantize._selection import Layouts, why_not
from opdock.nn._quantized_layers import BUFFERS, QuantizedLayer

# Models can differ in these, and still have tensors of the same names and shapes.
_IDENTITY = ("model_type", "num_attention_heads")


class Slot(NamedTuple):
    module: Module
    name: str
    #: False for what a state dict leaves out, such as rotary tables. The meta device needs those.
    is_state: bool

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.name)  # type: ignore[no-any-return]

    @property
    def is_quantized(self) -> bool:
        return self.name == "weight" and isinstance(self.module, QuantizedLayer)

    @property
    def tie(self) -> int:
        """Equal for slots that hold the same tensor."""
        return id(self.module._buffers[BUFFERS["codes"]] if self.is_quantized else self.tensor)


def slots_of(model: Module) -> dict[str, Slot]:
    if not isinstance(model, Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}; "
            "the model comes first, then the path"
        )
    slots = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        is_quantized = isinstance(module, QuantizedLayer)
        state = {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
        names = ["weight"] * is_quantized
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor) and not (is_quantized and name in BUFFERS.values()):
                names.append(name)
        for name in names:
            is_state = name in state or (is_quantized and name == "weight")
            slots[f"{prefix}.{name}".removeprefix(".")] = Slot(module, name, is_state)
    return slots


def identity_of(model: Module) -> dict[str, Any]:
    values = {name: getattr(getattr(model, "config", None), name, None) for name in _IDENTITY}
    return {name: value for name, value in values.items() if isinstance(value, str | int)}


def misfits(model: Module, slots: Mapping[str, Slot], manifest: Mapping[str, Any]) -> Iterator[str]:
    for name, value in identity_of(model).items():
        if (saved := manifest["config"].get(name, value)) != value:
            yield f"{name} is {saved} in the file, and {value} in the model"
    entries, layouts = manifest["entries"], Layouts()
    first_of: dict[int, str] = {}
    for key, slot in slots.items():
        if (entry := entries.get(key)) is None:
            if slot.is_state or slot.tensor.is_meta:
                yield f"the file lacks {key}"
        elif slot.is_state:
            if not is_lazy(slot.tensor) and (shape := list(slot.tensor.shape)) != entry["shape"]:
                yield f"{key} has shape {entry['shape']} in the file, and {shape} in the model"
            elif entry["quantized"] and (reason := _why_not_quantized(slot, entry, layouts)):
                yield f"{key} is quantized in the file, but in the model {reason}"
            first = first_of.setdefault(slot.tie, key)
            if isinstance(slot.tensor, Parameter) and entries[first]["key"] != entry["key"]:
                yield f"{key} is tied to {first} in the model, but not in the file"
    for key, entry in entries.items():
        if entry["state"] and key not in slots:
            yield f"the model lacks {key}"


def _why_not_quantized(slot: Slot, entry: Mapping[str, Any], layouts: Layouts) -> str:
    if not slot.is_quantized:
        if slot.name not in slot.module._parameters:
            return "it is no parameter"
        if reason := why_not(slot.module, slot.name, layouts):
            return reason
    return "" if layouts.of(slot.module) == entry["transposed"] else "it is laid out the other way"
