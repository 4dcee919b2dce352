"""A whole model as a case: a small transformer of torch's layers, with and without `optimize`."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from opdock.nn._optimize import optimize
from opdock.ops._examples import Case, Rivals, require_close, values

_LAYERS, _WIDTH, _HEADS, _BATCH = 2, 384, 6, 4


def model_case(device: torch.device, elements: int) -> Case:
    """`elements` scales the number of tokens, as it does an op's tensors."""
    tokens = min(max(16, elements >> 16), 1024)
    return Case(
        f"{_LAYERS} encoder layers, {_BATCH} x {tokens} x {_WIDTH} float32, dropout, with backward",
        partial(_check, device, tokens),
        partial(_rivals, device, tokens),
    )


def _twins(device: torch.device, dropout: float) -> tuple[nn.Module, nn.Module]:
    layer = partial(
        nn.TransformerEncoderLayer, _WIDTH, _HEADS, 4 * _WIDTH, dropout, batch_first=True
    )
    plain = nn.Sequential(*(layer(activation=nn.GELU()) for _ in range(_LAYERS))).to(device)
    return optimize(copy.deepcopy(plain)), plain


def _batch(device: torch.device, tokens: int) -> list[Tensor]:
    """An input, and a gradient for the output."""
    return [values((_BATCH, tokens, _WIDTH), torch.float32, device, seed) for seed in range(2)]


def _both_passes(model: nn.Module, x: Tensor, grad: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        out = model(x)
        return [out.detach(), *torch.autograd.grad(out, list(model.parameters()), grad)]


def _check(device: torch.device, tokens: int) -> None:
    """With no dropout, since the two draw different numbers."""
    (ours, plain), batch = _twins(device, dropout=0.0), _batch(device, tokens)
    wanted = _both_passes(plain.cpu().double(), *(each.cpu().double() for each in batch))
    for found, exact in zip(_both_passes(ours, *batch), wanted, strict=True):
        size = 100 * float(exact.abs().max())  # errors grow from layer to layer
        require_close("optimize", found / size, exact / size, torch.float32)


def _rivals(device: torch.device, tokens: int) -> Rivals:
    (ours, plain), batch = _twins(device, dropout=0.1), _batch(device, tokens)
    weights = sum(each.nbytes for each in plain.parameters())
    ours_step, torch_step = (partial(_both_passes, model, *batch) for model in (ours, plain))
    return Rivals(ours_step, torch_step, 2 * (weights + batch[0].nbytes), weights + batch[0].nbytes)
