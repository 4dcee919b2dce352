"""Formulas for opdock's ops. They go by name, so that profiling imports and builds none of them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opdock.flops._cost import Cost, Formula


def _adam(out: None, params: Sequence[Tensor], *tensors: Sequence[Tensor], **options: Any) -> Cost:
    operations = 3 + 4 + 5  # the first moment, the second, the update
    if options["weight_decay"]:
        operations += 1 if options["decoupled_weight_decay"] else 2
    if tensors[4]:  # AMSGrad's running maximum
        operations += 1
    return Cost(elementwise=operations * sum(param.numel() for param in params))


def _grad_norm(out: Tensor, grads: Sequence[Tensor]) -> Cost:
    return Cost(elementwise=2 * sum(grad.numel() for grad in grads))


FORMULAS: dict[str, Formula] = {"opdock::adam": _adam, "opdock::grad_norm": _grad_norm}
