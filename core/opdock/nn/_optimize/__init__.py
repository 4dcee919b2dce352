"""`optimize`, and the calls that explain and undo it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch.nn import Module

from opdock import _log
from opdock._text import listing
from opdock.nn._optimize._checking import can_be_checked
from opdock.nn._optimize._forward import find, install, installed, uninstall
from opdock.nn._optimize._generation import Generation
from opdock.nn._optimize._loss import Loss, head_of
from opdock.nn._optimize._report import Explanation, entries_for
from opdock.nn._optimize._swap import HEAD, PARTS, Finding, Settings, own_attributes

M = TypeVar("M", bound=Module)

_HAS_FORWARD = "something else has replaced its forward; call optimize before that"


def optimize(model: M, *, skip: str | Iterable[str] = ()) -> M:
    """Change a model in place, so that each part that opdock knows runs in its fastest form.

    Parameters, classes and the state dict stay as they are. A second call replaces the first.

    Args:
        skip: what to leave alone. Each is a part ("norms", "activations", "rotary", "attention",
            "linear", "loss" or "generation"), or the name of a submodule, which stands for all
            that it holds.
    """
    modules = _modules(model)
    names = [skip] if isinstance(skip, str) else list(skip)
    everything = dict(model.named_modules(remove_duplicate=False))
    if unknown := [each for each in names if each not in PARTS and each not in [*everything]]:
        raise ValueError(
            f"skip has {unknown[0]!r}, which is neither a part nor a submodule of this model; "
            f"the parts are {listing(PARTS)}"
        )
    skipped = {each for name in names if name not in PARTS for each in everything[name].modules()}
    chosen = [each for each in modules.values() if each not in skipped]
    plan = list(_plan(chosen, tuple(part for part in PARTS if part not in names)))

    changes = {module: (parts, swap) for module, parts, (swap, _) in plan if swap is not None}
    for module in modules.values():
        if module in changes:
            install(module, *changes[module])
        else:
            uninstall(module)
    if not changes:
        name = type(model).__name__
        _log.warn(f"optimize left this {name} unchanged: no part has a faster form; see explain()")
    return model


def unoptimize(model: M) -> M:
    """Undo `optimize`, in place."""
    for module in _modules(model).values():
        uninstall(module)
    return model


def explain(model: Module) -> Explanation:
    """What `optimize` has changed in a model, and why it has left the rest. Print the result."""
    modules = _modules(model)
    findings = {module: finding for module, _, finding in _plan([*modules.values()], PARTS)}
    entries = (entries_for(name, module, findings[module]) for name, module in modules.items())
    return Explanation(each for found in entries for each in found)


def _modules(model: Module) -> dict[str, Module]:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return dict(model.named_modules())


def _plan(
    modules: Sequence[Module], parts: tuple[str, ...]
) -> Iterator[tuple[Module, tuple[str, ...], Finding]]:
    """Parents come first, so a language model is met before its head."""
    known: dict[Any, Finding] = {}
    heads: set[Module | None] = set()
    for module in modules:
        own = (*parts, HEAD) if module in heads else parts
        if not can_be_checked(module):
            yield module, own, (None, {"": "it is scripted, or its parameters have no shapes yet"})
            continue
        if (key := (_description(module), own)) not in known:
            known[key] = find(module, own)
        swap, reasons = known[key]
        if isinstance(swap, Loss) and (head := head_of(module)) is not None:
            if head not in modules or _has_other_forward(head):
                swap, reasons = None, {"loss": "its head is left alone"}
            else:
                heads.add(head)
        if isinstance(swap, Generation) and not set(module.modules()) <= set(modules):
            swap, reasons = None, {"generation": "a part of it is left alone"}
        if swap is not None and _has_other_forward(module):
            reasons = reasons | dict.fromkeys(swap.forms, _HAS_FORWARD)
            swap = None
        yield module, own, (swap, reasons)


def _has_other_forward(module: Module) -> bool:
    return "forward" in vars(module) and not installed(module)


def _description(module: Module) -> tuple[Any, ...]:
    """Equal for modules that compute the same, so that a model's layers share one check."""
    if not can_be_checked(module):
        return (id(module),)
    scalars = Settings(module).scalars
    objects = {k: id(v) for k, v in own_attributes(module).items() if k not in scalars}
    tensors = {**module._parameters, **module._buffers}.items()
    return (
        type(module),
        *(scalars | objects).items(),
        *((name, x is not None and (x.shape, x.dtype, x.device)) for name, x in tensors),
        *((name, _description(child)) for name, child in module.named_children()),
    )
