"""The swap for a whole decoder, which takes a step of generation through all layers in one call.

Even a few Python calls for each layer would cost more than a small model's weights do. So weights
are gathered once for each cache, and a step only makes sure that nothing has been replaced. What is
gathered lives as long as the cache, and so keeps no weights alive after `generate`.
"""

import copy
import inspect
import weakref
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torchs_module

from opdock import ops
from opdock._torch_state import isolated_torch_state
from opdock.nn._optimize import _decoder
from opdock.nn._optimize._cache import CacheStore, is_dynamic_cache
from opdock.nn._optimize._checking import are_close, can_be_checked, holds
from opdock.nn._optimize._decoder import DecoderOptions, NotADecoder
from opdock.nn._optimize._swap import NOTHING, Finding, Settings, Swap, has_kernel, swap_of
from opdock.ops._dispatch import is_traced

#: Beyond this, dense products gain more than the model's own code costs.
MOST_ROWS = 16

_CACHE_NAMES = ("cache", "past_key_values")
_READ = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", *_CACHE_NAMES}
_WANTED = ("use_cache", "return_dict")
_FAR = 1_000_003  # a position at which any scaling for long texts has begun


class _Verdict(NamedTuple):
    """What a check found, and about what."""

    form: DecoderOptions
    output: type
    cache_name: str
    settings: list[Settings]
    surroundings: list[Any]


class Generation(Swap):
    op = "decode"

    def __init__(self, verdict: _Verdict) -> None:
        self.forms = {"generation": "ops.decode, for a few tokens with a cache and no gradients"}
        self._verdict = verdict
        self._runs: weakref.WeakKeyDictionary[Any, _Run | None] = weakref.WeakKeyDictionary()

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get(_CACHE_NAMES[0], kwargs.get(_CACHE_NAMES[1]))
        if module.training or torch.is_grad_enabled() or not is_dynamic_cache(cache):
            return NotImplemented
        step = _step_of(args, kwargs)
        if step is None or _is_watched():
            return NotImplemented
        run = self._runs.get(cache)
        if run is None or run.module is not module or not run.watch.holds():
            if run is None and cache in self._runs:  # it could not be served before
                return NotImplemented
            run = self._runs[cache] = self._start(module)
        hidden = run and run.step(cache, step)
        if hidden is None:
            return NotImplemented
        return self._verdict.output(last_hidden_state=hidden, **{self._verdict.cache_name: cache})

    def _start(self, module: Module) -> "_Run | None":
        try:
            modules = list(_decoder.computing_modules(module))
            if not all(map(_decode_may_skip, _bypassed(module))):
                return None
            if not _still_holds(self._verdict, modules):
                with isolated_torch_state():
                    self._verdict = _checked(module)
            run = _Run(module, self._verdict.form)
        except NotADecoder:
            return None
        serves = run.decoder.table() is not None and has_kernel(self.op, run.decoder.device)
        return run if serves else None


class _Step(NamedTuple):
    ids: Tensor | None
    embeddings: Tensor | None
    mask: Tensor | None
    positions: Tensor | None
    batch: int
    tokens: int


def _step_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Step | None:
    """None for a call that asks for anything else, such as attention weights."""
    get = kwargs.get
    ids, embeddings = args[0] if args else get("input_ids"), get("inputs_embeds")
    mask, positions = get("attention_mask"), get("position_ids")
    if len(args) > ("input_ids" not in kwargs) or (ids is None) == (embeddings is None):
        return None
    for name in kwargs.keys() - _READ:
        value = kwargs[name]
        is_usual = value is None or value is (name in _WANTED)
        is_unread = name == "cache_position" and positions is not None
        if not (is_unread or (is_usual and (name in _WANTED or name.startswith("output_")))):
            return None
    for each, rank in ((ids, 2), (embeddings, 3), (mask, 2), (positions, 2)):
        if each is not None and not (type(each) is Tensor and each.dim() == rank):
            return None
    batch, tokens, *_ = (embeddings if ids is None else ids).shape  # type: ignore[union-attr]
    is_few = 0 < batch * tokens <= MOST_ROWS
    return _Step(ids, embeddings, mask, positions, batch, tokens) if is_few else None


def _is_watched() -> bool:
    """Whether global hooks, a tracer or autocast must see each layer."""
    return bool(torchs_module._global_forward_hooks or torchs_module._global_forward_pre_hooks) or (
        is_traced() or torch._C._is_any_autocast_enabled()
    )


class _Run:
    """One model's steps on one cache."""

    def __init__(self, module: Any, form: DecoderOptions) -> None:
        self.module, self.decoder = module, _decoder.decoder_of(module, form)
        self.watch = _Watch(module)
        self._store = CacheStore(self.decoder, _decoder.window_of(module))

    def step(self, cache: Any, step: _Step) -> Tensor | None:
        """The last hidden state. None, with the cache unchanged, if it cannot be made."""
        store, decoder, children = self._store, self.decoder, self.module._modules
        ids, x, mask, positions, batch, tokens = step
        if not store.prepare(cache, batch, tokens):
            return None
        start = store.length
        if mask is not None and mask.shape != (batch, start + tokens):
            return None
        x = children["embed_tokens"](ids) if x is None else x
        if x.dtype != decoder.dtype or x.device != decoder.device:
            return None
        if positions is None:
            positions = torch.arange(start, start + tokens, device=x.device).unsqueeze(0)
        cos, sin = children["rotary_emb"](x, positions)
        if cos.shape[1:] != (tokens, decoder.head_size) or cos.dtype != x.dtype:
            return None
        key_mask = None if mask is None else store.key_mask(mask)
        hidden = ops.decode(x, decoder, store.tensor, start, cos, sin, key_mask)
        store.advance(cache, tokens)
        return hidden


def _bypassed(model: Any) -> Iterator[Module]:
    waiting = [model.norm, *model.layers]
    while waiting:  # several times faster than `modules()`, which builds names
        yield (module := waiting.pop())
        waiting += filter(None, module._modules.values())


def _decode_may_skip(module: Module) -> bool:
    """Hugging Face's hooks stay once hidden states have been asked for, but are idle until then."""
    attributes = vars(module)
    hooks = chain(attributes["_forward_hooks"].values(), attributes["_forward_pre_hooks"].values())
    return (
        all(getattr(h, "__module__", "") == "transformers.utils.output_capturing" for h in hooks)
        and ("forward" not in attributes or swap_of(module) is not None)
        and not module.training
    )


class _Watch:
    """Tells, with no loop in Python, whether a child, a tensor, a hook or the config is another."""

    def __init__(self, model: Any) -> None:
        self._attributes = [*map(vars, _bypassed(model))]
        hooks = [each[name] for each in self._attributes for name in _FORWARD_HOOKS]
        held = (each[name] for each in self._attributes for name in _HOLDERS)
        others = model._modules, model.layers._modules, vars(model.config)
        self._empty = [each for each in hooks if not each]
        self._views = [each.values() for each in (*hooks, *held, *others) if each]
        self._seen = [*self._objects()]

    def _objects(self) -> Iterable[object]:
        forwards = map(dict.get, self._attributes, repeat("forward"))
        return chain(chain.from_iterable(self._views), forwards, [self._empty])

    def holds(self) -> bool:
        # The last object differs from all others, so a change of length shows too.
        return not any(self._empty) and all(map(is_, self._objects(), self._seen))


_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOLDERS = ("_modules", "_parameters", "_buffers")


def find_generation(module: Module, parts: Collection[str]) -> Finding:
    if "generation" not in parts or module._modules.keys() != _decoder.CHILDREN:
        return NOTHING
    try:
        return Generation(_checked(module)), {}
    except NotADecoder as reason:
        return None, {"generation": str(reason)}


def _checked(model: Any) -> _Verdict:
    is_list = isinstance(model.layers, torch.nn.ModuleList)
    if not (is_list and all(map(can_be_checked, model.modules()))):
        raise NotADecoder("its layers are not a plain list of modules")
    modules = list(_decoder.computing_modules(model))
    # No small input would show code that, say, drops keys from a long text's cache.
    for each in (model, *model.layers, *(layer.self_attn for layer in model.layers)):
        if not _is_transformers_code(type(each).forward):
            raise NotADecoder(f"{type(each).__name__} is not Hugging Face's own code")
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        raise NotADecoder(f"the model's attn_implementation is {attention}, not sdpa or eager")
    form, outputs = _decoder.form_of(model), list[Any]()
    if not holds(Module(), lambda: _steps_agree(model, form, outputs), modes=[False]):
        raise NotADecoder("its layers do not compute what Llama's do")
    _, cache_name = outputs[0]
    settings = [Settings(each) for each in modules]
    return _Verdict(form, type(outputs[0]), cache_name, settings, _surroundings(modules))


def _is_transformers_code(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home.startswith(("transformers.", "kernels.")) and (
        inner is None or _is_transformers_code(inner)
    )


def _steps_agree(model: Any, form: DecoderOptions, outputs: list[Any]) -> bool:
    """After a prompt with a masked token. `outputs` gets what the model's own code gave."""
    made = _decoder.narrow_stand_in(model, form)
    for each in made.modules():
        each.training = False
    ids = torch.arange(10, device="cpu").view(2, 5)
    mask, positions = ids != 6, ids + _FAR

    def own(start: int, end: int, **cache: Any) -> Any:
        given = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        return made.forward(input_ids=ids[:, start:end], use_cache=True, **given, **cache)

    (_, (name, cache)) = own(0, 3).items()
    our_cache = copy.deepcopy(cache)
    outputs.append(own(3, 5, **{name: cache}))
    step = _Step(ids[:, 3:], None, mask, positions[:, 3:], 2, 2)
    hidden = _Run(made, form._replace(norm_offset=0)).step(our_cache, step)
    if hidden is None or name not in _CACHE_NAMES or not is_dynamic_cache(cache):
        return False
    ours, theirs = (
        torch.stack([x for layer in each.layers for x in (layer.keys, layer.values)])
        for each in (our_cache, cache)
    )
    return are_close(hidden, outputs[0].last_hidden_state) and are_close(ours, theirs)


def _surroundings(modules: list[Module]) -> list[Any]:
    """The config's values, and the globals that the modules' code names."""
    functions = map(inspect.unwrap, dict.fromkeys(type(each).forward for each in modules))
    named = (f.__globals__.get(name) for f in functions for name in f.__code__.co_names)
    return [dict(vars(modules[0].config)), *named]


def _still_holds(verdict: _Verdict, modules: list[Module]) -> bool:
    return (
        len(modules) == len(verdict.settings)
        and all(map(Settings.hold_for, verdict.settings, modules))
        and _surroundings(modules) == verdict.surroundings
    )
