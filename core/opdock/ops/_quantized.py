"""`Quantized`, and the two forms in which it is stored. Files of every version must always open."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opdock.ops import _quantized_format as _format


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantized:
    """A tensor as `quantize` packs it: each element is `code * scale + offset`."""

    codes: Tensor  # uint8, in row-major order; with 4 bits, two to a byte and the first one low
    scales: Tensor  # float32, one for each group
    offsets: Tensor | None  # likewise; None if symmetric, and then the codes are signed
    shape: tuple[int, ...]
    dtype: torch.dtype
    bits: int
    group_size: int
    version: int = _format.VERSION

    @property
    def symmetric(self) -> bool:
        return self.offsets is None

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts().values())

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={tuple(self.shape)}, dtype={self.dtype}, bits={self.bits}, "
            f"group_size={self.group_size}, symmetric={self.symmetric}, device='{self.device}')"
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Quantized":
        """The same, on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"to() takes a device, not {device!r}; dequantize() takes a dtype")
        moved: dict[str, Any] = {
            name: part.to(device, non_blocking=non_blocking) for name, part in self._parts().items()
        }
        return dataclasses.replace(self, **moved)

    def to_tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain tensors alone, for safetensors or a state dict. `prefix` starts each key."""
        self._check()
        dtype = _format.DTYPES.index(self.dtype)
        numbers = [self.version, self.bits, self.group_size, self.symmetric, dtype, *self.shape]
        header = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        parts = {"header": header, **self._parts()}
        return {prefix + name: part.contiguous() for name, part in parts.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> "Quantized":
        """The reverse of `to_tensors`. Other keys are ignored, and nothing is copied."""

        def part(name: str) -> Tensor:
            if prefix + name not in tensors:
                raise ValueError(
                    f"there is no tensor {prefix + name!r}; give the prefix that to_tensors had, "
                    "and all that it returned"
                )
            _format.check_tensor(prefix + name, tensors[prefix + name])
            return tensors[prefix + name]

        header = part("header")
        numbers = header.tolist() if header.dtype == torch.int64 and header.dim() == 1 else []
        if numbers:  # first, since another version may lay out the rest in another way
            _format.check_version(numbers[0])
        if (
            len(numbers) < 5
            or numbers[3] not in (0, 1)
            or numbers[4] not in range(len(_format.DTYPES))
        ):
            raise ValueError(f"{prefix + 'header'!r} was cast, or to_tensors did not write it")
        version, bits, group_size, symmetric, dtype, *shape = numbers
        if symmetric and prefix + "offsets" in tensors and part("offsets").numel():
            raise ValueError(
                f"{prefix + 'header'!r} says symmetric, but there is a tensor "
                f"{prefix + 'offsets'!r}; restore the header, or remove offsets that are left "
                "from another tensor"
            )
        quantized = cls(
            codes=part("codes"),
            scales=part("scales"),
            offsets=None if symmetric else part("offsets"),
            shape=tuple(shape),
            dtype=_format.DTYPES[dtype],
            bits=bits,
            group_size=group_size,
            version=version,
        )
        quantized._check()
        return quantized

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle holds the fields by name. Its tensors may not have their values yet."""
        _format.check_version(state.get("version"))
        vars(self).update(state)
        self._check()

    def _parts(self) -> dict[str, Tensor]:
        parts = {"codes": self.codes, "scales": self.scales}
        return parts if self.offsets is None else {**parts, "offsets": self.offsets}

    def _check(self) -> None:
        _format.check_version(self.version)
        _format.check_parts(
            self.codes,
            self.scales,
            self.offsets,
            self.shape,
            self.dtype,
            self.bits,
            self.group_size,
        )


# Pickles hold this name, so it must be the public one, wherever the class moves.
Quantized.__module__ = "opdock.ops"
torch.serialization.add_safe_globals([Quantized])
