"""Dense matrix products, by the fastest of the engines that torch already has.

Which that is depends on the processor, and not just on its vendor. So each process measures them,
once for each dtype and for each layout that a layer's forward and backward passes use.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from opdock import _settings
from opdock._torch_state import isolated_torch_state
from opdock.errors import OpdockError
from opdock.ops._dispatch import is_traced
from opdock.ops._tensors import NATIVE_DTYPES

#: Whether each factor is transposed. `torch.nn.Linear` has them in this order.
LAYOUTS = {
    "forward": (False, True),
    "input's gradient": (False, False),
    "weight's gradient": (True, False),
}
#: With less work than this, choosing would cost more than any engine could gain.
LEAST_MACS = 1 << 23
LEAST_ROWS = 16  # fewer are bound by memory, which the measurement does not show
_TILE = 1 << 20  # elements of a result that malloc still reuses, and the cache still holds
_MEASURED = (512, 768, 768)
_LEAD = 1.1  # an engine must win by this much, or noise would decide


def _torchs(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def _onednns(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN has only a slow kernel for a weight with gaps, and does not read a bias's stride.
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, weight, bias, "none", [], "")  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Engine:
    name: str
    run: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    #: Multiplies 16-bit tensors in fp32, for processors that have no instructions for them.
    widens: bool = False

    def unrounded(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.widens:
            return self.run(a.float(), b.float(), None if bias is None else bias.float())
        return self.run(a, b, bias)

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        result = self.unrounded(a, b, bias)
        return result.to(a.dtype) if self.widens else result


TORCH = Engine("torch", _torchs)
ENGINES = (
    TORCH,
    Engine("torch-fp32", _torchs, widens=True),
    Engine("onednn", _onednns),
    Engine("onednn-fp32", _onednns, widens=True),
)


def multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, for plain matrices of one dtype, with autograd and autocast off."""
    return _engine_for(a, b)(a, b, bias)


def multiply_into(out: Tensor, a: Tensor, b: Tensor, adds: bool = False) -> None:
    """Write `a @ b` to `out`, or add it. `out` may have more bits than the factors."""
    engine = _engine_for(a, b)
    if engine is TORCH and out.dtype == a.dtype:
        out.addmm_(a, b, beta=adds)
        return
    # These engines allocate their result, and faulting in a large one takes longer than a copy.
    axis = int(out.size(1) > out.size(0))
    step = max(_TILE // out.size(1 - axis), 256) if out.is_cpu else out.size(axis)
    for start in range(0, out.size(axis), step):
        part = slice(start, start + step)
        tile = engine.unrounded(a, b[:, part]) if axis else engine.unrounded(a[part], b)
        target = out[:, part] if axis else out[part]
        (target.add_ if adds else target.copy_)(tile)


def working_dtype(a: Tensor, columns: int, layout: str) -> torch.dtype:
    """For a right factor that is yet to be made: fp32 if the engine would widen it anyway."""
    if not a.is_cpu or a.dtype == torch.float32:
        return a.dtype
    is_small = a.numel() * columns < LEAST_MACS  # too small to be worth a measurement
    return torch.float32 if is_small or choose(a.dtype, LAYOUTS[layout]).widens else a.dtype


def is_all_torch(dtype: torch.dtype) -> bool:
    """Whether no pass of a linear layer on the CPU would gain anything here."""
    return all(choose(dtype, layout) is TORCH for layout in LAYOUTS.values())


def _engine_for(a: Tensor, b: Tensor) -> Engine:
    if not a.is_cpu or min(a.shape) < LEAST_ROWS or a.numel() * b.size(1) < LEAST_MACS:
        return TORCH
    if is_traced():  # a FLOP counter knows torch's products
        return TORCH
    is_transposed = a.stride(1) != 1
    return choose(a.dtype, (is_transposed, not is_transposed and b.stride(1) != 1))


def choose(dtype: torch.dtype, layout: tuple[bool, bool]) -> Engine:
    """The CPU's engine for large products."""
    name = _settings.matmul()
    if name is None and torch.are_deterministic_algorithms_enabled():
        name = TORCH.name
    if dtype not in NATIVE_DTYPES:
        return TORCH
    has_onednn = torch._C._get_mkldnn_enabled()
    return _pinned(name, dtype) if name else _fastest(dtype, layout, has_onednn)


@functools.cache
def usable(dtype: torch.dtype) -> tuple[Engine, ...]:
    def works(engine: Engine) -> bool:
        try:
            ones = torch.ones(2, 2, dtype=dtype, device="cpu")
            return bool((engine(ones, ones) == 2).all())
        except (AttributeError, RuntimeError):  # no oneDNN, or none for this dtype here
            return False

    with isolated_torch_state():
        return tuple(e for e in ENGINES if not (e.widens and dtype == torch.float32) and works(e))


@functools.cache
def _pinned(name: str, dtype: torch.dtype) -> Engine:
    engines = {each.name: each for each in usable(dtype)}
    for close in (name, f"{name}-fp32", name.removesuffix("-fp32")):
        if close in engines:
            return engines[close]
    raise OpdockError(
        f"OPDOCK_MATMUL={name} cannot be used.",
        found=f"torch {torch.__version__} has no oneDNN here",
        fix="set it to torch, or unset it",
    )


@functools.cache
def _fastest(dtype: torch.dtype, layout: tuple[bool, bool], has_onednn: bool) -> Engine:
    engines = [each for each in usable(dtype) if has_onednn or each.run is not _onednns]
    if len(engines) == 1:
        return TORCH
    with isolated_torch_state():
        # A slow engine can be a hundred times slower, so a small trial comes first.
        seconds = _timed(engines, dtype, layout, (128, 256, 256), rounds=3)
        engines = [each for each in engines if seconds[each] < 5 * min(seconds.values())]
        seconds = _timed(engines, dtype, layout, _MEASURED, rounds=5)
    return min(seconds, key=lambda each: seconds[each] / (_LEAD if each is TORCH else 1))


def _timed(
    engines: list[Engine],
    dtype: torch.dtype,
    layout: tuple[bool, bool],
    sizes: tuple[int, int, int],
    rounds: int,
) -> dict[Engine, float]:
    """Each engine's best time. They take turns, so that other work on the machine hits all."""
    a, b = (
        torch.full(shape[::-1], 0.5, dtype=dtype, device="cpu").t()
        if is_transposed
        else torch.full(shape, 0.5, dtype=dtype, device="cpu")
        for shape, is_transposed in zip((sizes[:2], sizes[1:]), layout, strict=True)
    )
    best = dict.fromkeys(engines, math.inf)
    for engine in engines * rounds:
        start = time.perf_counter()
        engine(a, b)
        best[engine] = min(best[engine], time.perf_counter() - start)
    return best
