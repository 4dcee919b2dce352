"""Finds the formula for an op: the user's first, then ours, then torch's, then a general rule."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils import flop_counter

from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.flops import _elementwise, _fused, _matmul
from opdock.flops._cost import FREE, Cost, Formula
from opdock.flops._tensors import is_dense, tensors_in
from opdock.flops._zero_cost import is_free

AnyOp = OpOverload | HigherOrderOperator
_Registered = TypeVar("_Registered", bound=Formula)

_BUILT_IN = _matmul.FORMULAS | _fused.FORMULAS | _elementwise.FORMULAS
_registered: dict[str, Formula] = {}


def register_formula(op: object) -> Callable[[_Registered], _Registered]:
    """Decorate the formula of an op: `torch.ops.lib.name`, a `custom_op`, or `"lib::name"`.

    The formula takes the op's result and then the op's arguments. It returns a `Cost`, or None
    for a call that it cannot count. It serves every overload, and replaces any earlier formula.
    """
    name = _name_of_target(op)

    def register(formula: _Registered) -> _Registered:
        if not callable(formula):
            raise TypeError(f"the formula for {name} must be a function, not {formula!r}")
        _registered[name] = formula
        return formula

    return register


def _name_of_target(op: object) -> str:
    if isinstance(op, str):
        if not re.fullmatch(r"\w+::\w+", op):
            raise ValueError(f"an op's name has the form 'library::name', not {op!r}")
        return op
    if isinstance(op, CustomOpDef):
        return op._qualname
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, AnyOp):
        return name_of(op)
    raise TypeError(
        f"{op!r} is not a torch.library op; pass torch.ops.library.name, the result of "
        "torch.library.custom_op, or 'library::name'"
    )


def name_of(op: AnyOp) -> str:
    return op._schema.name if isinstance(op, OpOverload) else f"higher_order::{op.name()}"


def formula_for(op: AnyOp) -> Formula | None:
    name = name_of(op)
    if name in _registered:
        return _checked(name, _with_defaults(op, _registered[name]))
    torch_formula = flop_counter.flop_registry.get(getattr(op, "overloadpacket", op))
    if torch_formula and getattr(torch_formula, "__module__", None) != flop_counter.__name__:
        return _checked(name, _from_torch(torch_formula))
    base = _base_name(name)
    if base in _BUILT_IN:
        return _with_defaults(op, _BUILT_IN[base])
    if isinstance(op, OpOverload) and op.namespace == "opdock" and (own := _own_formula(name)):
        return _with_defaults(op, own)
    if torch_formula:
        return _dense_only(_from_torch(torch_formula))
    if isinstance(op, OpOverload) and is_free(op, base):
        return free
    return _with_defaults(op, _elementwise.pointwise) if _is_pointwise(base) else None


def _own_formula(name: str) -> Formula | None:
    from opdock.ops._definition import defined  # late, since most models use none of our ops

    ops = (each for op in defined.values() for each in (op, op.backward) if each)
    op = next((each for each in ops if each.qualified_name == name), None)
    if op is None or op.flops is None:
        return None
    macs, flops = op.macs, op.flops
    return lambda *args, **kw: Cost(macs=macs(*args, **kw), elementwise=flops(*args, **kw))


def free(*_: Any, **__: Any) -> Cost:
    return FREE


def _base_name(name: str) -> str:
    """An op's in-place and list forms share its formula."""
    if not name.startswith("aten::") or name.endswith("__"):
        return name
    return name.replace("::_foreach_", "::").removesuffix("_")


def _is_pointwise(name: str) -> bool:
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    return isinstance(packet, OpOverloadPacket) and any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    )


def _with_defaults(op: AnyOp, formula: Formula) -> Formula:
    """The dispatcher drops arguments that equal their defaults, so put them back.

    `out=` arguments are left out: the formula has them as the result.
    """
    if not isinstance(op, OpOverload):
        return formula
    arguments = op._schema.arguments
    positional = [a.default_value for a in arguments if not a.kwarg_only]
    named = {a.name: a.default_value for a in arguments if a.kwarg_only and not a.is_out}

    def complete(out: Any, /, *args: Any, **kwargs: Any) -> Cost | None:
        options = {name: kwargs.get(name, default) for name, default in named.items()}
        return formula(out, *args, *positional[len(args) :], **options)

    return complete


def _from_torch(flops_of: Callable[..., Any]) -> Formula:
    """torch's formulas count matrix products, at two FLOPs to a MAC."""

    def formula(out: Any, /, *args: Any, **kwargs: Any) -> Cost:
        macs, odd = divmod(int(flops_of(*args, **kwargs, out_val=out)), 2)
        return Cost(macs=macs, elementwise=odd)

    return formula


def _dense_only(formula: Formula) -> Formula:
    def guarded(out: Any, /, *args: Any, **kwargs: Any) -> Cost | None:
        return formula(out, *args, **kwargs) if all(map(is_dense, tensors_in(args))) else None

    return guarded


def _checked(name: str, formula: Formula) -> Formula:
    """Tell a fault in the user's formula from a fault in their model."""

    def checked(out: Any, /, *args: Any, **kwargs: Any) -> Cost | None:
        try:
            cost: object = formula(out, *args, **kwargs)
        except Exception as error:
            raise OpdockError(
                f"the FLOP formula for {name} failed.",
                found=describe_exception(error),
                fix="correct the formula; it must accept every argument of the op",
            ) from error
        if cost is None or isinstance(cost, Cost):
            return cost
        raise OpdockError(
            f"the FLOP formula for {name} returned the wrong type.",
            found=repr(cost),
            fix="return opdock.flops.Cost(macs=..., elementwise=...)",
        )

    return checked
