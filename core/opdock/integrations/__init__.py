"""opdock inside other training frameworks. Each module is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opdock.integrations import deepspeed, transformers

__all__ = ["deepspeed", "transformers"]


def _import_public(name: str) -> object:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name
    __getattr__ = _import_public


def __dir__() -> list[str]:
    return __all__
