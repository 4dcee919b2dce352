"""Tests each capability that a device claims. `absent` does no harm, and is not tested."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from opdock import Accelerator
from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.testing._conformance.subject import Subject

# torch computes these on any processor, so only the system's list of features can refute `native`.
_FEATURES = {"bf16": "bf16", "fp16": "fp16|asimdhp", "fp8": "fp8|f8fma"}
CPUINFO = Path("/proc/cpuinfo")
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class _FalseClaim(Exception):
    pass


def check(subject: Subject, name: str) -> str:
    accelerator = subject.accelerator()
    seen = []
    for torch_device, device in subject.torch_devices().items():
        claim = accelerator.capabilities(device)[name]
        is_native = claim.support == "native"
        if claim.support == "absent":
            continue
        try:
            with accelerator.use_device(device):
                TRIALS[name](accelerator, torch_device, is_native)
            if is_native and torch_device.type == "cpu" and name in _FEATURES:
                _require_feature(name)
        except Exception as error:
            raise OpdockError(
                f"{name} is claimed as {claim.support} on {torch_device} "
                f"({claim.reason}), falsely.",
                found=str(error)
                if isinstance(error, _FalseClaim)
                else describe_exception(error)[:500],
                fix="claim less in opdock_capabilities: 'emulated' if it works, else 'absent'",
            ) from None
        seen.append(f"{claim.support} on {torch_device}")
    return f"{', '.join(seen)}, and it works" if seen else "not claimed"


def _require_feature(name: str) -> None:
    with contextlib.suppress(OSError):
        text = CPUINFO.read_text(errors="replace")
        features = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
        if features and not re.search(_FEATURES[name], features[1]):
            raise _FalseClaim(f"/proc/cpuinfo lists no {name} instructions, so torch emulates it")


def _matrix(size: int = 64) -> Tensor:
    return torch.randn(size, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def _require_near(result: Tensor, exact: Tensor, tolerance: float) -> None:
    error = float((result.cpu().double() - exact).norm() / exact.norm())
    if not error <= tolerance:
        raise _FalseClaim(f"a result's relative error is {error:.2g}; the most is {tolerance:.2g}")


def _arithmetic(
    dtype: torch.dtype, _: Accelerator, torch_device: torch.device, is_native: bool
) -> None:
    x = _matrix().to(dtype)
    there, exact = x.to(torch_device), x.double()
    _require_near(there @ there + there, exact @ exact + exact, 16 * torch.finfo(dtype).eps)


def _tf32(_: Accelerator, torch_device: torch.device, is_native: bool) -> None:
    x, before = _matrix(512).float().to(torch_device), torch.get_float32_matmul_precision()
    products = []
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            products.append(x @ x)
    finally:
        torch.set_float32_matmul_precision(before)
    if torch.equal(*products):
        raise _FalseClaim("torch.set_float32_matmul_precision('high') does not change a product")
    _require_near(products[1], products[0].cpu().double(), 2**-9)


def _fp8(_: Accelerator, torch_device: torch.device, is_native: bool) -> None:
    def attempt(dtype: torch.dtype) -> None:
        x, one = _matrix().float().to(dtype), torch.ones((), device=torch_device)
        there = x.to(torch_device)
        if is_native:
            product = torch._scaled_mm(there, there.t(), one, one, out_dtype=torch.bfloat16)
        else:
            product = there.float() @ there.float().t()
        _require_near(product, x.double() @ x.double().t(), 2**-6)

    try:
        attempt(_FP8[0])
    except Exception:  # a device has one family of formats or the other
        attempt(_FP8[1])


def _graphs(accelerator: Accelerator, torch_device: torch.device, is_native: bool) -> None:
    x = torch.ones(8, device=torch_device)
    graph = accelerator.capture_graph(lambda: x * 2)
    if is_native and not graph.native:
        raise _FalseClaim(
            f"torch records no graphs on {torch_device.type}; a replay calls the function again"
        )
    x.fill_(3)
    _require_near(graph.replay(), torch.full((8,), 6.0).double(), 0)


def _triton(_: Accelerator, torch_device: torch.device, is_native: bool) -> None:
    from opdock.testing._conformance.triton_kernel import doubled

    x = _matrix(8).float().flatten()
    _require_near(doubled(x.to(torch_device)), 2 * x.double(), 0)


TRIALS: dict[str, Callable[[Accelerator, torch.device, bool], None]] = {
    "bf16": partial(_arithmetic, torch.bfloat16),
    "fp16": partial(_arithmetic, torch.float16),
    "fp64": partial(_arithmetic, torch.float64),
    "tf32": _tf32,
    "fp8": _fp8,
    "graphs": _graphs,
    "triton": _triton,
}
