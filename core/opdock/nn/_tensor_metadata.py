"""What a tensor subclass whose values are not in memory can answer without them."""

from typing import Any

_METHODS = {"size", "dim", "ndimension", "numel", "nelement", "__len__"}
_METHODS |= {"stride", "storage_offset", "element_size"}
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}


def needs_no_values(func: Any) -> bool:
    """For a function that `__torch_function__` is given. A property comes as its `__get__`."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "data") not in _VIEWS
    return name in _METHODS or name.startswith(("is_", "_is_"))
