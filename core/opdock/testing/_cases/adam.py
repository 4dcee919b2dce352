from collections.abc import Iterator
from functools import partial

import torch

from opdock import optim
from opdock.testing._cases import Case, Rivals
from opdock.testing._cases._values import CHECKED, grads_of, parameters, require_close, tensor_lists


def cases(device: torch.device, elements: int) -> Iterator[Case]:
    for title, sizes, dtype in tensor_lists(elements):
        yield Case(title, partial(_check, dtype, device), partial(_rivals, sizes, dtype, device))
    yield Case(
        f"1 x {elements:,} float32, clipped",
        partial(_check, torch.float32, device, 1.0),
        partial(_rivals, [elements], torch.float32, device, 1.0),
    )


def _check(dtype: torch.dtype, device: torch.device, clip: float | None = None) -> None:
    params = parameters([CHECKED, 7], dtype, device)
    twins = [param.detach().cpu().double() for param in params]
    for twin, grad in zip(twins, grads_of(params), strict=True):
        twin.grad = grad.cpu().double()
    ours = optim.AdamW(params, lr=0.25, eps=1e-3, max_grad_norm=clip)
    exact = torch.optim.AdamW(twins, lr=0.25, eps=1e-3, foreach=False)
    ours.step()
    if clip:
        torch.nn.utils.clip_grad_norm_(twins, clip)
    exact.step()
    for param, twin in zip(params, twins, strict=True):
        require_close("adam", param.detach(), twin, dtype)
        for name in ("exp_avg", "exp_avg_sq"):
            require_close("adam", ours.state[param][name], exact.state[twin][name], dtype)


def _rivals(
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
