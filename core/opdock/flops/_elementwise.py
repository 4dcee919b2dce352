"""Formulas for floating-point work outside matrix products. Integer work costs nothing."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opdock.flops._cost import Cost, Formula
from opdock.flops._tensors import elements, tensors_in

SOFTMAX = 5  # maximum, subtract, exponential, sum, divide
SOFTMAX_BACKWARD = 4  # multiply, sum, subtract, multiply
NORM = 7  # mean, centre, square, sum, divide, scale, shift
RMS_NORM = 4  # square, sum, divide, scale


def _floats(value: object) -> int:
    return sum(elements(t) for t in tensors_in(value) if t.is_floating_point() or t.is_complex())


def _per_input(operations: int, position: int = 0) -> Formula:
    return lambda out, *args, **_: Cost(elementwise=operations * _floats(args[position]))


def _per_output(operations: int) -> Formula:
    def formula(out: Any, *args: Any, **_: Any) -> Cost:
        # An in-place op on a list returns nothing; results after the first serve autograd.
        main = args[0] if out is None else out[0] if isinstance(out, tuple) else out
        return Cost(elementwise=operations * _floats(main))

    return formula


pointwise = _per_output(1)


def _batch_norm(out: Any, x: Tensor, *args: Any) -> Cost:
    training = next((arg for arg in args if isinstance(arg, bool)), False)
    return Cost(elementwise=(NORM if training else 2) * x.numel())


def _pool(dimensions: int) -> Formula:
    def formula(out: Any, x: Tensor, kernel: Sequence[int], *_: Any, **__: Any) -> Cost | None:
        window = math.prod(kernel) if len(kernel) > 1 else kernel[0] ** dimensions
        return _per_output(window)(out)

    return formula


def _embedding_bag(out: Any, rows: Tensor, indices: Tensor, *_: Any) -> Cost:
    return Cost(elementwise=indices.numel() * rows.size(1))


def _nll_loss(out: Any, x: Tensor, target: Tensor, *_: Any, **__: Any) -> Cost:
    return Cost(elementwise=target.numel())


def _scattered(out: Any, x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Cost:
    return Cost(elementwise=index.numel() * x.is_floating_point())


def _put(out: Any, x: Tensor, indices: Any, values: Tensor, accumulate: bool, *_: Any) -> Cost:
    return Cost(elementwise=_floats(values) * accumulate)


def _distances(out: Tensor, x: Tensor, *_: Any) -> Cost:
    return Cost(elementwise=3 * out.numel() * x.size(-1))


_NAMES: dict[Formula, str] = {
    # Those that some torch version does not tag as pointwise.
    pointwise: """
        celu elu elu_backward floor_divide gelu glu glu_backward hardshrink hardshrink_backward
        hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
        leaky_relu leaky_relu_backward log_sigmoid_forward log_sigmoid_backward mish mish_backward
        native_dropout native_dropout_backward polar _prelu_kernel _prelu_kernel_backward
        rrelu_with_noise rrelu_with_noise_backward rsub softplus softplus_backward softshrink
        softshrink_backward threshold nll_loss_backward nll_loss2d_backward
    """,
    _per_input(1): """
        sum nansum mean prod max min amax amin argmax argmin cumsum cumprod cummax cummin trace
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward embedding_dense_backward col2im
        upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
        _upsample_nearest_exact3d_backward
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    """,
    _per_input(1, position=1): """
        avg_pool2d_backward avg_pool3d_backward
        _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    """,
    _per_input(1, position=3): "index_add",
    _per_input(2): "norm linalg_vector_norm aminmax",
    _per_input(3): """
        mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
        binary_cross_entropy_with_logits _weight_norm_interface
    """,
    _per_output(3): """
        mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
        binary_cross_entropy_backward
    """,
    _per_input(2 * 3): "_weight_norm_interface_backward",
    _per_input(4): "var std var_mean std_mean logsumexp",
    _per_input(SOFTMAX): "_softmax _safe_softmax _masked_softmax _log_softmax",
    _per_input(SOFTMAX_BACKWARD): "_softmax_backward_data _log_softmax_backward_data",
    _per_input(NORM): "native_layer_norm native_group_norm _batch_norm_with_update",
    _per_input(2 * NORM): """
        native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
        batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
    """,
    _per_input(RMS_NORM): "_fused_rms_norm",
    _per_input(2 * RMS_NORM): "_fused_rms_norm_backward",
    _batch_norm: """
        native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
        _batch_norm_no_update cudnn_batch_norm miopen_batch_norm
    """,
    _pool(2): "max_pool2d_with_indices avg_pool2d",
    _pool(3): "max_pool3d_with_indices avg_pool3d",
    # Interpolation multiplies and adds once for each neighbour.
    _per_output(2 * 2): "upsample_linear1d",
    _per_output(2 * 4): "upsample_bilinear2d",
    _per_output(2 * 8): "upsample_trilinear3d",
    _per_output(2 * 16): "upsample_bicubic2d",
    _per_input(2 * 2): "upsample_linear1d_backward",
    _per_input(2 * 4): "upsample_bilinear2d_backward",
    _per_input(2 * 8): "upsample_trilinear3d_backward",
    _per_input(2 * 16): "upsample_bicubic2d_backward",
    _embedding_bag: "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward",
    _nll_loss: "nll_loss_forward nll_loss2d_forward",
    _scattered: "scatter_add scatter_reduce",
    _put: "index_put _index_put_impl _unsafe_index_put",
    _distances: "_cdist_forward _pdist_forward",
}

FORMULAS = {f"aten::{name}": formula for formula, names in _NAMES.items() for name in names.split()}
