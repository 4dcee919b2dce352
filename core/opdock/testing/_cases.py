"""For each op, the work that is checked against float64 torch and then timed beside torch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opdock import Accelerator, ops, optim
from opdock.errors import OpdockError

_SMALL = 4096
_CHECKED = 100_003  # enough for threads to share, and no multiple of any vector's width


class Rivals(NamedTuple):
    ours: Callable[[], object]
    torch: Callable[[], object]
    bytes_moved: int  # the least that any implementation must read and write


class Case(NamedTuple):
    title: str
    check: Callable[[], None]  # raises OpdockError if the result is wrong
    prepare: Callable[[], Rivals]


def cases(op: str, device: torch.device, elements: int) -> Iterator[Case]:
    """`elements` is the size of the large tensor. The small ones hold a sixteenth as many."""
    many = [_SMALL] * max(1, min(1000, elements // _SMALL // 16))
    workloads = [([elements], dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    for sizes, dtype in [*workloads, (many, torch.float32)]:
        title = f"{len(sizes)} x {sizes[0]:,} {str(dtype).removeprefix('torch.')}"
        check, prepare = _FORMS[op]
        yield Case(title, partial(check, dtype, device), partial(prepare, sizes, dtype, device))
    if op == "adam":
        yield Case(
            f"1 x {elements:,} float32, clipped",
            partial(_check_adam, torch.float32, device, 1.0),
            partial(_adam_rivals, [elements], torch.float32, device, 1.0),
        )


def serving(accelerator: Accelerator, op: str, device: torch.device) -> ops.LoadedOp:
    """The op that the cases will run, which must be this accelerator's."""
    loaded = ops.load(op, device)
    if loaded.native and loaded is not accelerator.load_op(op, device):
        raise OpdockError(
            f"{accelerator.name} does not serve ops on {device}; another backend does.",
            fix="put that backend in OPDOCK_DISABLE",
        )
    return loaded


def parameters(sizes: list[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The same parameters and gradients on every call."""
    generator = torch.Generator().manual_seed(0)

    def values(size: int) -> Tensor:  # repeated, since drawing numbers is slower than any op
        pattern = torch.randn(min(size, _CHECKED), generator=generator).to(device, dtype)
        return pattern.repeat(-(-size // len(pattern)))[:size].clone()

    params: list[Tensor] = [torch.nn.Parameter(values(size)) for size in sizes]
    for param in params:
        param.grad = values(param.numel())
    return params


def _grads(params: list[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def _require_close(op: str, result: Tensor, exact: Tensor, dtype: torch.dtype) -> None:
    tolerance = 8 * torch.finfo(dtype).eps
    close = torch.isclose(result.cpu().double(), exact, rtol=tolerance, atol=tolerance / 8)
    if not close.all():
        raise OpdockError(
            f"{op} gives wrong results for {dtype} on {result.device}.",
            found=f"{int((~close).sum())} of {close.numel()} values differ from float64 torch",
            fix="report this, with the output of `opdock report`",
        )


def _check_adam(dtype: torch.dtype, device: torch.device, clip: float | None = None) -> None:
    params = parameters([_CHECKED, 7], dtype, device)
    twins = [param.detach().cpu().double() for param in params]
    for twin, grad in zip(twins, _grads(params), strict=True):
        twin.grad = grad.cpu().double()
    ours = optim.AdamW(params, lr=0.25, eps=1e-3, max_grad_norm=clip)
    exact = torch.optim.AdamW(twins, lr=0.25, eps=1e-3, foreach=False)
    ours.step()
    if clip:
        torch.nn.utils.clip_grad_norm_(twins, clip)
    exact.step()
    for param, twin in zip(params, twins, strict=True):
        _require_close("adam", param.detach(), twin, dtype)
        for name in ("exp_avg", "exp_avg_sq"):
            _require_close("adam", ours.state[param][name], exact.state[twin][name], dtype)


def _adam_rivals(
    sizes: list[int], dtype: torch.dtype, device: torch.device, clip: float | None = None
) -> Rivals:
    ours = optim.AdamW(parameters(sizes, dtype, device), max_grad_norm=clip)
    params = parameters(sizes, dtype, device)
    theirs = torch.optim.AdamW(params, fused=True)

    def torch_step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        theirs.step()

    return Rivals(ours.step, torch_step, (8 if clip else 7) * sum(sizes) * dtype.itemsize)


def _check_norm(dtype: torch.dtype, device: torch.device) -> None:
    grads = _grads(parameters([_CHECKED, 7], dtype, device))
    exact = torch.cat(grads).cpu().double().norm()
    _require_close("grad_norm", ops.grad_norm(grads), exact, torch.float32)


def _norm_rivals(sizes: list[int], dtype: torch.dtype, device: torch.device) -> Rivals:
    grads = _grads(parameters(sizes, dtype, device))
    theirs = partial(torch.nn.utils.get_total_norm, grads)
    return Rivals(partial(ops.grad_norm, grads), theirs, sum(sizes) * dtype.itemsize)


_FORMS: dict[str, tuple[Callable[..., None], Callable[..., Rivals]]] = {
    "adam": (_check_adam, _adam_rivals),
    "grad_norm": (_check_norm, _norm_rivals),
}
