"""The ops that commands can name. Listing them does not import torch, as `opdock.ops` would."""

import os
import pkgutil
from collections.abc import Iterable

from opdock._text import listing
from opdock.errors import OpdockError
from opdock.registry._registry import entries

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "ops", "_builtin")
BUILT_IN = tuple(m.name for m in pkgutil.iter_modules([_FOLDER]) if not m.name.startswith("_"))

#: Those whose definitions have `torch_serves`, and so need no kernel on a GPU.
TORCH_SERVES = ("attention",)

#: DeepSpeed's names for its ops, and ours that do their work. `opdock build` takes both.
DEEPSPEED_NAMES = {
    "async_io": (),
    "cpu_adagrad": ("adagrad",),
    "cpu_adam": ("adam",),
    "cpu_lion": ("lion",),
    "fused_adam": ("adam",),
    "fused_lamb": ("lamb",),
    "fused_lion": ("lion",),
    "sparse_attn": ("attention",),
    "stochastic_transformer": ("attention", "layer_norm", "bias_gelu"),
    "transformer": ("attention", "layer_norm", "bias_gelu"),
}


def op_names() -> list[str]:
    """Ours, and those that installed packages publish."""
    return list(dict.fromkeys([*BUILT_IN, *(entry.name for entry in entries("opdock.ops"))]))


def require_known(names: Iterable[str]) -> None:
    known = op_names()
    if unknown := [name for name in names if name not in known]:
        raise OpdockError(f"there is no op {unknown[0]!r}.", fix=f"choose from {listing(known)}")
