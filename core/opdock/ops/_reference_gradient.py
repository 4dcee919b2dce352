"""The gradient of an op that has no backward kernel: run its reference again, and differentiate."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from opdock._torch_state import RandomState
from opdock.errors import OpdockError
from opdock.ops import _tensors


def is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def pull_back(
    name: str,
    reference: Callable[..., Any],
    arguments: Sequence[Any],
    grads: Sequence[Any],
    drawn_from: RandomState | None = None,
) -> list[Tensor]:
    """A gradient for each differentiable tensor. `drawn_from` replays the forward pass's draws."""
    leaves, shape = tree_flatten(list(arguments))
    varied = [place for place, each in enumerate(leaves) if is_differentiable(each)]
    inputs = [leaves[place] for place in varied]
    smooth_results: list[int] = []

    def forward(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(varied, tensors, strict=True))
        inputs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], shape)
        results = tree_leaves(reference(*inputs))
        smooth_results[:] = [place for place, each in enumerate(results) if is_differentiable(each)]
        return [results[place] for place in smooth_results]

    def gradients() -> list[Tensor]:
        pull = torch.func.vjp(forward, *inputs)[1]
        return list(pull([grads[place] for place in smooth_results]))

    if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot trace a mode
        return gradients()
    replay = drawn_from.replayed() if drawn_from else contextlib.nullcontext()
    with torch._C._DisableAutocast(), replay:
        with _Draws(ignores_default=bool(drawn_from)) as draws:
            found = gradients()
        if not draws.reach(found):
            return found
        if None not in draws.states and all(map(_tensors.is_plain, inputs)):
            with _Draws(ignores_default=bool(drawn_from)) as again:
                forward(*inputs)
            if again.states == draws.states:  # it seeds a generator of its own each time
                return found
    raise OpdockError(
        f"{name} has no gradient here, since its reference draws random numbers.",
        found=f"the backward pass runs it again, and {draws.first} would draw others",
        fix="pass the random numbers in as a tensor; or return them, give the op backward=, and "
        "give it a kernel for this device",
    )


class _Draws(TorchDispatchMode):
    """Follows random numbers from the ops that draw them, through all that is made of them."""

    supports_higher_order_operators = True

    def __init__(self, ignores_default: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ignores_default = ignores_default
        self.first = ""
        self.states: list[Any] = []  # of each draw's generator; None for the default one
        self._memory: set[Any] = set()
        self._have_escaped = False  # as Python numbers, which cannot be followed

    def reach(self, values: Any) -> bool:
        return bool(self.first) and (self._have_escaped or not self._memory.isdisjoint(_in(values)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = self._note_draw(func, args, kwargs) or self.reach((args, kwargs))
        result = func(*args, **kwargs)
        if is_random:
            self._memory.update(_in(result))
            self._have_escaped |= func is torch.ops.aten._local_scalar_dense.default
        return result

    def _note_draw(self, func: Any, args: Any, kwargs: Any) -> bool:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return False
        given = {each.name: each.default_value for each in func._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        generator = given.get("generator")
        if given.get("dropout_p") == 0 or False in (given.get("train"), given.get("training")):
            return False
        if generator is None and self._ignores_default:
            return False
        self.first = self.first or str(func)
        with torch.utils._python_dispatch._disable_current_modes():
            self.states.append(generator and generator.get_state().tolist())
        return True


def _in(values: Any) -> list[Any]:
    """The storages of these tensors, which views and in-place ops share."""
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return [each.untyped_storage() for each in tensors if _tensors.is_strided(each)]
