"""Ops that run a native kernel for their tensors' device, and a torch reference otherwise."""

from opdock.ops._blocks import *  # noqa: F403
from opdock.ops._builtin.adagrad import AdagradOptions, adagrad
from opdock.ops._builtin.adam import AdamOptions, adam
from opdock.ops._builtin.grad_norm import grad_norm
from opdock.ops._builtin.lamb import LambOptions, lamb
from opdock.ops._builtin.lion import LionOptions, lion
from opdock.ops._loading import LoadedOp, load
from opdock.ops._packing import *  # noqa: F403
from opdock.ops._table import Row, StepOptions, TensorTable

__all__ = [
    "AdagradOptions",
    "AdamOptions",
    "LambOptions",
    "LionOptions",
    "LoadedOp",
    "Row",
    "StepOptions",
    "TensorTable",
    "adagrad",
    "adam",
    "grad_norm",
    "lamb",
    "lion",
    "load",
]
