"""Logits that are not computed until something reads them.

A model's own loss code runs unchanged on these. Its casts, reshapes, shifts and soft-capping are
only noted, and its `cross_entropy` becomes `linear_cross_entropy`. Anything else gets real logits.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from opdock import ops
from opdock.errors import OpdockError
from opdock.ops import _autograd, _linear, _tensors

# None outside a training call with labels. Inside, whether that call is being checkpointed.
_call: ContextVar[bool | None] = ContextVar("opdock_deferring", default=None)

# These need no values, and neither do predicates, nor properties other than the views.
_METADATA = {"size", "dim", "numel", "__len__", "stride", "storage_offset", "element_size"}
_METADATA |= {"get_device", "register_hook", "retain_grad"}
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}
_RESHAPES = ("view", "reshape", "flatten", "contiguous", "__getitem__")
_SOFT_CAPPING = (("div", "__truediv__"), ("tanh",), ("mul", "__mul__", "__rmul__"))


@contextlib.contextmanager
def wanted() -> Iterator[None]:
    token = _call.set(_autograd.may_be_checkpointed())
    try:
        yield
    finally:
        _call.reset(token)


def is_wanted() -> bool:
    """Not in a part of the call that is checkpointed alone, since its recomputation is outside."""
    call = _call.get()
    return call is not None and torch.is_grad_enabled() and call == _autograd.may_be_checkpointed()


class _Product(NamedTuple):
    """The same logits, as the fused loss takes them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    cap: float | None = None
    capping: int = 0  # how many of soft-capping's three steps have been taken

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.weight.size(0))


def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    factors = hidden, weight, bias = _autograd.as_autocast_would(hidden, weight, bias)
    tensors = _tensors.tensors_in(factors)
    if len({(each.dtype, each.device) for each in tensors}) > 1 or not hidden.numel():
        return NotImplemented
    versions = [each._version for each in tensors]
    # A write through `.data` moves no version, but an optimizer's step shows in any sample.
    sample = _sample(weight).clone()

    def compute(*inputs: Any) -> Tensor:
        is_whole = _tensors.has_memory(weight, _tensors.span(weight))
        is_same = is_whole and versions == [each._version for each in tensors]
        if not (is_same and _sample(weight).allclose(sample, 0, 0, equal_nan=True)):
            raise OpdockError(
                "the logits of this training step can no longer be computed.",
                found="opdock.optimize left them out, and the model's weights have since been "
                "changed or resharded",
                fix="read them before the backward pass, or keep them with "
                'opdock.optimize(model, skip="loss")',
            )
        with torch._C._DisableAutocast():
            return _linear.linear(*inputs)

    return _Defer.apply(_Product(hidden, weight, bias, hidden.dtype), compute, *factors)


def _sample(weight: Tensor) -> Tensor:
    return weight.detach()[:: -(-weight.size(0) // 64), :8]


class DeferredLogits(Tensor):
    """A tensor in every way, autograd included, but with no memory until it is read."""

    _product: _Product
    _compute: Callable[[], Tensor]
    _real: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        name = getattr(func, "__name__", "")
        if isinstance(first, cls) and first._real is None:
            with torch._C.DisableTorchFunctionSubclass():
                if _needs_no_values(func, name):
                    return func(*args, **kwargs)
                is_watched = bool(first._backward_hooks) or first.retains_grad
            if func is functional.cross_entropy and is_wanted() and not is_watched:
                if (loss := _fused_loss(first._product, *args[1:], **kwargs)) is not None:
                    return loss
            elif not (is_watched and is_wanted()):
                step = functools.partial(_step, func, args[1:], kwargs)
                if (product := _after(first._product, name, step, args[1:], kwargs)) is not None:
                    return _Defer.apply(product, step, first)
        args, kwargs = tree_map_only(cls, _real, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, _values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _needs_no_values(func: Any, name: str) -> bool:
    if name == "__get__":
        return getattr(func.__self__, "__name__", "data") not in _VIEWS
    return name in _METADATA or name.startswith(("is_", "_is_"))


def _step(func: Any, args: Sequence[Any], kwargs: Any, x: Tensor) -> Any:
    return func(x, *args, **kwargs)


def _values(logits: DeferredLogits) -> Tensor:
    if logits._real is not None:
        return logits._real.detach()
    with torch.no_grad():
        return logits._compute().detach()


def _real(logits: DeferredLogits) -> Tensor:
    """Computed once. Its gradient passes through `logits`, on which FSDP and DDP have hooks."""
    if logits._real is None:
        with torch.inference_mode(False), torch.enable_grad():
            logits._real = _Reveal.apply(logits)
    return logits._real


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits) -> Tensor:
        return _values(logits).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Defer(torch.autograd.Function):
    """Gives `compute(*inputs)`, deferred."""

    @staticmethod
    def forward(ctx: Any, product: _Product, compute: Any, *inputs: Any) -> DeferredLogits:
        ctx.compute, ctx.inputs = compute, inputs
        ctx.set_materialize_grads(False)
        made = Tensor._make_wrapper_subclass(
            DeferredLogits, product.shape, dtype=product.dtype, device=product.hidden.device
        )
        made._product = product
        made._compute = lambda: compute(*tree_map_only(DeferredLogits, _values, inputs))
        return made

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():  # aliases, so that hooks on the inputs fire only once
            real = tree_map_only(DeferredLogits, _real, ctx.inputs)
            inputs = tree_map_only(Tensor, torch.ops.aten.alias, real)
            result = ctx.compute(*inputs)
        varied = [each for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(result, varied, grad, create_graph=is_recorded))
        return None, None, *(next(found) if each else None for each in needed)


def _after(
    product: _Product, name: str, step: Any, args: Sequence[Any], kwargs: Any
) -> _Product | None:
    """The product after a step that needs no logits. None for any other step."""
    hidden = product.hidden
    if name in _RESHAPES:
        index = args[0] if args and isinstance(args[0], tuple) else args
        is_sliced = all(each is ... or isinstance(each, slice) for each in index)
        if name == "__getitem__" and not is_sliced:
            return None
        result = step(torch.empty(product.shape, dtype=product.dtype, device="meta"))
        if result.dtype != product.dtype or result.shape[-1:] != product.shape[-1:]:
            return None
        shape = (*result.shape[:-1], hidden.size(-1))
        changed = step(hidden) if name == "__getitem__" else hidden.reshape(shape)
        return product._replace(hidden=changed) if changed.shape == shape else None
    if name == "float" and not kwargs:
        return product._replace(dtype=torch.float32)
    if name == "to" and len(args) == 1 and not kwargs and not isinstance(args[0], Tensor):
        if args[0] in (product.dtype, torch.float32):
            return product._replace(dtype=args[0])
        return product if args[0] == hidden.device else None
    if name == "clone" and not (torch.is_grad_enabled() or args or kwargs):  # DDP copies outputs
        return product
    if product.capping < 3 and name in _SOFT_CAPPING[product.capping] and not kwargs:
        cap = args[0] if args else product.cap
        if type(cap) in (int, float) and 0 < cap < 1e30 and product.cap in (None, cap):  # type: ignore[operator]
            return product._replace(cap=cap, capping=product.capping + 1)
    return None


def _fused_loss(
    product: _Product,
    target: Tensor,
    ignore_index: int = -100,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor | None:
    """None for the forms of `cross_entropy` that the op does not have."""
    hidden, weight, bias, dtype, cap, capping = product
    is_usual = hidden.dim() == 2 and capping in (0, 3) and all(x is None for x in others.values())
    if not (is_usual and type(target) is Tensor and target.dtype == torch.int64):
        return None
    options: Any = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "softcap": cap,
    }
    is_autocast = _autograd.autocast_dtype(hidden) is not None
    with torch._C._DisableAutocast():  # the factors have their dtype already
        loss = ops.linear_cross_entropy(
            hidden, weight, target, bias, reduction=reduction, **options
        )
    return loss if is_autocast else loss.to(dtype)
