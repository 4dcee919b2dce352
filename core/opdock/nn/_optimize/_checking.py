"""Tells what a module computes, by running a stand-in for it on small inputs.

A stand-in has random float64 parameters on the CPU. So a check never touches the model, runs no
kernel, works for sharded and meta models, and is not fooled by weights that are still 0 or 1.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from opdock import _signals
from opdock._torch_state import RandomState
from opdock.nn._optimize._swap import own_attributes, reads_only_settings
from opdock.ops._examples import differentiated, values
from opdock.ops._tensors import tensors_in

_CPU = torch.device("cpu")
_CONTAINERS = (list, dict, set, deque)
_TOLERANCE = 2e-5  # many modules compute in fp32, whatever they are given


def draw(*shape: int, seed: int = 0) -> Tensor:
    return values(shape, torch.float64, _CPU, seed)


def inputs(width: int, scales: Sequence[float]) -> Iterator[Tensor]:
    """Of each usual rank. Each row has its own scale, so that an epsilon or a clamp shows."""
    column = torch.tensor(scales, dtype=torch.float64, device=_CPU).unsqueeze(1)
    for leading in ((), (2,), (2, 3)):
        yield (draw(*leading, len(scales), width, seed=len(leading)) + 0.5) * column


def can_be_checked(module: Module) -> bool:
    tensors = tensors_in([*module._parameters.values(), *module._buffers.values()])
    return not (isinstance(module, torch.jit.ScriptModule) or any(map(is_lazy, tensors)))


def stand_in(module: Module, **children: Module) -> Module:
    """A copy with no hooks, which shares nothing that its `forward` could change."""
    made = object.__new__(type(module))
    Module.__init__(made)
    for name, value in own_attributes(module).items():
        vars(made)[name] = copy.copy(value) if isinstance(value, _CONTAINERS) else value
    for seed, (name, each) in enumerate(module._parameters.items(), 100):
        made._parameters[name] = None if each is None else draw(*each.shape, seed=seed)  # type: ignore[assignment]
    for name, child in module._modules.items():
        is_copied = child is not None and name not in children
        made._modules[name] = (
            stand_in(module.get_submodule(name)) if is_copied else children.get(name)
        )
    return made


def holds(module: Module, claim: Callable[[], bool], modes: Sequence[bool] = (True, False)) -> bool:
    """Whether a claim about a stand-in holds in each mode, with no randomness or side effect."""
    random_state, before = RandomState([]), _state(module)
    try:
        for is_training in modes:
            for each in module.modules():
                each.training = is_training
            if not claim():
                return False
    except Exception as error:  # it takes other arguments, so it is something else
        _signals.reraise_if_from_handler(error)
        return False
    return _state(module) == before and not random_state.torch_has_drawn()


def _state(module: Module) -> list[Any]:
    return [
        (name, id(value), isinstance(value, _CONTAINERS) and len(value))
        for each in module.modules()
        for name, value in own_attributes(each).items()
    ]


def agree(first: Callable[..., Any], second: Callable[..., Any], *arguments: Any) -> bool:
    """In their results, and in the gradients of their arguments."""
    ours, theirs = (tensors_in(differentiated(each, arguments)) for each in (first, second))
    return len(ours) == len(theirs) and all(map(are_close, ours, theirs))


def are_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.detach().double(), second.detach().double()
    size = second.abs().amax(-1, keepdim=True)
    return bool(((first - second).abs() <= _TOLERANCE * size).all())


def computes(module: Module, form: Callable[..., Any], samples: Sequence[Tensor]) -> bool:
    """Whether `form(stand_in, x)` is the `forward` of a module that has no children."""
    if not reads_only_settings(module):
        return False
    made = stand_in(module)
    names = [name for name, each in made._parameters.items() if each is not None]
    parameters = [made._parameters[name] for name in names]

    def with_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(x: Tensor, *given: Any) -> Any:
            made._parameters.update(zip(names, given, strict=True))
            result = function(made, x.clone())
            return result if isinstance(result, Tensor) else None

        return call

    pair = with_parameters(form), with_parameters(type(module).forward)
    return holds(made, lambda: all(agree(*pair, x, *parameters) for x in samples))


def has_usual_dtypes(module: Module, x: Tensor, follows_autocast: bool = False) -> bool:
    """Whether bf16 gives bf16, and under autocast fp32 gives what it does in torch's own layer."""
    made, narrow = stand_in(module), torch.bfloat16

    def gives(dtype: torch.dtype, is_autocast: bool) -> torch.dtype:
        made._parameters.update(tree_map_only(Tensor, lambda p: p.to(dtype), made._parameters))
        with torch.autocast("cpu", narrow, enabled=is_autocast, cache_enabled=False):
            return made.forward(x.to(dtype)).dtype  # type: ignore[no-any-return]

    wanted = narrow, narrow if follows_autocast else torch.float32
    return holds(made, lambda: (gives(narrow, False), gives(torch.float32, True)) == wanted)


class Probe(Module):
    """Stands in for a child, and hands its arguments to a function."""

    def __init__(self, answer: Callable[..., Any]) -> None:
        super().__init__()
        self.answer = answer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.answer(*args, **kwargs)
