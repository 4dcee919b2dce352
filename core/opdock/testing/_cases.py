"""Makes an op's examples into cases, which are checked against torch and then timed beside it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opdock import optim
from opdock.errors import OpdockError
from opdock.ops._definition import Definition, definition
from opdock.ops._dispatch import kernels_at_any_size
from opdock.ops._examples import (
    CHECKED,
    DTYPES,
    Arguments,
    Case,
    Contest,
    Form,
    Rivals,
    differentiated,
    grads_of,
    name_of,
    parameters,
    require_close,
    tensor_lists,
    values,
    widths_for,
)
from opdock.ops._reference_gradient import is_differentiable
from opdock.ops._schema import Schema
from opdock.ops._tensors import tensors_in

# Rows enough for threads to share, of a width that fills no vector.
_CHECKED_ROWS, _CHECKED_WIDTH = 48, 1402


def cases(name: str, device: torch.device, elements: int) -> Iterator[Case]:
    """`elements` is about the size of the largest tensor that is timed. Checks ignore it."""
    op = definition(name)
    for index, example in enumerate(op.examples):
        if isinstance(example, Form):  # the first in every dtype, and the others in fp32
            yield from _form_cases(
                op.name, example, DTYPES[:1] if index else DTYPES, device, elements
            )
        elif isinstance(example, Contest):
            yield from _contest_cases(op.name, example, device, elements)
        elif isinstance(example, Arguments):
            for arguments in example.on(device):
                title = _title_of(op, tensors_in(arguments))
                check = partial(_check_arguments, op, arguments, device)
                yield Case(title, check, partial(_arguments_rivals, op, arguments))
        else:
            yield from example(device, elements)


# A differentiable op, both passes together, against float64


class Call:
    """A form's arguments at one size, and the gradients that its results are given."""

    def __init__(
        self, form: Form, rows: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        seeds = iter(range(100))

        def draw(*shape: int) -> Tensor:
            return values(shape, dtype, device, next(seeds))

        varied, fixed = form.arguments(draw, rows, width)
        self.varied, self.fixed = [each.requires_grad_() for each in varied], list(fixed)
        self.grads = [draw(*each.shape) for each in self.forward(form.ours)]

    def forward(self, function: Callable[..., Any]) -> Sequence[Tensor]:
        with torch.no_grad():
            return self.recorded(function)

    def recorded(self, function: Callable[..., Any]) -> Sequence[Tensor]:
        results = function(*self.varied, *self.fixed)
        return [results] if isinstance(results, Tensor) else list(results)

    def both(self, function: Callable[..., Any]) -> Sequence[Tensor]:
        """The results, then the gradients."""
        with torch.enable_grad():
            results = self.recorded(function)
        return [*results, *torch.autograd.grad(results, self.varied, self.grads)]


def _form_cases(
    op: str, form: Form, dtypes: Sequence[torch.dtype], device: torch.device, elements: int
) -> Iterator[Case]:
    # A GPU would finish the CPU's size before Python had queued it.
    elements, width = (elements // 16, 2048) if device.type == "cpu" else (elements, 4096)
    rows = max(1, elements // width // 16) * 16
    for dtype in dtypes:
        words = (f"{rows} x {width} {name_of(dtype)}", form.title, "with backward")
        yield Case(
            ", ".join(filter(None, words)),
            partial(check_form, op, form, dtype, device),
            partial(_form_rivals, form, rows, width, dtype, device),
        )


def check_form(op: str, form: Form, dtype: torch.dtype, device: torch.device) -> None:
    for width in widths_for(device, _CHECKED_WIDTH):
        check_form_at(op, form, _CHECKED_ROWS, width, dtype, device)


def check_form_at(
    op: str, form: Form, rows: int, width: int, dtype: torch.dtype, device: torch.device
) -> None:
    with kernels_at_any_size():
        call = Call(form, rows, width, dtype, device)
        ours = call.both(form.ours)
    call.varied = [_exact(each).requires_grad_() for each in call.varied]
    call.fixed, call.grads = [*map(_exact, call.fixed)], [*map(_exact, call.grads)]
    results = len(call.grads)
    for place, (found, exact) in enumerate(zip(ours, call.both(form.torch), strict=True)):
        what = f"result {place}" if place < results else f"gradient {place - results}"
        if found.dtype != dtype and found.dim():  # a loss is fp32
            raise OpdockError(f"{op} gives {found.dtype} as {what}, for {dtype} tensors.")
        # Sums cancel, so an error is judged against the largest value.
        size = 4 * float(exact.detach().abs().max())
        scaled = found.detach().cpu().double() / size, exact.detach() / size
        require_close(op, *scaled, dtype, f"values of {what}")


def _exact(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.double() if tensor.is_floating_point() else tensor


def _form_rivals(
    form: Form, rows: int, width: int, dtype: torch.dtype, device: torch.device
) -> Rivals:
    call = Call(form, rows, width, dtype, device)
    moved = (int(times * call.varied[0].nbytes) for times in (form.reads, form.writes))
    return Rivals(partial(call.both, form.ours), partial(call.both, form.torch), *moved)


# An optimizer, against torch's in float64


def _contest_cases(
    op: str, contest: Contest, device: torch.device, elements: int
) -> Iterator[Case]:
    settings: list[tuple[Any, ...]] = [(*each, None) for each in tensor_lists(elements)]
    if contest.also_clipped:
        settings.append((f"1 x {elements:,} float32, clipped", [elements], torch.float32, 1.0))
    for title, sizes, dtype, clip in settings:
        check = partial(_check_contest, op, contest, dtype, device, clip)
        yield Case(title, check, partial(_contest_rivals, contest, sizes, dtype, device, clip))


def _check_contest(
    op: str, contest: Contest, dtype: torch.dtype, device: torch.device, clip: float | None
) -> None:
    params = parameters([CHECKED, 7], dtype, device)
    twins = [param.detach().cpu().double() for param in params]
    for twin, grad in zip(twins, grads_of(params), strict=True):
        twin.grad = grad.cpu().double()
    ours = getattr(optim, contest.ours)(
        params, max_grad_norm=clip, state_dtype=dtype, **contest.options
    )
    exact = contest.torch(twins, **contest.options)
    ours.step()
    if clip:
        torch.nn.utils.clip_grad_norm_(twins, clip)
    exact.step()
    for param, twin in zip(params, twins, strict=True):
        require_close(op, param.detach(), twin, dtype)
        for name in exact.state[twin].keys() - {"step"}:
            require_close(
                op, ours.state[param][name], exact.state[twin][name], dtype, f"values of {name}"
            )
    if dtype == torch.bfloat16:
        _check_stochastic_rounding(op, contest, device)


def _check_stochastic_rounding(op: str, contest: Contest, device: torch.device) -> None:
    """The step is too small to show in bf16, unless it is rounded at random."""
    param = torch.ones(4096, dtype=torch.bfloat16, device=device)
    twin = torch.ones(1, dtype=torch.float64, device="cpu")
    param.grad, twin.grad = torch.ones_like(param), torch.ones_like(twin)
    getattr(optim, contest.ours)([param], lr=2**-10, stochastic_rounding=True).step()
    contest.torch([twin], lr=2**-10).step()
    moved, wanted = 1 - float(param.cpu().double().mean()), 1 - float(twin)
    if not 0.75 < moved / wanted < 1.25:
        raise OpdockError(
            f"{op} does not round stochastically on {device}.",
            found=f"with stochastic_rounding, bf16 weights moved by {moved:.2g}, not {wanted:.2g}",
        )


def _contest_rivals(
    contest: Contest, sizes: list[int], dtype: torch.dtype, device: torch.device, clip: float | None
) -> Rivals:
    ours = getattr(optim, contest.ours)(
        parameters(sizes, dtype, device), max_grad_norm=clip, state_dtype=dtype
    )
    params = parameters(sizes, dtype, device)
    # Made on first use, so that a refusal costs only torch's side.
    theirs = cache(partial(fastest, contest.torch, params))

    def torch_step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        theirs().step()

    (reads, writes), size = contest.passes, sum(sizes) * dtype.itemsize
    return Rivals(ours.step, torch_step, (reads + bool(clip)) * size, writes * size)


def fastest(kind: Callable[..., Any], params: list[Tensor]) -> Any:
    """Which optimizers torch fuses depends on its release and the device, so one step is tried."""
    if "fused" not in inspect.signature(kind).parameters:
        return kind(params)
    try:
        kind(parameters([1], params[0].dtype, params[0].device), fused=True).step()
    except Exception:
        return kind(params, foreach=True)
    return kind(params, fused=True)


# A user's op, against its own reference


def _outcome(op: Definition, function: Any, arguments: Sequence[Any]) -> list[Tensor]:
    """The results, and the gradients if the op has a backward pass of its own."""
    if op.backward is None:
        return tensors_in([function(*arguments)])
    return tensors_in(differentiated(function, arguments))


def _title_of(op: Definition, tensors: Sequence[Tensor]) -> str:
    words = [str(tuple(each.shape)) for each in tensors]
    dtypes = dict.fromkeys(each.dtype for each in tensors)
    words += [name_of(each) for each in dtypes if each != torch.float32]
    is_served = op.dtypes is None or dtypes.keys() <= set(op.dtypes)
    return ", ".join(words) + ("" if is_served else " (not in dtypes: the reference)")


def _named_outcome(op: Definition, function: Any, arguments: Sequence[Any]) -> dict[str, Any]:
    """The arguments count too, since an op may change them."""
    arguments = tree_map_only(Tensor, Tensor.clone, arguments)
    outcome = _outcome(op, function, arguments)
    pairs = zip(Schema(op.schema).names, arguments, strict=False)
    tensors = [(name, each) for name, value in pairs for each in tensors_in([value])]
    varied = [name for name, each in tensors if op.backward and is_differentiable(each)]
    names = [f"result {place}" for place in range(len(outcome) - len(varied))]
    names += [f"the gradient of {name}" for name in varied]
    named: dict[str, list[Tensor]] = {}
    for name, tensor in (*zip(names, outcome, strict=True), *tensors):
        named.setdefault(name, []).append(tensor)
    return {name: each[0] if len(each) == 1 else each for name, each in named.items()}


def _check_arguments(op: Definition, arguments: Sequence[Any], device: torch.device) -> None:
    found, wanted = (_named_outcome(op, f, arguments) for f in (op.function, _reference_of(op)))
    try:
        torch.testing.assert_close(found, wanted, equal_nan=True)
    except AssertionError as error:
        raise OpdockError(
            f"{op.name} differs from its reference on {device}.", found=str(error)
        ) from None


def _arguments_rivals(op: Definition, arguments: Sequence[Any]) -> Rivals:
    ours, theirs = (
        partial(_outcome, op, each, arguments) for each in (op.function, _reference_of(op))
    )
    moved = (sum(x.nbytes for x in each) for each in (tensors_in(arguments), theirs()))
    return Rivals(ours, theirs, *moved)


def _reference_of(op: Definition) -> Callable[..., Any]:
    """An example may leave out arguments that have defaults."""
    schema = Schema(op.schema)
    return lambda *arguments: op.reference(*schema.converted(arguments))
