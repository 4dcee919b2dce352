"""Formulas for fused attention and recurrent layers: the products that their unfused forms run."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opdock.flops._cost import Cost, Formula
from opdock.flops._elementwise import NORM, SOFTMAX, SOFTMAX_BACKWARD

# Elementwise operations for each hidden unit and step, by cuDNN's number for the kind of cell.
_RELU, _TANH, _LSTM, _GRU = range(4)
_GATES = {_RELU: 2, _TANH: 2, _LSTM: 13, _GRU: 10}


def _scores(query: Tensor, key: Tensor) -> int:
    """Pairs of a query and a key, masked or not. Heads that share keys each count."""
    if query.is_nested:
        return sum(map(_scores, query.unbind(), key.unbind()))
    return query.shape[:-1].numel() * key.size(-2)


def _attention(out: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Cost:
    scores = _scores(query, key)
    return Cost(macs=scores * (query.size(-1) + value.size(-1)), elementwise=scores * SOFTMAX)


def _attention_backward_cost(
    out: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> Cost:
    """Leaves out the scores that a kernel recomputes, so that every kernel gives one answer."""
    forward = _attention(out, query, key, value)
    return Cost(macs=2 * forward.macs, elementwise=_scores(query, key) * SOFTMAX_BACKWARD)


def _attention_backward(out: Any, grad: Tensor, *args: Any, **_: Any) -> Cost:
    return _attention_backward_cost(out, *args)


def _multi_head(
    out: Any, query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *_: Any
) -> Cost:
    scores = _scores(query, key)
    projections = (2 * query.numel() + key.numel() + value.numel()) * width
    return Cost(macs=projections + 2 * scores * width, elementwise=scores * heads * SOFTMAX)


def _encoder_layer(out: Any, x: Tensor, width: int, heads: int, *rest: Any) -> Cost:
    hidden = x.numel() // width * rest[11].size(0)  # rest[11] is the first feed-forward weight
    norms_and_residuals = 2 * (NORM + 1) * x.numel()
    feed_forward = Cost(macs=2 * hidden * width, elementwise=hidden + norms_and_residuals)
    return _multi_head(out, x, x, x, width, heads) + feed_forward


def _recurrence(x: Tensor, weights: Sequence[Tensor], units: int, cell: int) -> Cost:
    """Every step uses each weight matrix once. `units` is summed over layers and directions."""
    steps = x.shape[:-1].numel()
    matrices = sum(weight.numel() for weight in weights if weight.dim() == 2)
    return Cost(macs=steps * matrices, elementwise=steps * units * _GATES[cell])


def _onednn_lstm(out: Any, x: Tensor, from_input: Tensor, from_state: Tensor, *_: Any) -> Cost:
    return _recurrence(x, (from_input, from_state), from_state.size(1), _LSTM)


def _gpu_rnn(x: Tensor, weights: Sequence[Tensor], stride: int, cell: int, size: int) -> Cost:
    return _recurrence(x, weights, len(weights) // stride * size, cell)


def _cudnn_rnn(out: Any, *args: Any) -> Cost:
    return _gpu_rnn(*args[:3], *args[6:8])


def _cudnn_rnn_backward(out: Any, *args: Any) -> Cost:
    forward = _gpu_rnn(*args[:3], *args[10:12])
    weights_too = args[-1][3]
    return forward + forward if weights_too else forward


def _miopen_rnn(out: Any, *args: Any) -> Cost:
    return _gpu_rnn(*args[:3], *args[5:7])


def _cell(cell: int) -> Formula:
    """A fused cell's products run before it, as ops of their own."""
    return lambda out, *_: Cost(elementwise=out[0].numel() * _GATES[cell])


def _twice(forward: Formula) -> Formula:
    def backward(*args: Any) -> Cost | None:
        cost = forward(*args)
        return cost and cost + cost

    return backward


_KERNELS = [
    f"aten::_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
        "attention_math_for_mps",
    )
]

FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_KERNELS, _attention),
    **{f"{kernel}_backward": _attention_backward for kernel in _KERNELS},
    "higher_order::flex_attention": _attention,
    "higher_order::flex_attention_backward": _attention_backward_cost,
    "aten::_native_multi_head_attention": _multi_head,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
    "aten::mkldnn_rnn_layer": _onednn_lstm,
    "aten::mkldnn_rnn_layer_backward": _twice(_onednn_lstm),
    "aten::_cudnn_rnn": _cudnn_rnn,
    "aten::_cudnn_rnn_backward": _cudnn_rnn_backward,
    "aten::miopen_rnn": _miopen_rnn,
    "aten::miopen_rnn_backward": _cudnn_rnn_backward,
    "aten::_thnn_fused_lstm_cell": _cell(_LSTM),
    "aten::_thnn_fused_gru_cell": _cell(_GRU),
}
