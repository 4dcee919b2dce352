"""The `grad_norm` op: the 2-norm of many tensors taken together. Its kernel sums the squares."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from opdock.ops import _tensors
from opdock.ops._definition import Definition, Kernel
from opdock.ops._dispatch import is_traced, register
from opdock.ops._examples import (
    CHECKED,
    WIDTH,
    Case,
    Draw,
    Rivals,
    grads_of,
    on_drawn_inputs,
    parameters,
    require_close,
    tensor_lists,
)
from opdock.ops._launch import Launcher
from opdock.ops._multi_tensor import _step
from opdock.ops._multi_tensor._batch import kernel_of
from opdock.ops._multi_tensor._optimizer_op import elements, tables
from opdock.ops._multi_tensor._precision import moved, widest_float
from opdock.ops._multi_tensor._table import TensorTable

__all__ = ["grad_norm"]


def sum_of_squares(tensor: Tensor) -> Tensor:
    parts = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    precision = widest_float(tensor.device)
    return torch.linalg.vector_norm(parts, dtype=precision).square()  # type: ignore[no-any-return]


def _reference(table: TensorTable) -> Tensor:
    first, *rest = map(sum_of_squares, table.grads)
    return sum(rest, first)


def _native(launch: Launcher, table: TensorTable) -> Tensor:
    total: Tensor = tables(launch).sum_of_squares(launch.library, "opdock_grad_norm", table)
    return total


def root_of_sum(squares: Sequence[Tensor]) -> Tensor:
    """Join the kernels' results on one device: not the CPU if there is another, so none waits."""
    if not squares:
        return torch.zeros((), dtype=torch.float64, device="cpu")
    total, *rest = sorted(squares, key=lambda each: each.is_cpu)
    for square in rest:
        # A 0-d tensor on the CPU counts as a number, but its dtype would widen the sum.
        beside = square.to(total.dtype) if square.is_cpu else moved(square, total.device, True)
        total = total + beside
    return total.sqrt()


def _fits_one_table(grads: object) -> bool:
    if not isinstance(grads, list | tuple) or set(map(type, grads)) != {Tensor}:
        return False
    kinds = _tensors.one_of_each_kind(grads)
    return (
        len({each.device for each in kinds}) == 1
        and all(each.dtype in _tensors.NATIVE_DTYPES for each in kinds)
        and all(_tensors.is_strided(x) and _tensors.is_plain(x) and not x.is_neg() for x in kinds)
        and all(grad.is_contiguous() and _tensors.has_memory(grad, grad.nbytes) for grad in grads)
    )


def _run_lists(grads: Sequence[Tensor]) -> Tensor:
    with torch.no_grad():
        # The usual case, for which sorting rows would cost more than reading them.
        if _fits_one_table(grads):
            table = TensorTable(grads, (), range(len(grads))).pack()
            return root_of_sum([kernel_of(OP, table.device)(table)]).float()
        return root_of_sum(_step.work_of_lists(grads, {}).squares(OP)).float()


def _fake(grads: Sequence[Tensor]) -> Tensor:
    device = next((grad.device for grad in grads if not grad.is_cpu), "cpu")
    return torch.empty((), dtype=torch.float32, device=device)


def grad_norm(grads: Sequence[Tensor]) -> Tensor:
    """Return the 2-norm of all these tensors' elements, as a 0-d fp32 tensor."""
    run = torch.ops.opdock.grad_norm if is_traced() and grads else _run_lists
    return run(grads)


def _trial(kernel: Kernel, draw: Draw) -> Tensor:
    return kernel(TensorTable([draw(WIDTH), draw(5)], (), range(2)).pack())  # type: ignore[no-any-return]


def _cases(device: torch.device, elements: int) -> Iterator[Case]:
    for title, sizes, dtype in tensor_lists(elements):
        yield Case(title, partial(_check, dtype, device), partial(_rivals, sizes, dtype, device))


def _check(dtype: torch.dtype, device: torch.device) -> None:
    grads = grads_of(parameters([CHECKED, 7], dtype, device))
    exact = torch.cat(grads).cpu().double().norm()
    require_close("grad_norm", grad_norm(grads), exact, torch.float32)


def _rivals(sizes: list[int], dtype: torch.dtype, device: torch.device) -> Rivals:
    grads = grads_of(parameters(sizes, dtype, device))
    theirs = partial(torch.nn.utils.get_total_norm, grads)
    return Rivals(partial(grad_norm, grads), theirs, sum(sizes) * dtype.itemsize, 0)


OP = Definition(
    schema="opdock::grad_norm(Tensor[] grads) -> Tensor",
    function=grad_norm,
    run_lists=_run_lists,
    reference=_reference,
    fake=_fake,
    native=_native,
    entry_points=["opdock_grad_norm"],
    trial=on_drawn_inputs(_trial),
    examples=[_cases],
    flops=lambda out, grads: 2 * elements(grads),
)
register(OP)
