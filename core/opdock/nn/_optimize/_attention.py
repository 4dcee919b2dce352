"""The swap for attention modules: their own code, with two of the functions that it calls replaced.

Attention differs between models and releases in many small ways. So its `forward` is copied, and
the copy sees other values for a few global names. The file that defines them is not changed.
"""

import dis
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from opdock import ops
from opdock._torch_state import is_capturing
from opdock.nn._optimize._checking import agree, draw, holds
from opdock.nn._optimize._swap import NOTHING, Finding, Swap, has_kernel, is_ordinary, names_in

_ROTARY, _REGISTRY = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS"  # in Hugging Face's models
_CALLS = {_REGISTRY, "scaled_dot_product_attention", "multi_head_attention_forward"}
_torchs_attention = functional.scaled_dot_product_attention
_LEAST_SCORES = 1 << 15


class Attention(Swap):
    def __init__(
        self, forward: Callable[..., Any], rotary: "_Rotary | None", attends: bool
    ) -> None:
        names = {_ROTARY: rotary} if rotary else {}
        self._forward = forward
        self._in_evaluation = _rebound(forward, names) if rotary else None
        if attends:
            names = names | _attention_names(forward)
        self._in_training = _rebound(forward, names)
        self.forms = {"rotary": "ops.rotary_embedding"} if rotary else {}
        self.forms |= {"attention": "ops.attention, in training on the CPU"} if attends else {}

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._in_training if module.training else self._in_evaluation
        if forward is None or type(module).forward is not self._forward:
            return NotImplemented
        return forward(module, *args, **kwargs)


def find_attention(module: Module, parts: Collection[str]) -> Finding:
    forward = type(module).forward
    inner, names = inspect.unwrap(forward), names_in(module)
    found = {"rotary": _ROTARY in names, "attention": bool(names & _CALLS)}
    wanted = [part for part, is_there in found.items() if is_there and part in parts]
    if not wanted:
        return NOTHING
    if _rebound(forward, {}) is None:
        return None, dict.fromkeys(wanted, "its forward writes a global, or a decorator hides it")
    reasons, rotary = {}, None
    if "rotary" in wanted:
        rotary = _Rotary(inner.__globals__)
        if not rotary.is_right():
            rotary, reasons["rotary"] = None, "it does not turn its pairs as Llama does"
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
    if "attention" in wanted and _REGISTRY in names and implementation != "sdpa":
        reasons["attention"] = f"the model's attn_implementation is {implementation}, not sdpa"
    attends = "attention" in wanted and "attention" not in reasons
    return Attention(forward, rotary, attends) if rotary or attends else None, reasons


# Copying a function


class _Globals(dict[str, Any]):
    def __init__(self, names: Mapping[str, Any], usual: dict[str, Any]) -> None:
        super().__init__(names, __name__=usual.get("__name__"), __builtins__=usual["__builtins__"])
        self._usual = usual

    def __missing__(self, name: str) -> Any:
        return self._usual[name]


class _Overlay:
    """A Python module, with some of its attributes replaced."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def _rebound(function: Any, names: Mapping[str, Any]) -> Callable[..., Any] | None:
    """A copy that sees these globals. None if it writes one, or a decorator hides it."""
    if not isinstance(function, FunctionType):
        return None
    namespace, cells = function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        if any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(function)):
            return None
        namespace = _Globals(names, namespace)
    else:
        holder, inner = CellType(wrapped), _rebound(wrapped, names)
        is_holder = [cell != CellType() and cell.cell_contents is wrapped for cell in cells or ()]
        if inner is None or not any(is_holder):
            return None
        holder.cell_contents = inner
        cells = tuple(
            holder if is_it else c for c, is_it in zip(cells or (), is_holder, strict=True)
        )
    made = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


# Attention


def _attention_names(function: Any) -> dict[str, Any]:
    """The globals through which a function could reach torch's attention, now leading to ours."""
    inner, ours = inspect.unwrap(function), _replacements()
    used = {name: inner.__globals__.get(name) for name in inner.__code__.co_names}
    names = {name: ours[id(value)] for name, value in used.items() if id(value) in ours}
    return names | ({_REGISTRY: _Registry(used[_REGISTRY])} if used.get(_REGISTRY) else {})


@cache
def _replacements() -> dict[int, object]:
    attends = {"scaled_dot_product_attention": _attend}
    multi_head = _rebound(functional.multi_head_attention_forward, attends)
    functions = _Overlay(functional, multi_head_attention_forward=multi_head, **attends)
    nn = _Overlay(torch.nn, functional=functions)
    pairs = (_torchs_attention, _attend), (functional, functions), (torch.nn, nn)
    return {id(theirs): ours for theirs, ours in (*pairs, (torch, _Overlay(torch, nn=nn)))}


@cache
def _with_our_attention(function: Any) -> Any:
    is_python = isinstance(inspect.unwrap(function), FunctionType)
    return (is_python and _rebound(function, _attention_names(function))) or function


class _Registry(_Overlay):
    """Hugging Face's attention functions, by name."""

    def __getitem__(self, name: str) -> Any:
        return _with_our_attention(self._base[name])

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        return _with_our_attention(self._base.get_interface(*args, **kwargs))


def _attend(*args: Any, **kwargs: Any) -> Any:
    try:
        options = _options(*args, **kwargs)
    except TypeError:  # an argument that we do not know
        options = None
    return _torchs_attention(*args, **kwargs) if options is None else ops.attention(**options)


def _options(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> dict[str, Any] | None:
    """The arguments of `ops.attention` for this call of torch's, if it means the same."""
    if not all(is_ordinary(x) and x.is_cpu and x.dim() == 4 for x in (query, key, value)):
        return None
    (batch, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    is_one_dtype = query.dtype == key.dtype == value.dtype or torch.is_autocast_enabled("cpu")
    if (
        batch * heads * queries * keys < _LEAST_SCORES
        or not key.shape == value.shape == (batch, key_heads, keys, size)
        or not (heads == key_heads or (enable_gqa and heads % key_heads == 0))
        or not (is_one_dtype and 0 <= dropout_p < 1)
        or not has_kernel("attention", query.device)
    ):
        return None
    options = {"q": query, "k": key, "v": value, "dropout_p": dropout_p, "scale": scale}
    if attn_mask is None:
        return options | {"causal": bool(is_causal)}
    masks = None if is_causal else _split_mask(attn_mask, (batch, heads, queries, keys))
    return masks and options | masks


def _split_mask(mask: Tensor, shape: tuple[int, int, int, int]) -> dict[str, Any] | None:
    """Models hand torch one mask for both padding and causality. None if it holds anything else."""
    batch, _, queries, keys = shape
    fits = all(own in (1, size) for own, size in zip(mask.shape[::-1], shape[::-1], strict=False))
    if type(mask) is not Tensor or mask.requires_grad or not (fits and 2 <= mask.dim() <= 4):
        return None
    is_seen = mask if mask.dtype == torch.bool else mask == 0
    if is_seen is not mask and not (is_seen | (mask == -math.inf)).all():
        return None
    is_seen = is_seen[(None,) * (4 - mask.dim())].expand(batch, -1, queries, keys)
    key_mask = is_seen[:, 0, -1]
    padding = key_mask[:, None, None].expand_as(is_seen)
    if torch.equal(is_seen, padding):
        return {"key_mask": key_mask}
    return {"key_mask": key_mask, "causal": True} if torch.equal(is_seen, padding.tril()) else None


# Rotary embedding


class _Rotary:
    """Stands in for `apply_rotary_pos_emb`, whose tables are meant to hold each angle twice."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace, self._checked = namespace, namespace.get(_ROTARY)
        self._has_angles_twice: bool | None = None

    @staticmethod
    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (each[:, None, :, : each.size(-1) // 2] for each in (cos, sin))
        return ops.rotary_embedding(q, cos, sin), ops.rotary_embedding(k, cos, sin)

    def is_right(self) -> bool:
        angles = draw(2, 5, 8).repeat(1, 1, 2)
        ours, theirs = (
            lambda q, k, form=form: form(q, k, angles.cos(), angles.sin())
            for form in (self.run, self._checked)
        )
        return holds(Module(), lambda: agree(ours, theirs, draw(2, 4, 5, 16), draw(2, 3, 5, 16)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        theirs = self._namespace[_ROTARY]
        serves = theirs is self._checked and len(args) == 4 and not kwargs and self._serves(*args)
        return self.run(*args) if serves else theirs(*args, **kwargs)

    def _serves(self, q: Any, k: Any, cos: Any, sin: Any) -> bool:
        if not (all(map(is_ordinary, (q, k, cos, sin))) and q.dim() == k.dim() == 4):
            return False
        size = q.size(3)
        if cos.dim() != 3 or cos.shape != sin.shape or size % 2 or cos.size(2) != size:
            return False
        if k.size(3) != size or not has_kernel("rotary_embedding", q.device):
            return False
        # The tables come from another module. One position could have no angle but 0.
        if self._has_angles_twice is None and cos.size(1) > 1 and not is_capturing():
            self._has_angles_twice = all(torch.equal(*x.chunk(2, -1)) for x in (cos, sin))
        return bool(self._has_angles_twice)
