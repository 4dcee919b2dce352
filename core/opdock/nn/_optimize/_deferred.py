"""Logits that are not computed until something reads them.

A model's own loss code runs unchanged on these. Its casts, reshapes, shifts, scales and caps are
only noted, and its `cross_entropy` becomes `linear_cross_entropy`. Anything else computes the
logits and all that was noted, in order, so that views and writes mean what they usually do.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from opdock import _log, ops
from opdock.errors import OpdockError
from opdock.nn._tensor_metadata import needs_no_values
from opdock.ops import _autograd, _linear, _tensors

Step = Callable[[Tensor], Tensor]

# None outside a training call with labels. Inside, whether that call is being checkpointed.
_call: ContextVar[bool | None] = ContextVar("opdock_deferring", default=None)

_RESHAPES = ("view", "reshape", "flatten", "contiguous", "__getitem__")
_POWERS = {"div": -1, "__truediv__": -1, "mul": 1, "__mul__": 1, "__rmul__": 1}
_KEEP = 'keep them with opdock.optimize(model, skip="loss")'
_NO_GRADIENT = "opdock.optimize has fused the loss, whose gradient does not pass through the logits"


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


def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    factors = _autograd.as_autocast_would(hidden, weight, bias)
    if not hidden.numel():
        return NotImplemented
    return _Defer.apply(_Head(*factors), _Noted(factors[0], factors[0].dtype), (), *factors)


class _Head:
    """One call of the head, shared by its logits and by all that is made of them."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.factors, self.weight, self.bias = (hidden, weight, bias), weight, bias
        self.members: list[weakref.ref[DeferredLogits]] = []
        self.is_fused = False
        self._versions = [each._version for each in _tensors.tensors_in(self.factors)]
        self._samples = [each.clone() for each in self._sampled()]

    def _sampled(self) -> list[Tensor]:
        """Fused optimizers and writes through `.data` move no version."""
        return [each.detach() for each in _tensors.tensors_in([self.weight[:, :2], self.bias])]

    def product(self, *factors: Any) -> Tensor:
        if not (
            _tensors.has_memory(self.weight, _tensors.span(self.weight))
            and self._versions == [each._version for each in _tensors.tensors_in(self.factors)]
            and all(map(_are_equal, self._sampled(), self._samples))
        ):
            raise OpdockError(
                "the logits of this training step can no longer be computed.",
                found="opdock.optimize left them out, and the model's weights have since been "
                "changed or resharded",
                fix=f"read them before the backward pass, or {_KEEP}",
            )
        with torch._C._DisableAutocast():
            return _linear.linear(*factors)

    def compute_members(self) -> None:
        members = [each for each in (ref() for ref in self.members) if each is not None]
        with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
            for each in members:
                with torch.set_grad_enabled(each._records):
                    parent: Any = each._parent
                    real = (
                        each._steps[-1](parent._real)
                        if each._steps
                        else self.product(*self.factors)
                    )
                for hook in (each._backward_hooks or {}).values() if real.requires_grad else ():
                    real.register_hook(hook)
                each._real, each._parent = real, None
        self.members = []


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.allclose(second, 0, 0, equal_nan=True)


class _Noted(NamedTuple):
    """The tensor is `logits * scale`, or with a cap `tanh(logits * scale) * cap`."""

    hidden: Tensor  # reshaped and sliced as the logits were
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None


class DeferredLogits(Tensor):
    """A tensor in every way, autograd included, but with no memory until it is read."""

    _head: _Head
    _noted: _Noted
    _steps: tuple[Step, ...]
    _parent: "DeferredLogits | None" = None
    _records = True
    _real: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(first, cls):
                result = first._without_values(func, args[1:], kwargs)
                if result is not NotImplemented:
                    return result
            args, kwargs = tree_map_only(cls, _real, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, _values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _without_values(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if self._head.is_fused and name == "retain_grad":
            raise OpdockError("the logits cannot have a gradient.", found=_NO_GRADIENT, fix=_KEEP)
        if self._head.is_fused and name == "register_hook":
            hook = getattr(args[0], "func", args[0]) if args else None
            if not getattr(hook, "__module__", "").startswith("torch."):  # FSDP hooks every output
                _log.warn_once(f"{_NO_GRADIENT}, so a hook on them will miss it; {_KEEP}")
            return func(self, *args, **kwargs) if self._real is None else NotImplemented
        if self._real is not None:
            return NotImplemented
        if needs_no_values(func):
            return func(self, *args, **kwargs)
        if not self._records:
            return NotImplemented
        if func is functional.cross_entropy:
            return _fused_loss(self._head, self._noted, *args, **kwargs)
        step = functools.partial(_step, func, args, kwargs)
        noted = None if kwargs else _after(self, name, step, args)
        if noted is None:
            return NotImplemented
        made = _Defer.apply(self._head, noted, (*self._steps, step), *self._head.factors)
        made._parent, made._records = self, torch.is_grad_enabled()
        return made


def _step(func: Any, args: Sequence[Any], kwargs: Any, x: Tensor) -> Any:
    return func(x, *args, **kwargs)


def _values(logits: DeferredLogits) -> Tensor:
    """For torch's C++, which is below autograd, and cannot record the usual way."""
    if logits._real is not None:
        return logits._real.detach()
    with torch.no_grad():
        return _from_factors(logits._head, logits._steps, logits._head.factors)


def _from_factors(head: _Head, steps: Sequence[Step], factors: Sequence[Any]) -> Tensor:
    return functools.reduce(lambda x, step: step(x), steps, head.product(*factors))


def _real(logits: DeferredLogits) -> Tensor:
    if logits._real is None:
        logits._head.compute_members()
    assert logits._real is not None
    # An autograd function has returned it, as DDP's does with its copy of each output.
    if logits.requires_grad and not logits._real.requires_grad:
        with torch.inference_mode(False), torch.enable_grad():
            logits._real = _Reveal.apply(logits)
    return logits._real


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits) -> Tensor:
        return _values(logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Defer(torch.autograd.Function):
    """Its backward pass runs only for autograd Functions, which bypass `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, head: _Head, noted: _Noted, steps: Any, *factors: Any) -> DeferredLogits:
        ctx.head, ctx.steps = head, steps
        ctx.set_materialize_grads(False)
        shape = (*noted.hidden.shape[:-1], head.weight.size(0))
        made = Tensor._make_wrapper_subclass(
            DeferredLogits, shape, dtype=noted.dtype, device=noted.hidden.device
        )
        made._head, made._noted, made._steps = head, noted, steps
        head.members.append(weakref.ref(made))
        return made

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        needed, is_recorded = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.enable_grad():  # aliases, so that hooks on the factors fire only once
            factors = tree_map_only(Tensor, torch.ops.aten.alias, ctx.head.factors)
            result = _from_factors(ctx.head, ctx.steps, factors)
        varied = [each for each, is_needed in zip(factors, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(result, varied, grad, create_graph=is_recorded))
        return None, None, None, *(next(found) if each else None for each in needed)


def _after(logits: DeferredLogits, name: str, step: Step, args: Sequence[Any]) -> _Noted | None:
    """What is noted after a step that needs no values. None for any other step."""
    noted, only = logits._noted, args[0] if len(args) == 1 else None
    hidden = noted.hidden
    # accelerate converts a model's outputs, and DDP copies them.
    if name == "float" or (name == "to" and only is torch.float32):
        return noted._replace(dtype=torch.float32)
    if name == "to" and isinstance(only, torch.dtype | torch.device):
        return noted if only in (noted.dtype, hidden.device) else None
    if name == "clone" and not torch.is_grad_enabled():
        return noted
    if not is_wanted():
        return None
    if name in _RESHAPES:
        index = only if isinstance(only, tuple) else args
        if name == "__getitem__" and not all(x is ... or isinstance(x, slice) for x in index):
            return None
        result = step(torch.empty(logits.shape, dtype=noted.dtype, device="meta"))
        if result.dtype != noted.dtype or result.shape[-1:] != logits.shape[-1:]:
            return None
        shape = (*result.shape[:-1], hidden.size(-1))
        changed = step(hidden) if name == "__getitem__" else hidden.reshape(shape)
        return noted._replace(hidden=changed) if changed.shape == shape else None
    if name == "tanh" and noted.cap is None:
        return noted._replace(cap=1.0)
    if name in _POWERS and isinstance(only, int | float) and 1e-6 < only < 1e6:
        factor = only ** _POWERS[name]
        if noted.cap is None:
            return noted._replace(scale=noted.scale * factor)
        return noted._replace(cap=noted.cap * factor)
    return None


def _fused_loss(head: _Head, noted: _Noted, target: Tensor, **given: Any) -> Any:
    """NotImplemented for the forms of `cross_entropy` that the op does not have."""
    names = {"ignore_index", "reduction", "label_smoothing"}.intersection(given)
    options = {name: given.pop(name) for name in names}
    hidden, bias = noted.hidden, head.bias
    is_usual = hidden.dim() == 2 and all(each is None for each in given.values())
    if not (is_wanted() and is_usual and type(target) is Tensor and target.dtype == torch.int64):
        return NotImplemented
    if not math.isclose(scale := noted.scale * (noted.cap or 1), 1):
        hidden, bias = hidden * scale, None if bias is None else bias * scale
    is_autocast = _autograd.autocast_dtype(hidden) is not None
    with torch._C._DisableAutocast():  # the factors have their dtype already
        loss = ops.linear_cross_entropy(
            hidden, head.weight, target, bias, softcap=noted.cap, **options
        )
    head.is_fused = True
    return loss if is_autocast else loss.to(noted.dtype)
