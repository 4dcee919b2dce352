"""Ops for which the CPU has no kernel, or one that would be wrong for a GPU."""

import torch
from torch import Tensor

Bias = Tensor | None

_library = torch.library.Library("aten", "IMPL")


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * (kept / (1 - p) if p < 1 else kept), kept.bool()


def _biased(gates: Tensor, bias: Bias) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    bias: Bias = None,
    hidden_bias: Bias = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_hidden, hidden_bias) + _biased(from_input, bias)
    input_gate, forget, new, output_gate = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + input_gate.sigmoid() * new.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    state: Tensor,
    bias: Bias = None,
    hidden_bias: Bias = None,
) -> tuple[Tensor, Tensor]:
    x, h = _biased(from_input, bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return (state - new) * update + new, update


def _can_take_data_of(tensor: Tensor, other: Tensor) -> bool:
    """torch says no for an outside device, and `Module.to` then unties shared weights."""
    return all(
        each.layout == torch.strided and not (each.is_meta or each.is_quantized or each.is_nested)
        for each in (tensor, other)
    )


def register() -> None:
    _library.impl("native_dropout", _dropout, "PrivateUse1")
    # Above autograd too, which then differentiates their parts.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        _library.impl("_has_compatible_shallow_copy_type", _can_take_data_of, key)
