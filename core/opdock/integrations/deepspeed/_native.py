"""What a builder's `load()` gives in place of DeepSpeed's compiled module."""

from collections.abc import Callable
from typing import Any


class NativeModule:
    """A function that a subclass lacks is DeepSpeed's own, built when it is first asked for."""

    def __init__(self, load_stock: Callable[[], Any]) -> None:
        self._load_stock = load_stock

    def __repr__(self) -> str:
        return f"<opdock's {type(self).__name__} for DeepSpeed>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as copy and notebooks ask; those must not start a build
            raise AttributeError(name)
        return getattr(self._stock(), name)

    def _stock(self) -> Any:
        return self._load_stock()
