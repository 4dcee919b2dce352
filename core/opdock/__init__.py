"""Which accelerator a PyTorch program has, what it can do, and native ops for it.

Importing this package probes no device, prints nothing and writes nothing. Each name below is
imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from opdock import _process  # noqa: F401  (notes which process imported opdock, and when)

__version__ = "0.2.0"

if TYPE_CHECKING:
    from opdock import (
        distributed,
        flops,
        gpu,
        host,
        integrations,
        io,
        nn,
        ops,
        optim,
        remote,
        testing,
    )
    from opdock.accelerator import Accelerator, get_accelerator, set_accelerator, use_accelerator
    from opdock.errors import BackendUnavailableError, BuildError, OpdockError
    from opdock.extension._libraries import find_library
    from opdock.extension._load import load_extension
    from opdock.hookspecs import (
        Broken,
        Capability,
        Detection,
        Device,
        ExtensionCompiler,
        Library,
        Recipe,
        Sources,
        Step,
        Toolchain,
        Unavailable,
        Usage,
        hookimpl,
    )
    from opdock.integrations._safetensors import load_quantized, save_quantized
    from opdock.nn._optimize import explain, optimize, unoptimize
    from opdock.nn._quantize import dequantize_weights, quantize_weights
    from opdock.ops._user import Op
    from opdock.registry import Backend, backends, register_backend

__all__ = [
    "Accelerator",
    "Backend",
    "BackendUnavailableError",
    "Broken",
    "BuildError",
    "Capability",
    "Detection",
    "Device",
    "ExtensionCompiler",
    "Library",
    "Op",
    "OpdockError",
    "Recipe",
    "Sources",
    "Step",
    "Toolchain",
    "Unavailable",
    "Usage",
    "backends",
    "dequantize_weights",
    "distributed",
    "explain",
    "find_library",
    "flops",
    "get_accelerator",
    "gpu",
    "hookimpl",
    "host",
    "integrations",
    "io",
    "load_extension",
    "load_quantized",
    "nn",
    "ops",
    "optim",
    "optimize",
    "quantize_weights",
    "register_backend",
    "remote",
    "save_quantized",
    "set_accelerator",
    "testing",
    "unoptimize",
    "use_accelerator",
]

_SUBMODULES = (
    *("distributed", "flops", "gpu", "host", "integrations", "io"),
    *("nn", "ops", "optim", "remote", "testing"),
)
# Lightest first, so that a plugin which needs only the contract imports nothing else.
_LIGHT_MODULES = ("errors", "hookspecs", "registry", "accelerator")
_HEAVY_NAMES = {
    "Op": "ops._user",
    "find_library": "extension._libraries",
    "load_extension": "extension._load",
    **dict.fromkeys(("explain", "optimize", "unoptimize"), "nn._optimize"),
    **dict.fromkeys(("dequantize_weights", "quantize_weights"), "nn._quantize"),
    **dict.fromkeys(("load_quantized", "save_quantized"), "integrations._safetensors"),
}


def _import_public(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"opdock.{name}")
    if name in __all__:
        for module in [_HEAVY_NAMES[name]] if name in _HEAVY_NAMES else _LIGHT_MODULES:
            members = vars(importlib.import_module(f"opdock.{module}"))
            if name in members:
                return globals().setdefault(name, members[name])
    raise AttributeError(f"module 'opdock' has no attribute {name!r}")


if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name
    __getattr__ = _import_public


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
