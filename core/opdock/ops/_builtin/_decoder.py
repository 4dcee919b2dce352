"""`Decoder`: the weights of a stack of layers, checked once and laid out as a table for kernels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from opdock.ops import _quantized_format as _format
from opdock.ops import _tensors
from opdock.ops._builtin import _checks
from opdock.ops._builtin._packed_product import is_direct
from opdock.ops._quantized import Quantized

Matrix = Tensor | Quantized
Activation = Literal["silu", "gelu", "gelu_tanh"]

# These are in the order of csrc/common/decode.h.
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
MATRICES = ("query", "key", "value", "output", "gate", "up", "down")
NORMS = ("attention_norm", "mlp_norm", "query_norm", "key_norm")

_STEP, _LARGEST_HEAD = 16, 256
_SLOTS = 4 * len(MATRICES) + len(NORMS)  # of one layer, in `Decoder._slots`


@dataclass(frozen=True, eq=False, kw_only=True)
class DecoderLayer:
    """Each matrix has shape (outputs, inputs), and each norm is the weight of an RMS norm."""

    attention_norm: Tensor
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    mlp_norm: Tensor
    gate: Matrix
    up: Matrix
    down: Matrix
    query_norm: Tensor | None = None  # of each head, before the rotation
    key_norm: Tensor | None = None
    biases: Mapping[str, Tensor] = field(default_factory=dict)  # by the matrix's name


class Decoder:
    """Layers of Llama's kind and the norm after them, for `decode`. No weight is copied.

    Args:
        scale: of attention's scores; by default, 1 / sqrt(head_size).
        norm_offset: is added to each norm's weight. Gemma's is 1.
    """

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        norm: Tensor,
        *,
        head_size: int,
        eps: float = 1e-6,
        scale: float | None = None,
        activation: Activation = "silu",
        norm_offset: float = 0.0,
    ) -> None:
        if not layers or not all(isinstance(each, DecoderLayer) for each in layers):
            raise TypeError("layers must be a list of one or more DecoderLayer")
        _format.check_whole_number("head_size", head_size, 2)
        if head_size % 2:
            raise ValueError(
                f"head_size must be even, since it is turned in pairs, not {head_size}"
            )
        if activation not in [*ACTIVATIONS]:
            raise ValueError(f"activation must be one of {(*ACTIVATIONS,)}, not {activation!r}")
        self.layers, self.norm = tuple(layers), norm
        self.head_size, self.activation = head_size, activation
        self.eps = _checks.number(eps, "eps", 0)
        self.scale = head_size**-0.5 if scale is None else _checks.number(scale, "scale")
        self.norm_offset = _checks.number(norm_offset, "norm_offset")
        self._check()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not keep our addresses."""
        return Decoder._from_lists, self._as_lists()

    def _check(self) -> None:
        norm, first, size = self.norm, self.layers[0], self.head_size
        self.width: int = _checks.rows(norm, "norm")[-1]
        self.dtype, self.device = norm.dtype, norm.device
        self._check_part(norm, "norm", (self.width,))
        queries, keys, self.inner = (
            _outputs(getattr(first, name), name) for name in ("query", "key", "gate")
        )
        if not keys or keys % size or not queries or queries % keys:
            raise ValueError(
                f"key must have whole heads of {size}, and query a multiple of them; "
                f"but they have {keys} and {queries} outputs"
            )
        self.heads, self.key_heads = queries // size, keys // size
        outputs = queries, keys, keys, self.width, self.inner, self.inner, self.width
        inputs = *[self.width] * 3, queries, self.width, self.width, self.inner
        shapes = dict(zip(MATRICES, zip(outputs, inputs, strict=True), strict=True))
        for index, layer in enumerate(self.layers):
            for name, shape in shapes.items():
                self._check_part(getattr(layer, name), f"{name} of layer {index}", shape)
            for name, length in zip(NORMS, (self.width, self.width, size, size), strict=True):
                if (weight := getattr(layer, name)) is not None or name in NORMS[:2]:
                    self._check_part(weight, f"{name} of layer {index}", (length,))
            for name, bias in layer.biases.items():
                if name not in shapes:
                    raise ValueError(f"biases has {name!r}, which is not one of {MATRICES}")
                self._check_part(bias, f"the bias of {name} of layer {index}", shapes[name][:1])
        #: The multiply-adds of one token's products with weights.
        self.macs = len(self.layers) * sum(map(math.prod, shapes.values()))
        self._tensors = [each for each in self._slots() if each is not None]
        self._layouts: list[object] | None = None
        self._table: Tensor | None = None

    def _check_part(self, part: Any, name: str, shape: tuple[int, ...]) -> None:
        if isinstance(part, Quantized) and len(shape) == 2:
            part._check()
        else:
            _tensors.check_strided(part, name)
            if part.dtype != self.dtype:
                raise TypeError(
                    f"{name} holds {part.dtype}, but norm holds {self.dtype}; convert it"
                )
        if part.device != self.device:
            raise ValueError(f"{name} is on {part.device}, but norm is on {self.device}; move it")
        if tuple(part.shape) != shape:
            raise ValueError(f"{name} must have shape {shape}, not {tuple(part.shape)}")

    def _matrices(self) -> Iterator[Matrix]:
        return (getattr(layer, name) for layer in self.layers for name in MATRICES)

    def _slots(self) -> Iterator[Tensor | None]:
        for layer in self.layers:
            for name in MATRICES:
                matrix = getattr(layer, name)
                is_packed = isinstance(matrix, Quantized)
                yield matrix.codes if is_packed else matrix
                yield from (matrix.scales, matrix.offsets) if is_packed else (None, None)
                yield layer.biases.get(name)
            yield from (getattr(layer, name) for name in NORMS)
        yield self.norm

    def _formats(self) -> list[int]:
        """For each matrix its outputs, inputs, bits and group size. A dense one has 0 bits."""
        return [
            number
            for m in self._matrices()
            for number in (
                *m.shape,
                *((m.bits, m.group_size) if isinstance(m, Quantized) else (0, 0)),
            )
        ]

    def table(self) -> Tensor | None:
        """`Layer`s for a kernel, or None if it cannot take these weights."""
        if self._layouts is not None:
            if self._layouts == self._current_layouts():
                return self._table
            self._check()  # a tensor's `data` has been replaced
        if not self._suits_kernels():
            return None
        # While these live, no other tensor can come to lie at one of the addresses.
        self._storages = list(map(Tensor.untyped_storage, self._tensors))
        pointers = [0 if each is None else each.data_ptr() for each in self._slots()]
        formats, words = iter(self._formats()), list[int]()
        for layer in range(0, len(pointers) - 1, _SLOTS):
            for start in range(layer, layer + 4 * len(MATRICES), 4):
                words += *pointers[start : start + 4], *(next(formats) for _ in range(4))
            words += pointers[layer + _SLOTS - len(NORMS) : layer + _SLOTS]
        self._table = torch.tensor(words, dtype=torch.int64, device=self.device)
        self._layouts = self._current_layouts()
        return self._table

    def _current_layouts(self) -> list[object]:
        return [*map(Tensor.data_ptr, self._tensors), *map(Tensor.stride, self._tensors)]

    def _suits_kernels(self) -> bool:
        packed = [each for each in self._matrices() if isinstance(each, Quantized)]
        return (
            self.dtype in _tensors.NATIVE_DTYPES
            and all(size and size % _STEP == 0 for size in (self.width, self.head_size, self.inner))
            and self.head_size <= _LARGEST_HEAD
            and all(is_direct(each.shape[1], each.group_size) for each in packed)
            and _tensors.can_be_addressed([("a weight", self._tensors)])
            and all(map(_tensors.is_ready, self._tensors))
            # A GPU reads 16 bytes at a time.
            and (self.norm.is_cpu or not any(x.data_ptr() % 16 for x in self._data()))
        )

    def _data(self) -> Iterator[Tensor]:
        return (each.codes if isinstance(each, Quantized) else each for each in self._matrices())

    # torch.library takes only tensors, numbers, and lists of them.

    def _as_lists(self) -> tuple[Any, ...]:
        options = self.head_size, self.eps, self.scale, self.activation, self.norm_offset
        return list(self._slots()), self._formats(), *options

    @staticmethod
    def _from_lists(weights: Sequence[Any], formats: Sequence[int], *options: Any) -> "Decoder":
        slots, numbers, layers = iter(weights), iter(formats), []
        for _ in range(len(weights) // _SLOTS):
            parts, biases = {}, dict[str, Tensor]()
            for name in MATRICES:
                data, scales, offsets, bias = (next(slots) for _ in range(4))
                outputs, inputs, bits, group_size = (next(numbers) for _ in range(4))
                parts[name] = data
                if bits:
                    parts[name] = Quantized(
                        codes=data,
                        scales=scales,
                        offsets=offsets,
                        shape=(outputs, inputs),
                        dtype=torch.float32,
                        bits=bits,
                        group_size=group_size,
                    )
                biases |= {} if bias is None else {name: bias}
            layers.append(DecoderLayer(**parts, **{n: next(slots) for n in NORMS}, biases=biases))
        names = "head_size", "eps", "scale", "activation", "norm_offset"
        return Decoder(layers, weights[-1], **dict(zip(names, options, strict=True)))


def _outputs(matrix: Any, name: str) -> int:
    if not isinstance(matrix, Tensor | Quantized) or len(matrix.shape) != 2:
        raise TypeError(f"{name} of layer 0 must be a 2-d tensor or Quantized")
    return matrix.shape[0]
