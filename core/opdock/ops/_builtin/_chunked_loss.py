"""The work of `linear_cross_entropy`: a few rows of logits at a time, or else all in torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from opdock._torch_state import is_capturing
from opdock.ops._builtin._blocks import Maybe, widened
from opdock.ops._launch import Launcher
from opdock.ops._products import multiply_into

# Each chunk reads the weight twice and its gradient once, so chunks must not be short.
_CPU_ROWS, _DEVICE_ROWS = 384, 2048


class LossArguments(NamedTuple):
    """The op's arguments."""

    hidden: Tensor
    weight: Tensor
    labels: Tensor
    bias: Maybe
    ignore_index: int
    label_smoothing: float
    softcap: float
    #: A sum of 1, 2 and 4, for the gradients of hidden, weight and bias.
    wanted: int

    @property
    def wants(self) -> list[bool]:
        return [bool(self.wanted & bit) for bit in (1, 2, 4)]

    @property
    def varied(self) -> list[Tensor]:
        tensors = zip((self.hidden, self.weight, self.bias), self.wants, strict=True)
        return [each for each, is_wanted in tensors if is_wanted and each is not None]

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.hidden.dtype, torch.float32)

    def flat(self) -> tuple[Tensor, Tensor]:
        labels = self.labels.reshape(-1)
        return self.hidden.reshape(labels.size(0), self.hidden.size(-1)), labels


def in_chunks(loss: LossArguments, grad: Maybe, launch: Launcher | None) -> list[Tensor]:
    """Each row's loss, then the wanted gradients. With no `grad`, they are those of the sum."""
    (hidden, labels), weight = loss.flat(), loss.weight
    (total, width), classes = hidden.shape, weight.size(0)
    scales = None if grad is None else grad.reshape(-1).to(loss.wide).contiguous()
    kept = None if is_capturing() else _counted_rows(labels, loss.ignore_index, classes)
    if kept is not None:
        hidden, labels = hidden[kept], labels[kept]
        scales = None if scales is None else scales[kept]
    rows, labels = len(labels), labels.contiguous()
    longest = min(_CPU_ROWS if hidden.is_cpu else _DEVICE_ROWS, -(-total // 2))
    step = -(-rows // -(-rows // longest)) if rows else 1

    losses = hidden.new_empty(rows, dtype=loss.wide)
    wants_hidden, wants_weight, wants_bias = loss.wants
    grad_hidden = hidden.new_empty(rows, width) if wants_hidden else None
    new = weight.new_empty if rows else weight.new_zeros
    # A sum of two chunks rounds no more often in the weight's own dtype.
    total_dtype = weight.dtype if rows <= 2 * step else loss.wide
    grad_weight = new(weight.shape, dtype=total_dtype) if wants_weight else None
    grad_bias = weight.new_zeros(classes, dtype=loss.wide) if wants_bias else None
    buffer = hidden.new_empty(step, classes)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        x, logits = hidden[part], buffer[: min(step, rows - start)]
        multiply_into(logits, x, weight.t())
        scale = None if scales is None else scales[part]
        _replace_with_gradient(loss, launch, logits, labels[part], scale, losses[part])
        if grad_hidden is not None:
            multiply_into(grad_hidden[part], logits, weight)
        if grad_weight is not None:
            multiply_into(grad_weight, logits.t(), x, adds=start > 0)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=loss.wide)
    del buffer

    def spread(found: Maybe) -> Maybe:
        if kept is None or found is None:
            return found
        return found.new_zeros(total, *found.shape[1:]).index_copy_(0, kept, found)

    found = (spread(losses), spread(grad_hidden), grad_weight, grad_bias)
    row_losses, *gradients = (each for each in found if each is not None)
    return [row_losses.view(loss.labels.shape), *_like(gradients, loss.varied)]


def _counted_rows(labels: Tensor, ignore_index: int, classes: int) -> Maybe:
    """Check the labels, and give the rows that are not ignored; None if that is all of them."""
    on_host = labels.cpu()
    counts = on_host != ignore_index
    wrong = on_host[counts & ((on_host < 0) | (on_host >= classes))]
    if len(wrong):
        raise ValueError(
            f"labels must be from 0 to {classes - 1}, or ignore_index ({ignore_index}), but "
            f"{len(wrong)} are not, such as {int(wrong[0])}; check that the tokenizer fits the "
            "model, and that padding is labelled with ignore_index"
        )
    return None if counts.all() else counts.nonzero().view(-1).to(labels.device, non_blocking=True)


def _replace_with_gradient(
    loss: LossArguments,
    launch: Launcher | None,
    logits: Tensor,
    labels: Tensor,
    scales: Maybe,
    out: Tensor,
) -> None:
    if launch is not None:
        options = loss.label_smoothing, loss.softcap, loss.ignore_index, loss.wanted
        tensors = labels, scales, logits, loss.bias, out
        launch.rows("opdock_linear_cross_entropy", *options, *tensors, like=logits)
        return
    scores = _scores(loss, logits)
    out.copy_(_losses(loss, scores, labels))
    if loss.wanted:
        logits.copy_(_logits_gradient(loss, scores, labels, scales))


def whole_losses(loss: LossArguments) -> Tensor:
    """For autograd, `torch.func` and tensor subclasses, which must see every step."""
    hidden, labels = loss.flat()
    return _losses(loss, _scores(loss, hidden @ loss.weight.t()), labels).view(loss.labels.shape)


def whole_gradients(loss: LossArguments, grad: Tensor) -> list[Tensor]:
    hidden, labels = loss.flat()
    scores = _scores(loss, hidden @ loss.weight.t())
    wide = _logits_gradient(loss, scores, labels, grad.reshape(-1))
    narrow = wide.to(hidden.dtype)
    wants_hidden, wants_weight, wants_bias = loss.wants
    found = [narrow @ loss.weight] if wants_hidden else []
    found += [narrow.t() @ hidden] if wants_weight else []
    found += [wide.sum(0)] if wants_bias else []
    return _like(found, loss.varied)


def _like(gradients: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """No views, since autograd adds to a gradient in place only if it owns its memory."""
    pairs = ((g.to(x.dtype), x.shape) for g, x in zip(gradients, tensors, strict=True))
    return [each if each.shape == shape else each.view(shape) for each, shape in pairs]


def _scores(loss: LossArguments, logits: Tensor) -> Tensor:
    scores = widened(logits) if loss.bias is None else widened(logits) + loss.bias
    return torch.tanh(scores / loss.softcap) * loss.softcap if loss.softcap else scores


def _losses(loss: LossArguments, scores: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(
        scores,
        labels,
        ignore_index=loss.ignore_index,
        reduction="none",
        label_smoothing=loss.label_smoothing,
    )


def _logits_gradient(loss: LossArguments, scores: Tensor, labels: Tensor, scales: Maybe) -> Tensor:
    classes, labels = scores.size(1), labels.unsqueeze(1)
    is_label = torch.arange(classes, device=labels.device) == labels
    gradient = scores.softmax(1) - loss.label_smoothing / classes
    gradient = torch.where(is_label, gradient - (1 - loss.label_smoothing), gradient)
    if loss.softcap:
        gradient = gradient * (1 - (scores / loss.softcap).square())
    gradient = gradient if scales is None else gradient * scales.unsqueeze(1)
    return gradient.masked_fill(labels == loss.ignore_index, 0)
