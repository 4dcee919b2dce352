"""The step that all our optimizers share. A subclass names its op, its state and its options.

A step checks everything and loads its kernels first, and only then changes anything.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from opdock.ops._builtin import grad_norm
from opdock.ops._definition import Definition
from opdock.ops._multi_tensor import _step
from opdock.ops._multi_tensor._batch import Work
from opdock.ops._multi_tensor._precision import widest_float
from opdock.ops._multi_tensor._shards import local_part
from opdock.ops._multi_tensor._table import StepOptions
from opdock.optim import _checkpoint
from opdock.optim._group import EXTRAS, GroupWork, Needs
from opdock.optim._offload import Offload

_STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _without_importing_dynamo(method: Any) -> Any:
    """Hiding a method from torch.compile imports it, which takes a second."""
    if "torch._dynamo" in sys.modules:
        return method
    is_hidden = method.__code__.co_filename == _disable_dynamo.__code__.co_filename
    return MethodType(method.__wrapped__, method.__self__) if is_hidden else method


class MultiTensorOptimizer(Optimizer):
    _op: ClassVar[Definition]
    _coded_op: ClassVar[Definition | None] = None
    _can_offload: ClassVar[bool] = False
    _maths_counts_steps: ClassVar[bool] = True
    _needs_whole_tensors: ClassVar[bool] = False

    #: The norm before clipping at the last step, or None if no group has a `max_grad_norm`.
    grad_norm: Tensor | None = None

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._check_options(defaults)
        # Our options enter a state dict only if they are used, so that it stays torch's own.
        defaults = _checkpoint.plain({k: v for k, v in defaults.items() if k not in EXTRAS or v})
        self._reset()
        Optimizer.__init__(self, params, defaults)  # torch's subclass would set its own defaults

    def _reset(self) -> None:
        self._work: list[GroupWork] = []
        self._offload = Offload()
        # A kernel runs without the GIL, on tensors that a step holds.
        self._lock = threading.RLock()

    def _tell_grad_scaler(self) -> None:
        """With this flag, GradScaler leaves unscaling and skipping to `step`, and never waits.

        As in torch that must be asked for, since trainers can no longer see a skipped step. The
        exception is fp16 gradients that are clipped or offloaded: GradScaler would refuse them.
        """
        self._step_supports_amp_scaling = any(
            group.get("fused")
            or (
                (group.get("max_grad_norm") or group.get("offload"))
                and torch.float16 in {p.dtype for p in group["params"]}
            )
            for group in self.param_groups
        )

    def _first_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        """The names of a parameter's state, in the kernel's order, and what each starts from."""
        raise NotImplementedError

    def _takes_sparse(self, group: Mapping[str, Any]) -> bool:
        return False

    def _run(self, work: Work, step: StepOptions, options: Any) -> None:
        work.run(self._op, step, options)

    def _options(self, group: Mapping[str, Any]) -> Any:
        """Check the group's hyperparameters, and return them as the op's kernel takes them."""
        raise NotImplementedError

    def _check_options(self, group: Mapping[str, Any]) -> None:
        self._options(group)
        _step.number("lr", group["lr"])
        _clip_limit(group)
        if group.get("state_bits") not in (None, 32) and self._coded_op is None:
            raise ValueError(
                f"{type(self).__name__} has no 8-bit state; leave out state_bits, or use AdamW"
            )
        self._check_offload(group)
        if group.get("state_dtype") not in _STATE_DTYPES:
            raise ValueError(
                f"state_dtype must be one of {_STATE_DTYPES}, not {group['state_dtype']!r}"
            )

    def _check_offload(self, group: Mapping[str, Any]) -> None:
        if (offload := group.get("offload")) not in (None, False, True):
            raise TypeError(f"offload must be True or False, not {offload!r}")
        if offload and not self._can_offload:
            raise ValueError(f"{type(self).__name__} has no offload; leave it out, or use AdamW")
        if offload and group.get("differentiable"):
            raise ValueError("an offloaded step cannot be differentiable; turn one of them off")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch has the error for anything else
            self._check_options(self.defaults | param_group)
        _without_importing_dynamo(super().add_param_group)(param_group)
        self._tell_grad_scaler()

    def zero_grad(self, set_to_none: bool = True) -> None:
        _without_importing_dynamo(super().zero_grad)(set_to_none)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        self._reset()
        self._tell_grad_scaler()

    def state_dict(self) -> dict[str, Any]:
        """torch's state dict, with options as plain Python values, for `weights_only`."""
        return _checkpoint.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or torch's. Options that it lacks stay as they are here."""
        _checkpoint.load(self, state_dict)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. `closure`, if given, computes the loss and the gradients again."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _without_importing_dynamo(self._step_eagerly)()
        return loss

    @_disable_dynamo
    def _step_eagerly(self) -> None:
        with self._lock, torch.set_grad_enabled(bool(self.defaults.get("differentiable"))):
            while len(self._work) < len(self.param_groups):
                self._work.append(GroupWork(len(self._work)))
            try:
                self._step_groups()
            finally:
                for work in self._work:
                    work.release()
                self._offload.release()

    def _step_groups(self) -> None:
        groups = self.param_groups
        options = [self._options(group) for group in groups]
        limits = [_clip_limit(group) for group in groups]

        batches: list[Work] = []
        clipped: list[Work] = []
        first_place = 0
        for number, (work, group) in enumerate(zip(self._work, groups, strict=False)):
            needs = Needs(
                self._first_state(group),
                self._takes_sparse(group),
                self._needs_whole_tensors,
                self._coded_op,
            )
            offloaded, grads = [], None
            if group.get("offload"):
                self._check_offload(group)
                on_devices, grads = self._offload.gather(number, group, needs, first_place)
                offloaded.append(on_devices)
            batches.append(work.gather(group, self.state, needs, first_place, grads))
            batches[-1].load(self._op)
            if limits[number] is not None:
                clipped += [*offloaded, batches[-1]]
            first_place += len(group["params"])
        self._offload.prepare(self.state, self._op)

        has_new_state = any(work.has_new_state() for work in self._work)
        _step.check_capture([each.lr for each in options], has_new_state)

        scale = getattr(self, "grad_scale", None)
        unscale: float | Tensor = 1.0 if scale is None else scale.float().reciprocal().reshape(())
        norm = _norm(clipped) if clipped else None
        if norm is not None and isinstance(unscale, Tensor):
            if norm.is_cpu:  # the product goes to the scale's device, which may have no fp64
                norm = norm.to(widest_float(unscale.device))
            elif not unscale.is_cpu:
                unscale = unscale.to(norm.device)
            norm = norm * unscale
        self.grad_norm = None if norm is None else norm.detach().float()

        steps = []
        for work, group, batch, limit, chosen in zip(
            self._work, groups, batches, limits, options, strict=False
        ):
            factor = -unscale if group["maximize"] else unscale
            if norm is not None and limit is not None:
                factor = factor * (limit / (norm + 1e-6)).clamp(max=1.0)  # as clip_grad_norm_ does
            skip = getattr(self, "found_inf", None)
            step_options = StepOptions(factor, skip, bool(group.get("stochastic_rounding")))
            work.keep_new_state(self.state)
            self._run(batch, step_options, chosen)
            steps.append((step_options, chosen))
        self._offload.run(self.state, self._op, steps)
        if isinstance(unscale, Tensor):  # last, since small 16-bit gradients underflow here
            _scale_gradients(groups, unscale)


@torch.no_grad()
def _scale_gradients(groups: Sequence[Mapping[str, Any]], factor: Tensor) -> None:
    grads = {id(p.grad): p.grad for group in groups for p in group["params"] if p.grad is not None}
    alike = defaultdict(list)
    for grad in grads.values():
        values = grad._values() if grad.is_sparse else local_part(grad)
        alike[values.device, values.dtype].append(values)
    for (device, dtype), tensors in alike.items():
        beside = factor.to(device, non_blocking=device.type != "cpu")
        if dtype.itemsize == 2:  # a GPU would round a 0-d factor to this dtype, perhaps to 0
            for tensor in tensors:
                tensor.mul_(beside.expand_as(tensor))
        else:
            torch._foreach_mul_(tensors, beside)


def _norm(batches: Sequence[Work]) -> Tensor:
    return grad_norm.root_of_sum(
        [square for batch in batches for square in batch.squares(grad_norm.OP)]
    )


def _clip_limit(group: Mapping[str, Any]) -> float | None:
    if group.get("max_grad_norm") is None:
        return None
    limit = _step.number("max_grad_norm", group["max_grad_norm"])
    if limit == 0:
        raise ValueError(
            "max_grad_norm=0 would erase every gradient; use None to turn clipping off"
        )
    return limit
