"""The inputs on which `attention` is checked and timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdock.ops._builtin import _attention_reference as reference
from opdock.ops._dispatch import kernels_at_any_size
from opdock.ops._examples import (
    DTYPES,
    Case,
    Draw,
    Rivals,
    differentiated,
    name_of,
    require_close,
    values,
)

_HEADS, _SIZE, _BLOCK = 8, 64, 64


def samples(draw: Draw) -> tuple[Sequence[Any], Sequence[Any]]:
    """There is no dropout, since a plugin's kernel may draw other numbers from the seed."""
    q, k, v, grad = draw(2, 4, 70, 24), draw(2, 2, 70, 24), draw(2, 2, 70, 24), draw(2, 4, 70, 24)
    forward = q, k, v, True, 0.0, 0.2, draw(2, 70) < 1, draw(4, 3, 3) < 1, 32, None
    return forward, (grad, *reference.forward(*forward), *forward)


def cases(attention: Callable[..., Tensor], device: torch.device, elements: int) -> Iterator[Case]:
    length = min(max(1, elements >> 20), 16) * _BLOCK
    title = f"{_HEADS} x {length} x {_SIZE}"
    for dtype in DTYPES:
        yield Case(
            f"{title} {name_of(dtype)}, causal, dropout, with backward",
            partial(_check_dropout, attention, dtype, device),
            partial(_rivals, attention, length, dtype, device, False),
        )
    yield Case(
        f"{title} float32, a window of blocks, with backward",
        partial(_check_masks, attention, device),
        partial(_rivals, attention, length, torch.float32, device, True),
    )


def _check_masks(attention: Callable[..., Tensor], device: torch.device) -> None:
    shapes = (2, 4, 150, 32), (2, 2, 171, 32), (2, 2, 171, 32)
    tensors = [values(shape, torch.float32, device, seed) for seed, shape in enumerate(shapes, 1)]
    masks = [values(shape, torch.float32, device, 4) < 0.7 for shape in ((2, 171), (4, 5, 6))]
    ours = partial(attention, causal=True, key_mask=masks[0], block_mask=masks[1], block_size=32)
    options = True, 0.0, 32**-0.5, masks[0].cpu(), masks[1].cpu(), 32, None
    _compare(ours, lambda q, k, v: reference.forward(q, k, v, *options)[0], tensors)


def _check_dropout(
    attention: Callable[..., Tensor], dtype: torch.dtype, device: torch.device
) -> None:
    """With the identity for v, the result shows which weights were dropped, whoever drew them."""
    length, p, kept = 96, 0.25, []
    q, k = (values((2, 3, length, length), dtype, device, seed) / 2 for seed in (1, 2))
    v = torch.eye(length, dtype=dtype, device=device).repeat(2, 3, 1, 1)

    def ours(*tensors: Tensor) -> Tensor:
        out = attention(*tensors, causal=True, dropout_p=p)
        kept.append(out.cpu() != 0)
        return out

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        identity = v.detach()
        weights, _ = reference.forward(q, k, identity, True, 0.0, length**-0.5, None, None, 1, None)
        return (weights * kept[0] / (1 - p)) @ v

    _compare(ours, exact, [q, k, v])


def _compare(
    ours: Callable[..., Tensor], exact: Callable[..., Tensor], tensors: list[Tensor]
) -> None:
    with kernels_at_any_size():
        found = differentiated(ours, tensors)
    wanted = differentiated(exact, [each.cpu().double() for each in tensors])
    for each, right in zip([*found[0], *found[1]], [*wanted[0], *wanted[1]], strict=True):
        size = 8 * float(right.detach().abs().max())  # sums cancel, so this is an error's scale
        require_close("attention", each.detach() / size, right.detach() / size, each.dtype)


def _rivals(
    attention: Callable[..., Tensor],
    length: int,
    dtype: torch.dtype,
    device: torch.device,
    is_sparse: bool,
) -> Rivals:
    *tensors, grad = (values((1, _HEADS, length, _SIZE), dtype, device, seed) for seed in range(4))
    q, k, _ = (each.requires_grad_() for each in tensors)
    ours: dict[str, Any] = {"causal": True, "dropout_p": 0.1}
    theirs: dict[str, Any] = {"is_causal": True, "dropout_p": 0.1}
    if is_sparse:
        window = q.new_ones((length // _BLOCK,) * 2, dtype=torch.bool).tril(1).triu(-1)
        ours = {"block_mask": window, "block_size": _BLOCK}
        theirs = {"attn_mask": reference.allowed(q, k, False, None, window, _BLOCK)}

    def both_passes(function: Callable[..., Tensor], options: dict[str, Any]) -> object:
        with torch.enable_grad():
            return torch.autograd.grad(function(*tensors, **options), tensors, grad)

    return Rivals(
        partial(both_passes, attention, ours),
        partial(both_passes, torch.nn.functional.scaled_dot_product_attention, theirs),
        4 * q.nbytes,
        4 * q.nbytes,
    )
