"""torch's norm layers with another `forward`, so that arguments and state dicts are torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdock import ops


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `opdock.ops.layer_norm`."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        """With a `residual`, normalise `input + residual`, and return the result and that sum."""
        parameters = self.weight, self.bias
        return _over(self.normalized_shape, ops.layer_norm, input, residual, parameters, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `opdock.ops.rms_norm`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """With a `residual`, normalise `x + residual`, and return the result and that sum."""
        eps = self.eps
        if eps is None:
            is_double = getattr(x, "dtype", None) == torch.float64
            eps = torch.finfo(torch.float64 if is_double else torch.float32).eps
        return _over(self.normalized_shape, ops.rms_norm, x, residual, (self.weight,), eps)


def _over(
    shape: tuple[int, ...],
    norm: Callable[..., Any],
    x: Tensor,
    residual: Tensor | None,
    parameters: tuple[Tensor | None, ...],
    eps: float,
) -> Any:
    """Normalise over the last dimensions, which must have this shape."""
    first = -len(shape)
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, not {type(x).__name__}")
    if x.is_nested:  # TransformerEncoder makes these from a padding mask
        if residual is not None:
            raise TypeError("a nested input cannot have a residual; add it first")
        torchs: Any = torch.layer_norm if norm is ops.layer_norm else torch.rms_norm
        return torchs(x, shape, *parameters, eps)
    if x.shape[first:] != shape:
        raise ValueError(f"the input's shape must end in {shape}, but is {tuple(x.shape)}")
    if first == -1:
        return norm(x, *parameters, eps, residual=residual)
    flat = [None if each is None else each.flatten() for each in parameters]
    if residual is None:
        return norm(x.flatten(first), *flat, eps).view(x.shape)
    if not isinstance(residual, Tensor) or residual.shape != x.shape:
        raise ValueError(f"residual must be a tensor of the input's shape, {tuple(x.shape)}")
    out, total = norm(x.flatten(first), *flat, eps, residual=residual.flatten(first))
    return out.view(x.shape), total.view(x.shape)
