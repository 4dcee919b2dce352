"""Launches either kernel, on a CPU or a GPU. The tensors are checked, plain and not empty."""

import struct
from typing import Any

from torch import Tensor

from opdock.ops._tensors import NATIVE_DTYPES

_QUANTIZATION = struct.Struct("5P4q")  # in opdock/quantize.h


def as_it_reads(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds its values, in row-major order."""
    return tensor.resolve_neg().contiguous()


def launch(
    library: Any,
    kernel: str,
    gpu_threads: int,
    values: Tensor,
    parts: tuple[Tensor, Tensor, Tensor | None],
    seed: Tensor | None,
    bits: int,
    group_size: int,
) -> None:
    count = values.numel()
    addresses = [0 if each is None else each.data_ptr() for each in (values, *parts, seed)]
    # A group larger than the tensor is cut down, so that no index can overflow.
    group_size = min(group_size, count + -count % 8)
    packed = _QUANTIZATION.pack(*addresses, count, group_size, bits, NATIVE_DTYPES[values.dtype])
    library.launch(kernel, values.device, gpu_threads, None, packed)
