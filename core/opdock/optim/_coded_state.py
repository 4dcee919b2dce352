"""`state_bits=8`: which parameters' moments are kept as codes, and moving between codes and floats.

A DTensor's codes are plain tensors, for this rank's shard alone. Its blocks would not line up with
another sharding's, so a state dict holds the decoded moments, which code again without loss.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.ops import _tensors
from opdock.ops._multi_tensor import _codes
from opdock.ops._multi_tensor._shards import is_sharded, local_part

MOMENTS = ("exp_avg", "exp_avg_sq")
#: Smaller tensors are mostly biases and norms, which would save little.
_LEAST_ELEMENTS = 4096
#: In a saved group that has codes.
_FORMAT, _SHAPES = "code_format", "code_shapes"
_CONFLICTS = {
    "amsgrad": "the maximum of a randomly rounded moment would creep upwards",
    "differentiable": "codes have no gradient",
}


def check_options(group: Mapping[str, Any]) -> None:
    bits = group.get("state_bits")
    if bits not in (None, 8, 32):
        raise ValueError(f"state_bits must be 8, 32 or None, not {bits!r}")
    if bits == 8 and (option := next(filter(group.get, _CONFLICTS), None)):
        raise ValueError(
            f"state_bits=8 does not work with {option}=True, since {_CONFLICTS[option]}; "
            "turn one of them off for this group"
        )


def wants_codes(param: Tensor, group: Mapping[str, Any]) -> bool:
    """By the whole tensor's size, so that every rank decides alike."""
    return (
        group.get("state_bits") == 8
        and param.numel() >= _LEAST_ELEMENTS
        and param.dtype in _tensors.NATIVE_DTYPES
        and (_tensors.is_plain(local_part(param)) or _tensors.holds_no_data(param))
    )


def has_codes(state: Mapping[str, Any]) -> bool:
    return all(_codes.is_coded(state.get(name)) for name in MOMENTS)


def encoded(state: Mapping[str, Any], param: Tensor) -> dict[str, Tensor]:
    """From moments of the parameter's shape, onto its device."""
    codes = _codes.encode([local_part(state[name]) for name in MOMENTS])
    return {name: each.to(param.device) for name, each in zip(MOMENTS, codes, strict=True)}


def decoded(state: Mapping[str, Any], param: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Moments that are laid out, placed and sharded as the parameter is."""
    moments = _codes.decode([state[name] for name in MOMENTS], local_part(param).shape)
    result = {name: torch.empty_like(param, dtype=dtype) for name in MOMENTS}
    for name, moment in zip(MOMENTS, moments, strict=True):
        local_part(result[name]).copy_(moment)
    return result


def converted(
    param: Tensor, group: Mapping[str, Any], held: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """New moments, if those held are not of the kind that the group asks for.

    Moments that do not fit the parameter are left for the step's own check to report.
    """
    local = local_part(param)
    if has_codes(held):
        fits = all(held[name].shape == _codes.shape_for(local.numel()) for name in MOMENTS)
        return decoded(held, param, dtype) if fits and not wants_codes(param, group) else {}
    if not wants_codes(param, group):
        return {}
    if not any(name in held for name in MOMENTS):
        return {name: _codes.zeros_for(local) for name in MOMENTS}
    return encoded(held, param) if all(_fits(held.get(name), param) for name in MOMENTS) else {}


def _fits(moment: object, param: Tensor) -> bool:
    facts = ("shape", "placements")
    return all(getattr(moment, fact, None) == getattr(param, fact, None) for fact in facts)


def prepare_to_save(
    params: Sequence[Tensor], saved_group: dict[str, Any], states: dict[Any, Any]
) -> None:
    """Change one group of a state dict, and none of the optimizer's own state."""
    for param, key in zip(params, saved_group["params"], strict=True):
        if not has_codes(states.get(key, {})):
            continue
        if is_sharded(param):
            states[key] = states[key] | decoded(states[key], param, torch.float32)
        elif _FORMAT not in saved_group:
            # torch's fused Adam would take the codes for moments. Its other forms refuse them.
            saved_group.update({_FORMAT: _codes.FORMAT, "fused": False})
            saved_group[_SHAPES] = [tuple(each.shape) for each in params]


def take_shapes(saved_group: dict[str, Any]) -> Sequence[Any]:
    """Remove what `prepare_to_save` added, which a flattened state dict may have dropped."""
    if (version := saved_group.pop(_FORMAT, _codes.FORMAT)) != _codes.FORMAT:
        raise ValueError(
            f"this state dict's 8-bit moments have format {version!r}, and this opdock reads "
            f"format {_codes.FORMAT}; upgrade opdock"
        )
    return saved_group.pop(_SHAPES, None) or [None] * len(saved_group["params"])


def check_saved(held: Mapping[str, Any], param: Tensor, key: object, shape: Any) -> None:
    """`shape` is that of the parameter that these codes were saved for, if it is known."""
    what, codes = f"the saved 8-bit moments of parameter {key!r}", [held[n] for n in MOMENTS]
    if is_sharded(param) or any(map(is_sharded, codes)):
        raise ValueError(
            f"{what} are for a whole tensor, and cannot be sharded; load them into an optimizer "
            "without state_bits=8 for the unsharded model, and shard that one's state dict"
        )
    wanted = _codes.shape_for(param.numel())
    if (shape is not None and tuple(shape) != param.shape) or any(x.shape != wanted for x in codes):
        raise ValueError(
            f"{what} are {len(codes[0])} blocks for shape {shape or 'unknown'}, but the parameter "
            f"has {wanted[0]} and shape {tuple(param.shape)}; load the checkpoint of this model"
        )
    if not (_tensors.holds_no_data(codes[0]) or _codes.has_possible_scales(codes)):
        raise ValueError(f"{what} are damaged: a scale is out of range; load another checkpoint")
