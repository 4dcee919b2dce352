"""How a definition states its inputs: for the first-use check, `opdock check` and `opdock bench`.

An op's `examples` are `Form`s, `Contest`s or `Arguments`, which `opdock.testing` makes into cases,
or else functions that take a device and a number of elements and give `Case`s.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.ops._definition import Definition, Kernel, Trial
from opdock.ops._reference_gradient import is_differentiable
from opdock.ops._tensors import mapped, tensors_in

#: Makes a new tensor of normal numbers, given its shape.
Draw = Callable[..., Tensor]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WIDTH = 603  # for trials: longer than a warp takes in one step, and no multiple of a vector's width
CHECKED = 100_003  # for checks: enough for threads to share, and no such multiple either
_SMALL = 4096


class Rivals(NamedTuple):
    ours: Callable[[], object]
    torch: Callable[[], object]
    # The fewest bytes that any implementation must move.
    read: int
    written: int


class Case(NamedTuple):
    title: str
    check: Callable[[], None]  # raises OpdockError if the result is wrong
    prepare: Callable[[], Rivals]


class Form(NamedTuple):
    """One way to call a differentiable op, and the same in eager torch."""

    title: str
    ours: Callable[..., Any]
    torch: Callable[..., Any]
    #: Takes a `Draw`, rows and a width. Gives the arguments that have gradients, then the others.
    arguments: Callable[[Draw, int, int], tuple[Sequence[Tensor], Sequence[Tensor]]]
    #: What both passes must move together, in multiples of the first argument's bytes.
    reads: float = 3
    writes: float = 2


class Contest(NamedTuple):
    """A class of `opdock.optim`, beside one in plain torch."""

    ours: str
    torch: Callable[..., torch.optim.Optimizer]
    passes: tuple[int, int]  # a step's reads, and its writes, of a tensor of the parameter's size
    options: Mapping[str, Any]  # for the check: large enough to show in 16 bits
    also_clipped: bool = False


class Arguments(NamedTuple):
    """Tuples of arguments for a device, on which an op is compared with its own reference."""

    on: Callable[[torch.device], Iterable[tuple[Any, ...]]]


def on_drawn_inputs(run: Callable[[Kernel, Draw], Any]) -> Trial:
    """`run` calls a kernel and returns all that it wrote. The reference runs on the CPU."""

    def trial(
        op: Definition, kernel: Kernel, device: torch.device, dtypes: Sequence[torch.dtype]
    ) -> Iterator[tuple[Any, Any]]:
        for dtype in dtypes:
            yield run(kernel, _drawer(device, dtype)), run(op.reference, _drawer("cpu", dtype))

    return trial


def both_passes(samples: Callable[[Draw], tuple[Sequence[Any], Sequence[Any]]]) -> Trial:
    """`samples` gives small arguments for the forward kernel, and for the backward one."""

    def trial(op: Definition, *where: Any) -> Iterable[tuple[Any, Any]]:
        def run(kernel: Kernel, draw: Draw) -> tuple[Any, Any]:
            assert op.backward is not None
            forward, backward = samples(draw)
            return kernel(*forward), getattr(kernel, "backward", op.backward.reference)(*backward)

        return on_drawn_inputs(run)(op, *where)

    return trial


def widths_for(device: torch.device, odd: int) -> list[int]:
    """A GPU's row kernel has other code for rows that are aligned."""
    return [odd] if device.type == "cpu" else [odd, odd + -odd % 16]


def over_rows(*samples: Callable[..., tuple[Sequence[Any], Sequence[Any]]]) -> Trial:
    """`both_passes`, for `samples` that also take a `width`."""

    def trial(op: Definition, kernel: Kernel, device: torch.device, *rest: Any) -> Iterator[Any]:
        for each, width in itertools.product(samples, widths_for(device, WIDTH)):
            yield from both_passes(partial(each, width=width))(op, kernel, device, *rest)

    return trial


def differentiated(
    function: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The results, and each differentiable argument's gradient, when the results' are `values`."""
    arguments = mapped(lambda x: x.detach().requires_grad_(is_differentiable(x)), list(arguments))
    # These hooks take the place of any that the program has set, as checkpointing does.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        results = tensors_in([function(*arguments)])
    varied, outputs = (
        [x for x in each if x.requires_grad] for each in (tensors_in(arguments), results)
    )
    grads = [values(each.shape, each.dtype, each.device, 0) for each in outputs]
    return results, list(torch.autograd.grad(outputs, varied, grads, materialize_grads=True))


def _drawer(device: torch.device | str, usual: torch.dtype) -> Draw:
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(*shape: int, dtype: torch.dtype = usual, positive: bool = False) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values.abs() + 1 if positive else values).to(dtype).to(device)

    return draw


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """Normal numbers. A large tensor repeats them, since drawing is slower than any op."""
    size = math.prod(shape)
    generator = torch.Generator().manual_seed(seed)
    pattern = torch.randn(min(size, CHECKED), generator=generator, device="cpu")
    return (
        pattern.to(device, dtype)
        .repeat(-(-size // max(1, len(pattern))))[:size]
        .clone()
        .view(shape)
    )


def parameters(sizes: list[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The same parameters and gradients on every call."""
    params: list[Tensor] = []
    for index, size in enumerate(sizes):
        params.append(torch.nn.Parameter(values((size,), dtype, device, 2 * index)))
        params[-1].grad = values((size,), dtype, device, 2 * index + 1)
    return params


def grads_of(params: list[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def tensor_lists(elements: int) -> Iterator[tuple[str, list[int], torch.dtype]]:
    """Titles, sizes and dtypes: one large tensor in each dtype, then many small ones."""
    many = [_SMALL] * max(1, min(1000, elements // _SMALL // 16))
    for sizes, dtype in [*(([elements], each) for each in DTYPES), (many, torch.float32)]:
        yield f"{len(sizes)} x {sizes[0]:,} {name_of(dtype)}", sizes, dtype


def require_close(
    op: str, result: Tensor, exact: Tensor, dtype: torch.dtype, what: str = "values"
) -> None:
    tolerance = 8 * torch.finfo(dtype).eps
    close = torch.isclose(result.cpu().double(), exact, rtol=tolerance, atol=tolerance / 8)
    if not close.all():
        raise OpdockError(
            f"{op} gives wrong results for {dtype} on {result.device}.",
            found=f"{int((~close).sum())} of {close.numel()} {what} differ from float64 torch",
            fix="report this, with the output of `opdock report`",
        )
