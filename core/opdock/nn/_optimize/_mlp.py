"""Swaps for feed-forward modules, which fuse an activation with what comes before it.

A projection that is wrapped, as by LoRA, or has hooks is still called as a module.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module, Sequential

from opdock import ops
from opdock.nn._optimize._checking import (
    Probe,
    agree,
    can_be_checked,
    draw,
    holds,
    inputs,
    stand_in,
)
from opdock.nn._optimize._layers import Gelu, factors_of, find_gelu, layout_of
from opdock.nn._optimize._swap import (
    NOTHING,
    Finding,
    Settings,
    Swap,
    has_kernel,
    is_ordinary,
    may_be_bypassed,
    names_in,
    only_tensor,
    own_attributes,
    reads_only_settings,
    swap_of,
)
from opdock.ops import _linear

_WIDTH = 16
_GATING = {"torch", "nn", "functional", "F", "silu", "sigmoid", "chunk"}
_SCALES = (0.01, 1.0, 30.0, 1000.0)


def _projections(module: Module) -> list[str]:
    """The children that have a matrix for a weight, if no other part of the module holds state."""
    if not all(map(can_be_checked, module.children())):
        return []
    names = [name for name, child in module.named_children() if list(child.parameters())]
    weights = (getattr(module._modules[name], "weight", None) for name in names)
    if not all(isinstance(each, Tensor) and each.dim() == 2 for each in weights):
        return []
    others = (child for name, child in module.named_children() if name not in names)
    has_state = module._parameters or module._buffers or any(list(c.buffers()) for c in others)
    return [] if has_state else names


def _names_only(module: Module, others: Collection[str] = ()) -> bool:
    """Whether `forward` names only its children and `others`.

    A trial run would miss checkpointing, a hook or a branch on a shape, but each needs a name.
    """
    if type(module).forward is Sequential.forward:
        return True
    return names_in(module) <= {*module._modules, *others} and reads_only_settings(module)


class _OfChildren(Swap):
    def __init__(self, module: Module, bypassed: Sequence[str]) -> None:
        self._settings, self._names = Settings(module), list(module._modules)
        self._bypassed = {name: Settings(module.get_submodule(name)) for name in bypassed}

    def still_fits(self, module: Module) -> bool:
        children: Any = module._modules
        return (
            self._settings.hold_for(module)
            and list(children) == self._names
            and all(
                settings.hold_for(children[name]) and may_be_bypassed(children[name])
                for name, settings in self._bypassed.items()
            )
        )


class Gated(_OfChildren):
    """`down(silu(gate(x)) * up(x))`. One projection may give both the gate and the up half."""

    op = "swiglu"

    def __init__(self, module: Module, first: Sequence[str], down: str) -> None:
        super().__init__(module, [name for name in module._modules if name not in (*first, down)])
        self._first, self._down = first, down
        self.forms = {"activations": "ops.swiglu"}

    def run(self, module: Any, x: Tensor) -> Any:
        sources = [module._modules[name](x) for name in self._first]
        down = module._modules[self._down]
        # The product is a sixth of what a layer keeps for the backward pass, and quick to make.
        if all(map(is_ordinary, sources)) and sources[0].requires_grad and may_be_bypassed(down):
            width = sum(each.size(-1) for each in sources) // 2
            if factors := factors_of(down, sources[0], width):
                return _linear.linear_of(ops.swiglu, sources, *factors)
        return down(ops.swiglu(*sources))

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        x = only_tensor(args, kwargs)
        # For a few rows on the CPU, the op would go to torch, by a longer way.
        if x is None or (x.is_cpu and x.numel() < 32 * x.size(-1)):
            return NotImplemented
        serves = self.still_fits(module) and has_kernel(self.op, x.device)
        return self.run(module, x) if serves else NotImplemented


def find_gated(module: Module, parts: Collection[str]) -> Finding:
    names = _projections(module) if "activations" in parts else []
    functions = [name for name, each in own_attributes(module).items() if callable(each)]
    if len(names) not in (2, 3) or not _names_only(module, [*_GATING, *functions]):
        return NOTHING
    for *first, down in itertools.permutations(names):
        swap = Gated(module, first, down)
        if _is_gated(module, swap, first, down):
            return swap, {}
    return NOTHING


def _is_gated(module: Module, swap: Gated, first: Sequence[str], down: str) -> bool:
    def projection(seed: int, width: int) -> Probe:
        matrix = draw(_WIDTH, width, seed=seed)
        return Probe(lambda x: x @ matrix)

    probes = {name: projection(i, 2 * _WIDTH // len(first)) for i, name in enumerate(first)}
    made = stand_in(module, **probes, **{down: projection(9, _WIDTH)})
    pair = (lambda x: swap.run(made, x)), made.forward
    return holds(made, lambda: all(agree(*pair, x) for x in inputs(_WIDTH, _SCALES)))


class Chain(_OfChildren):
    """Children that run one after another. A linear layer's bias moves into the GELU after it."""

    op = "bias_gelu"

    def __init__(self, module: Module, order: Sequence[str], place: int, gelu: Gelu) -> None:
        super().__init__(module, order[place : place + 2])
        self._order, self._place, self._gelu = order, place, gelu
        self.forms = {"activations": f"the bias of {order[place]} in ops.bias_gelu"}

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        x = only_tensor(args, kwargs)
        if x is None or not _linear.may_gain(x) or not self.still_fits(module):
            return NotImplemented
        children: list[Any] = [module._modules[name] for name in self._order]
        for child in children[: self._place]:
            x = child(x)
        x = self._pair(children[self._place], children[self._place + 1], x)
        for child in children[self._place + 2 :]:
            x = child(x)
        return x

    def _pair(self, layer: Module, activation: Module, x: Any) -> Any:
        factors = is_ordinary(x) and factors_of(layer, x, x.size(-1))
        if not (factors and swap_of(activation) and has_kernel(self.op, x.device)):
            return activation(layer(x))
        return self._gelu.run(activation, _linear.linear(x, factors[0], None), factors[1])


def find_chain(module: Module, parts: Collection[str]) -> Finding:
    if "activations" not in parts or not (_projections(module) and _names_only(module)):
        return NOTHING
    gelus = {name: find_gelu(child, parts)[0] for name, child in module.named_children()}
    order = _order_of_children(module) if any(gelus.values()) else []
    for place, (name, after) in enumerate(itertools.pairwise(order)):
        layer, gelu = module.get_submodule(name), gelus.get(after)
        has_bias = layer._parameters.get("bias") is not None
        if isinstance(gelu, Gelu) and has_bias and layout_of(layer) is not None:
            return Chain(module, order, place, gelu), {}
    return NOTHING


def _order_of_children(module: Module) -> list[str]:
    """Empty unless `forward` does nothing but hand each child the last one's result."""
    orders: list[list[str]] = []
    results: list[Tensor] = []

    def probe(name: str) -> Probe:
        def answer(x: Tensor) -> Tensor:
            orders[-1].append(name if x is results[-1] and not x._version else "")
            results.append(draw(2, 3, _WIDTH))
            return results[-1]

        return Probe(answer)

    made = stand_in(module, **{name: probe(name) for name in module._modules})

    def is_chain() -> bool:
        orders.append([])
        results.append(draw(2, 3, _WIDTH))
        result = made.forward(results[-1])
        return result is results[-1] and not result._version and all(orders[-1])

    return orders[0] if holds(made, is_chain) and orders[0] == orders[1] else []
