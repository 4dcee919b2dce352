"""What must be true of one parameter's tensors, and whether a kernel needs a copy of them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.ops import _tensors
from opdock.ops._multi_tensor import _codes
from opdock.ops._multi_tensor._precision import moved
from opdock.ops._multi_tensor._table import Row, StepOptions, written_by

#: Names a tensor in errors, by row and column: parameter, step count, states; the gradient is -1.
Label = Callable[[int, int], str]
#: Memory that a row writes: its device, its first byte and the byte after its last.
Extent = tuple[str, int, int]


def has_codes(row: Row) -> bool:
    return bool(row.states) and _codes.is_coded(row.states[0])


def elementwise(row: Row) -> tuple[Tensor, ...]:
    return (row.param, row.grad) if has_codes(row) else (row.param, row.grad, *row.states)


def check_tensor(tensor: Tensor, what: str, written: bool) -> None:
    """Raise unless torch itself could do arithmetic on this tensor."""
    if isinstance(tensor, Tensor) and not _tensors.is_strided(tensor):
        raise OpdockError(
            f"{what} is sparse or nested, which this op does not support.",
            fix="make it dense; sparse gradients suit Adagrad with no weight_decay, "
            "and torch.optim.SparseAdam",
        )
    _tensors.check_strided(tensor, what)
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize == 1:
        raise TypeError(
            f"{what} must hold floating-point numbers of 16 bits or more, not {tensor.dtype}"
        )
    _check_memory(tensor, what, written)


def _check_memory(tensor: Tensor, what: str, written: bool) -> None:
    if _tensors.is_plain(tensor) and tensor.numel():
        _tensors.check_memory(tensor, what)
        if written:
            _tensors.check_writable(tensor, what)


def check_row(row: Row, label: Callable[[int], str]) -> None:
    for column, tensor in enumerate(written_by(row)):
        check_tensor(tensor, label(column), written=True)
    check_tensor(row.grad, label(-1), written=False)
    if row.step is None:
        return
    if row.step.numel() != 1 or row.step.is_complex():
        raise ValueError(f"{label(1)} must hold one real number, not {tuple(row.step.shape)}")
    for column, tensor in ((-1, row.grad), *enumerate(row.states, 2)):
        for fact in ("shape", "device"):
            if getattr(tensor, fact) != getattr(row.param, fact):
                raise ValueError(
                    f"{label(column)} has {fact} {getattr(tensor, fact)}, "
                    f"but {label(0)} has {getattr(row.param, fact)}; they must match"
                )
        if tensor.is_complex() != row.param.is_complex():
            raise TypeError(f"{label(column)} and {label(0)} must be both real or both complex")


def check_coded_row(row: Row, label: Callable[[int], str]) -> None:
    check_row(row._replace(states=()), label)
    if (dtype := row.param.dtype) not in _tensors.NATIVE_DTYPES:
        raise TypeError(f"8-bit moments suit fp32, bf16 and fp16, but {label(0)} is {dtype}")
    needed = {
        "dtype": torch.uint8,
        "shape": torch.Size(_codes.shape_for(row.param.numel())),
        "device": row.param.device,
    }
    for column, codes in enumerate(row.states, 2):
        _tensors.check_strided(codes, label(column))
        for fact, value in needed.items():
            if getattr(codes, fact) != value:
                raise ValueError(
                    f"{label(column)} has {fact} {getattr(codes, fact)}, "
                    f"but the 8-bit moments of {label(0)} must have {value}"
                )
        _check_memory(codes, label(column), written=True)


def kernel_can_take(row: Row) -> bool:
    if has_codes(row) and not all(map(_tensors.is_plain, row.states)):
        return False
    if not all(
        _tensors.is_plain(t) and t.dtype in _tensors.NATIVE_DTYPES for t in elementwise(row)
    ):
        return False
    return len({state.dtype for state in row.states}) <= 1 and (
        row.step is None
        or (
            _tensors.is_plain(row.step)
            and (row.step.dtype, row.step.device) == (torch.float32, row.param.device)
            and not row.step.is_neg()
        )
    )


def avoidable_fallback(row: Row) -> OpdockError | None:
    """Why this row goes to the reference, if its owner may not expect that."""
    if _tensors.holds_no_data(row.param):
        return None
    for tensor in elementwise(row):
        if _tensors.changes_behaviour(type(tensor)):
            return OpdockError(f"kernels take plain tensors, not {type(tensor).__name__}.")
    step, device = row.step, row.param.device
    if step is not None and (step.dtype, step.device) != (torch.float32, device):
        return OpdockError(
            "a kernel cannot advance this step count.",
            found=f"it is {step.dtype} on {step.device}",
            fix=f"keep it as torch.float32 on {device}, beside its parameter",
        )
    return None


def has_layout_of(tensor: Tensor, param: Tensor) -> bool:
    return not tensor.is_neg() and _tensors.is_dense(tensor) and _tensors.same_order(tensor, param)


def _codes_are_aligned(codes: Tensor) -> bool:
    return _tensors.is_ready(codes) and codes.data_ptr() % 8 == 0


def needs_no_copy(row: Row) -> bool:
    """Codes are in row-major order, so that they outlast a change of the parameter's layout."""
    if has_codes(row) and not (
        row.param.is_contiguous() and all(map(_codes_are_aligned, row.states))
    ):
        return False
    return all(has_layout_of(tensor, row.param) for tensor in elementwise(row))


def dense_copy(row: Row) -> Row:
    param, is_coded = row.param, has_codes(row)
    if not has_layout_of(param, param) or (is_coded and not param.is_contiguous()):
        param = torch.empty_like(param, memory_format=torch.contiguous_format).copy_(param.detach())

    def like_param(tensor: Tensor) -> Tensor:
        if tensor is row.param:
            return param
        if has_layout_of(tensor, param):
            return tensor
        return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor.detach())

    def ready(codes: Tensor) -> Tensor:
        return (
            codes
            if _codes_are_aligned(codes)
            else codes.clone(memory_format=torch.contiguous_format)
        )

    states = list(map(ready if is_coded else like_param, row.states))
    return Row(param, like_param(row.grad), row.step, states, row.place)


def extents(row: Row) -> list[Extent]:
    found = []
    for tensor in written_by(row):
        if _tensors.is_plain(tensor) and tensor.numel():
            start = tensor.data_ptr()
            found.append((str(tensor.device), start, start + _tensors.span(tensor)))
    return found


def overlapping(rows: Iterable[Sequence[Extent]]) -> set[int]:
    """Rows that may write the same memory. They must run in turn, as they would in torch."""
    found = set()
    device, reach, owner = "", 0, -1
    numbered = [(*extent, index) for index, row in enumerate(rows) for extent in row]
    for place, start, end, index in sorted(numbered):
        if place == device and start < reach:
            found |= {index, owner}
        if place != device or end > reach:
            device, reach, owner = place, end, index
    return found


def take(values: Tensor, indices: Sequence[int]) -> Tensor:
    """`values[indices]`, by slices: copying indices to a GPU waits for it, and ends a capture."""
    breaks = [at for at in range(1, len(indices)) if indices[at] != indices[at - 1] + 1]
    runs = [
        values[indices[a] : indices[b - 1] + 1] for a, b in pairwise([0, *breaks, len(indices)])
    ]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def options_for(
    step: StepOptions, indices: Sequence[int], device: torch.device | None = None
) -> StepOptions:
    """For a table of some of the rows, in their order."""
    rates = step.rate_factors
    if rates is None:
        return step
    rates = rates if len(indices) == len(rates) else take(rates, indices)
    return step._replace(rate_factors=rates if device is None else moved(rates, device))
