"""Compares a kernel with its reference on a small input, before its first call on a device."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from opdock import _signals, registry
from opdock._log import warn_once
from opdock._text import describe_exception
from opdock._torch_state import isolated_torch_state
from opdock.errors import OpdockError
from opdock.gpu import KernelFault
from opdock.ops._definition import Definition, Kernel

_CPU = torch.device("cpu")
_16_BITS = ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
# Loose, since a false alarm costs a good kernel. `opdock check` is the strict test.
_TOLERANCE = {torch.bfloat16: 2**-5, torch.float16: 2**-8}
_USUAL_TOLERANCE = 2**-10
_FIX = "`opdock check` shows more; OPDOCK_VERIFY=0 uses the kernel all the same"

_is_verifying = ContextVar("opdock_is_verifying", default=False)
# For every thread, since autograd runs a device's backward pass in one of its own.
_stricter_checks: list[object] = []


def is_strict() -> bool:
    """Whether a trial should try rare options too. A kernel that lacks one still serves others."""
    return bool(_stricter_checks)


def is_deferred() -> bool:
    return _is_verifying.get() or is_strict()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """For stricter checks, from which the reference must not hide a wrong kernel."""
    _stricter_checks.append(check := object())
    try:
        yield
    finally:
        _stricter_checks.remove(check)


class KernelRejected(OpdockError):
    """The kernel is wrong, or cannot run."""


class _Watched:
    """Tells what the kernel raises from what the check around it does."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __getattr__(self, name: str) -> "_Watched":
        return _Watched(getattr(self._kernel, name))  # a block's kernel carries its `backward`

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._kernel(*arguments)
        except (KernelFault, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            _signals.reraise_if_from_handler(error)
            found = describe_exception(error)
            if isinstance(error, OpdockError):
                found = f"{error.summary} {error.found}".strip()
            raise KernelRejected("its kernel cannot run.", found=found, fix=_FIX) from error


def verify(
    op: Definition,
    kernel: Kernel,
    load: Callable[[int], None] | None,
    backend: registry.Backend,
    device: torch.device,
) -> None:
    """Raises `KernelRejected`. A check that cannot be made is logged, and the kernel is trusted."""
    claimed = (
        each for each, name in _16_BITS if registry.claims(backend, name, device.type, device.index)
    )
    dtypes = [torch.float32, *claimed]
    token = _is_verifying.set(True)  # a plugin's callable may call other ops in turn
    try:
        with isolated_torch_state([device]):
            if load is not None:
                _Watched(load)(device.index or 0)
            for found, wanted in op.trial(op, _Watched(kernel), device, dtypes) if op.trial else ():
                _compare(op.name, device, tree_leaves(found), tree_leaves(wanted))
    except (KernelRejected, KernelFault):
        raise
    except Exception as error:
        _signals.reraise_if_from_handler(error)
        warn_once(f"{op.name} is used unchecked on {device}: {describe_exception(error)}")
    finally:
        _is_verifying.reset(token)


def _compare(op: str, device: torch.device, found: list[Any], wanted: list[Any]) -> None:
    def reject(difference: str) -> KernelRejected:
        found = f"on a small input, {op} on {device} {difference}"
        return KernelRejected("its kernel differs from its reference.", found=found, fix=_FIX)

    if len(found) != len(wanted):
        raise reject(f"gave {len(found)} results, not {len(wanted)}")
    # One result may be summed in fp32 from terms that were rounded to 16 bits.
    dtypes = [each.dtype for each in wanted if isinstance(each, Tensor)]
    tolerance = max([_USUAL_TOLERANCE, *(_TOLERANCE.get(dtype, 0) for dtype in dtypes)])
    for ours, theirs in zip(found, wanted, strict=True):
        if not isinstance(theirs, Tensor):
            continue
        if not isinstance(ours, Tensor) or ours.shape != theirs.shape:
            raise reject(f"gave {getattr(ours, 'shape', ours)!r}, not {theirs.shape}")
        ours, theirs = ours.to(_CPU), theirs.to(_CPU)
        if theirs.is_floating_point() and theirs.numel():
            ours, theirs = ours.double(), theirs.double()
            size = float(theirs.nan_to_num(0, 0, 0).abs().max())
            is_right = ours.isclose(theirs, rtol=0, atol=tolerance * size, equal_nan=True)
        elif theirs.is_complex():
            is_right = ours.to(theirs.dtype).isclose(theirs, tolerance, tolerance, equal_nan=True)
        else:
            is_right = ours == theirs
        if not is_right.all():
            raise reject(f"got {int((~is_right).sum())} of {is_right.numel()} values wrong")
