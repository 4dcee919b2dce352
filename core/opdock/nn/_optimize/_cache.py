"""Keeps a Hugging Face cache in one tensor with room to grow, so that a step copies nothing.

The cache's own `keys` and `values` become views of it, and whatever replaces them is copied in at
the next step. A position is written only once, so an older view never changes.
"""

import weakref
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from opdock.ops._builtin._decoder import Decoder

_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_LEAST_ROOM = 128
_tensors_of = attrgetter("keys", "values")


def _is_transformers_class(kind: type, *names: str) -> bool:
    """A subclass may store something else."""
    return kind.__module__ == "transformers.cache_utils" and kind.__name__ in names


def is_dynamic_cache(cache: object) -> bool:
    return _is_transformers_class(type(cache), "DynamicCache") and hasattr(cache, "layers")


def _with_own_memory(layer: "weakref.ref[Any]") -> dict[str, Any]:
    """A layer's state. `pickle` would write the whole buffer again for each view of it."""
    state = {name: each for name, each in vars(layer()).items() if name != "__getstate__"}
    views = (name for name in ("keys", "values") if isinstance(state.get(name), Tensor))
    return state | {name: state[name].clone() for name in views}


class CacheStore:
    """Holds no reference to the cache. `window` is the least sliding window of the model."""

    def __init__(self, decoder: Decoder, window: float) -> None:
        self._decoder, self._window = decoder, window
        self._views: tuple[Tensor, ...] = ()
        self._was_replaced = False
        self.length = 0
        self.tensor = self._mask = torch.empty(0, device="meta")

    def prepare(self, cache: Any, batch: int, tokens: int) -> bool:
        """Whether `tensor` now holds the cache's `length` positions, and has room for more."""
        layers = cache.layers
        try:
            held = [*chain.from_iterable(map(_tensors_of, layers))]
        except AttributeError:
            return False
        is_ours = bool(held) and len(held) == len(self._views) and all(map(is_, held, self._views))
        if (
            is_ours
            and self.length + tokens <= self.tensor.size(4)
            and self.tensor.size(2) == batch
            and self.tensor.is_inference() == torch.is_inference_mode_enabled()
        ):
            return True
        # Beam search replaces the tensors at every step, and would never use any room.
        self._was_replaced = bool(self._views) and not is_ours
        self._views, self.tensor = (), torch.empty(0, device="meta")
        return self._copy_in(cache, held, batch, tokens)

    def _copy_in(self, cache: Any, held: list[Any], batch: int, tokens: int) -> bool:
        decoder, layers = self._decoder, cache.layers
        if len(layers) != len(decoder.layers) or getattr(cache, "offloading", False):
            return False
        if not all(_is_transformers_class(kind, *_LAYERS) for kind in set(map(type, layers))):
            return False
        length, *other_lengths = {layer.get_seq_length() for layer in layers}
        windows = (getattr(layer, "sliding_window", self._window) for layer in layers)
        most = min(self._window, *windows) - 1  # beyond it, layers start to forget
        if other_lengths or length + tokens > most:
            return False
        shape = batch, decoder.key_heads, length, decoder.head_size
        kind = shape, decoder.dtype, decoder.device
        if length and not all(
            type(x) is Tensor and (x.shape, x.dtype, x.device) == kind for x in held
        ):
            return False

        room = 0 if self._was_replaced else max(length // 4, _LEAST_ROOM)
        capacity = int(min(length + tokens + room, most))
        tensor = decoder.norm.new_empty((len(layers), 2, *shape[:2], capacity, shape[3]))
        tensor[..., length:, :].zero_()  # torch.save writes a view's whole storage
        self.tensor, self.length = tensor, length
        self._mask = tensor.new_ones((batch, capacity), dtype=torch.bool)
        views = self._views_up_to(length)
        if length:
            for view, old in zip(views, held, strict=True):
                view.copy_(old)
        else:
            for layer in layers:  # a layer sets itself up at its first update
                layer.update(views[0], views[0])
        for layer in layers:  # weakly, so that a cache is still freed at once
            layer.__getstate__ = partial(_with_own_memory, weakref.ref(layer))
        self._sliding = [layer for layer in layers if hasattr(layer, "cumulative_length")]
        return True

    def key_mask(self, attention_mask: Tensor) -> Tensor:
        """As long as the capacity, so that a step's shapes are those of the step before."""
        self._mask[:, : attention_mask.size(1)] = attention_mask
        return self._mask

    def advance(self, cache: Any, tokens: int) -> None:
        """Show the cache the positions that have just been written."""
        self.length += tokens
        self._views = views = self._views_up_to(self.length)
        for layer, keys, values in zip(cache.layers, views[::2], views[1::2], strict=True):
            layer.keys, layer.values = keys, values
        for layer in self._sliding:
            layer.cumulative_length = self.length

    def _views_up_to(self, length: int) -> tuple[Tensor, ...]:
        return self.tensor.flatten(0, 1).narrow(3, 0, length).unbind()
