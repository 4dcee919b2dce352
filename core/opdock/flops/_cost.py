"""What an op costs."""

import operator
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Cost:
    """Multiply-accumulates in matrix products, and the floating-point operations outside them."""

    macs: int = 0
    elementwise: int = 0

    def __post_init__(self) -> None:
        for name in ("macs", "elementwise"):
            value = getattr(self, name)
            try:
                count = operator.index(value)
            except TypeError:
                raise TypeError(f"{name} must be an integer, not {value!r}") from None
            if count < 0:
                raise ValueError(f"{name} must not be negative, but is {count}")
            object.__setattr__(self, name, count)

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.elementwise

    def __add__(self, other: "Cost") -> "Cost":
        if not isinstance(other, Cost):
            return NotImplemented
        return Cost(macs=self.macs + other.macs, elementwise=self.elementwise + other.elementwise)


FREE = Cost()

#: Takes an op's result and then its arguments. None means that it cannot count this call.
Formula = Callable[..., Cost | None]
