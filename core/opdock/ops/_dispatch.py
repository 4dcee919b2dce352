"""Takes a call to a kernel, to the reference, or to the op's form in `torch.library`.

An eager call skips torch's dispatcher, which would cost more than a small kernel does. So would
checking its tensors in full, so the verdict is kept for later calls whose tensors match.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from opdock.ops import _autograd, _tensors
from opdock.ops._definition import Definition, Kernel, defined
from opdock.ops._loading import kernel_for
from opdock.ops._memo import Known, Writer, has_come_before, remember
from opdock.ops._schema import Schema
from opdock.ops._tensors import ORDINARY_TYPES

P = ParamSpec("P")
R = TypeVar("R")

_any_size = ContextVar("opdock_any_size", default=False)
_registered: dict[str, tuple[torch.library.Library, "Dispatcher"]] = {}


@contextlib.contextmanager
def kernels_at_any_size() -> Iterator[None]:
    """For checks, which must reach a kernel with tensors that would go to torch."""
    token = _any_size.set(True)
    try:
        yield
    finally:
        _any_size.reset(token)


def wants_kernels_at_any_size() -> bool:
    return _any_size.get()


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode, such as a FLOP counter, must see the op."""
    if torch.compiler.is_compiling() or _len_torch_dispatch_stack():
        return True
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def _has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than the one that sets the default device."""
    modes = map(torch._C._get_function_stack_at, range(_len_torch_function_stack()))
    return not all(isinstance(each, DeviceContext) for each in modes)


def register(op: Definition) -> "Dispatcher":
    """Make the op known to torch and by its name, in place of any that had the name before."""
    if op.name in _registered:  # a notebook's cell, run again
        library, old = _registered.pop(op.name)
        library._destroy()
        old._known.clear()
        old._own_registrations = ""  # so that it calls the new one, through torch
    library = torch.library.Library(op.qualified_name.partition("::")[0], "FRAGMENT")
    dispatcher = Dispatcher(op, library)
    _registered[op.name] = library, dispatcher
    defined[op.name] = op
    return dispatcher


def traceable(function: Callable[P, R]) -> Callable[P, R]:
    """For a built-in op's `run_lists`: a tracer sees the registered op, and not what it does."""
    name, parameters = function.__name__, inspect.signature(function).parameters
    names = list(parameters)
    defaults = {k: p.default for k, p in parameters.items() if p.default is not p.empty}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_traced():
            return function(*args, **kwargs)
        given = {**defaults, **{names[i]: each for i, each in enumerate(args)}, **kwargs}
        return getattr(torch.ops.opdock, name)(**given)  # type: ignore[no-any-return]

    return call


@dataclass(slots=True)
class _Verdict:
    """What checking a call's tensors found."""

    device: Any
    instead: Kernel | None  # what serves tensors that no kernel can take
    is_small: bool
    requires_grad: bool
    is_ready: bool  # a kernel can take them without a copy, and writes to none
    is_usual: bool = False  # `run` may call the kernel directly, unless autograd is recording


class Dispatcher:
    """`run` takes all the schema's arguments, by position."""

    def __init__(
        self, op: Definition, library: torch.library.Library, forward: Definition | None = None
    ) -> None:
        """A backward op's kernels come with those of its `forward` op."""
        self.op, self.schema, self._forward = op, Schema(op.schema), forward
        self._is_built_in = op.is_built_in
        self._known: Known = {}  # by the size of the first argument

        namespace, _, name = op.qualified_name.partition("::")
        library.define(op.schema.partition("::")[2])
        library.impl(name, op.run_lists or self._run_registered, "CompositeExplicitAutograd")
        if self._is_built_in:  # the general way reads source files, which slows the import
            library.impl(name, self._run_fake, "Meta")
        else:
            torch.library.register_fake(op.qualified_name, self._run_fake, lib=library)
        self.registered = getattr(getattr(torch.ops, namespace), name).default
        if op.backward:
            self._backward = Dispatcher(op.backward, library, op)
        if op.gradient:
            self._function: Any = type(name, (_Function,), {})
            torch.library.register_autograd(
                self.registered, self._registered_gradients, setup_context=self._save, lib=library
            )
        self._own_registrations = "" if self._is_built_in else self._registrations()

    def run(self, *arguments: Any) -> Any:
        # A tensor's guard tells when any other state of torch's has changed.
        if is_dynamo_compiling() or _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
            return self._route(arguments)
        size = arguments[0].numel() if arguments and type(arguments[0]) in ORDINARY_TYPES else 0
        for recall in self._known.get(size, ()):
            if verdict := recall(arguments):
                break
        else:
            return self._route(arguments, size)
        if (
            not verdict.is_usual
            or (verdict.requires_grad and is_grad_enabled())
            or profiler._is_profiler_enabled
            or _len_torch_function_stack()
        ):
            if _len_torch_function_stack() and _has_function_mode():
                return self._route(arguments)
            return self._run_eagerly(verdict, arguments)
        # The rest is as in `_run_eagerly`, without the cost of its calls.
        if verdict.is_small and not _any_size.get():
            return (self.op.in_torch or self.op.reference)(*arguments)
        result = kernel_for(self.op, verdict.device)(*arguments)
        return self.op.reference(*arguments) if result is NotImplemented else result

    def _route(self, arguments: Sequence[Any], size: int = 0) -> Any:
        op = self.op
        if op.check:
            op.check(*arguments)
        tensors = _tensors.tensors_in(arguments)
        is_foreign = any(_tensors.is_foreign(each) for each in tensors)
        is_checkpointed = not is_foreign and _autograd.is_checkpointed(tensors)
        # torch.func and forward-mode gradients would not see through a kernel.
        if is_foreign or (_autograd.is_transforming(tensors) and not is_checkpointed):
            run = self._for_empty(tensors) or op.reference
            if not torch.compiler.is_compiling():
                return self._compute(run, arguments, True, is_inside=True)
            with torch.autocast(tensors[0].device.type, enabled=False):
                return run(*arguments)
        if torch.compiler.is_compiling():
            return self._call_registered(arguments)
        with _autograd.outside_transforms():
            # A built-in op's own check has seen to the types.
            has_right_types = self._is_built_in or self.schema.needs_no_conversion(arguments)
            if not has_right_types or self._is_seen_by_torch(tensors):
                return self._call_registered(arguments)
            verdict = self._judge(arguments)
            if verdict.is_ready and has_come_before(self._known, size):
                self._remember(verdict, arguments, size)
            return self._run_eagerly(verdict, arguments)

    def _is_seen_by_torch(self, tensors: Sequence[Tensor]) -> bool:
        """Whether something must meet the call as a registered op."""
        return (
            is_traced()
            or _has_function_mode()
            or bool(torch._C._get_tracing_state())
            or any(map(_tensors.holds_no_data, tensors))
            # A user may add to their op's registrations, as with `torch.library.register_autograd`.
            or not (self._is_built_in or self._registrations() == self._own_registrations)
        )

    def _registrations(self) -> str:
        return torch._C._dispatch_dump(self.op.qualified_name)

    def _takes(self, dtype: torch.dtype) -> bool:
        return self.op.dtypes is None or dtype in self.op.dtypes

    def _for_empty(self, tensors: Sequence[Tensor]) -> Kernel | None:
        return None if self.op.takes_empty or tensors[0].numel() else self.op.fake

    def _judge(self, arguments: Sequence[Any]) -> _Verdict:
        op, tensors = self.op, _tensors.tensors_in(arguments)
        written = _tensors.tensors_in(arguments[place] for place in self.schema.written)
        requires_grad = any(each.requires_grad for each in tensors)
        if len(devices := {each.device for each in tensors}) > 1:
            names = ", ".join(sorted(map(str, devices)))
            raise ValueError(f"the tensors of {op.name} must be on one device, not on {names}")
        if written and requires_grad and is_grad_enabled():
            raise ValueError(
                f"{op.name} writes in place, so it has no gradient, and a tensor requires one; "
                "call it under torch.no_grad(), or detach the tensor"
            )
        if not (
            tensors
            and _tensors.can_be_addressed(zip(self.schema.names, arguments, strict=True))
            and all(self._takes(each.dtype) for each in tensors)
            and all(_tensors.can_be_written(each, tensors) for each in written)
            and not (op.any_strides and any(each.is_neg() for each in tensors))  # it gets no copies
        ):
            return _Verdict(None, op.reference, False, requires_grad, False)
        first = tensors[0]
        return _Verdict(
            first.device,
            self._for_empty(tensors),
            first.is_cpu and first.numel() < op.small,
            requires_grad and op.gradient is not None,
            not written and all(_tensors.is_ready(each, op.any_strides) for each in tensors),
        )

    def _remember(self, verdict: _Verdict, arguments: Sequence[Any], size: int) -> None:
        if list in map(type, arguments):  # it could change unseen
            return
        needs_more = verdict.instead or self.op.tidy or self._forward
        kind = verdict.device.type
        is_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        verdict.is_usual = not (needs_more or is_autocast)
        # Only a check can make a verdict depend on arguments that are not tensors.
        writer, places = Writer(arguments), self.schema.option_places if self.op.check else ()
        same = [f"a{place} == {writer.constant(arguments[place])}" for place in places]
        remember(self._known, size, writer.recall(writer.constant(verdict), same))

    def _run_eagerly(self, verdict: _Verdict, arguments: Sequence[Any]) -> Any:
        instead, is_ready = verdict.instead, verdict.is_ready
        op, records = self.op, verdict.requires_grad and is_grad_enabled()
        # A checkpointed call must save the same tensors by every route. torch's ops save others.
        must_save = records and _autograd.may_be_checkpointed()
        if verdict.is_small and not must_save and not _any_size.get():
            return self._compute(op.in_torch or op.reference, arguments, True)
        kernel = instead or self._kernel_for(verdict.device)
        # For tensors that its kernel could never take, a built-in op leaves autograd to torch.
        if records and op.gradient and (must_save or not (instead and self._is_built_in)):
            return self._function.apply(*arguments, self, kernel, is_ready)
        return self._compute(kernel, arguments, is_ready)

    def _compute(
        self, kernel: Kernel, arguments: Sequence[Any], is_ready: bool, is_inside: bool = False
    ) -> Any:
        """As inside one of torch's own ops: a profiler names it, and no mode steers its parts."""
        op = self.op
        if not is_inside and (profiler._is_profiler_enabled or _len_torch_function_stack()):
            named = torch._C._profiler._RecordFunctionFast(op.qualified_name, list(arguments))
            with named, torch._C.DisableTorchFunction():
                return self._compute(kernel, arguments, is_ready, is_inside=True)
        with torch._C._DisableAutocast():
            if is_ready or kernel is op.reference:
                result = kernel(*arguments)
            else:
                result = kernel(*_tensors.mapped(_tensors.made_ready, arguments))
                if result is not NotImplemented:
                    written = _tensors.tensors_in(arguments[place] for place in self.schema.written)
                    torch.autograd.graph.increment_version(written)
            if result is NotImplemented:
                result = op.reference(*arguments)
        return result if op.tidy is None else op.tidy(result, *arguments)

    def _call_registered(self, arguments: Sequence[Any]) -> Any:
        args, kwargs = self.schema.split(arguments)
        return self.registered(*args, **kwargs)

    def _run_registered(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.schema.complete(args, kwargs)
        if self.op.check:
            self.op.check(*arguments)
        verdict = self._judge(arguments)
        kernel = verdict.instead or self._kernel_for(verdict.device)
        result = self._compute(kernel, arguments, verdict.is_ready, is_inside=True)
        # A compiler takes each result for new memory, and may write over it.
        return result if self._is_built_in else _tensors.apart_from(arguments, result)

    def _run_fake(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return (self.op.fake or self.op.reference)(*self.schema.complete(args, kwargs))

    def _kernel_for(self, device: torch.device) -> Kernel:
        if self._forward is None:
            return kernel_for(self.op, device)
        # A callable need not have one.
        return getattr(kernel_for(self._forward, device), "backward", self.op.reference)

    def _run_backward(self, *arguments: Any) -> Any:
        op = self._backward.op
        if not is_grad_enabled():
            return self._backward.run(*arguments)
        if op.check:  # a saved tensor's data can have been replaced
            op.check(*arguments)
        return self._backward._compute(op.reference, arguments, True)  # it has a derivative

    def _save(self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        assert self.op.gradient is not None
        self.op.gradient.save(ctx, [*inputs, *(keyword_only_inputs or {}).values()], output)

    def _gradients(self, ctx: Any, grad: Any) -> Sequence[Any]:
        assert self.op.gradient is not None
        return self.op.gradient.compute(self._run_backward, ctx, grad)

    def _registered_gradients(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = self._gradients(ctx, grads if len(grads) > 1 else grads[0])
        return tuple(found)[: len(ctx.needs_input_grad)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, ctx.dispatcher, kernel, is_ready = arguments
        result = ctx.dispatcher._compute(kernel, inputs, is_ready)
        ctx.dispatcher.op.gradient.save(ctx, inputs, result)
        ctx.has_one_result = isinstance(result, Tensor)
        return result if ctx.has_one_result else tuple(result)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = ctx.dispatcher._gradients(ctx, grads[0] if ctx.has_one_result else grads)
        return *found, None, None, None
