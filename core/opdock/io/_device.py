"""A tensor on a GPU, moved a block at a time through each worker's pinned buffer.

Copies run on a side stream, after the work that the caller's stream held at the call. Each is
waited for, so the buffer can be reused, a finished read is visible on every stream, and the
tensor is never freed under a copy.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.io._buffers import ALIGNMENT, thread_buffer
from opdock.io._file import File
from opdock.io._memory import Memory
from opdock.ops._tensors import as_bytes


def memory_of(tensor: Tensor, is_destination: bool) -> Memory:
    if tensor.device.type == "cpu":
        return Memory(tensor, is_destination)
    return DeviceMemory(tensor, is_destination, torch.get_device_module(tensor.device.type))


class DeviceMemory(Memory):
    def __init__(self, tensor: Tensor, is_destination: bool, runtime: Any) -> None:
        super().__init__(tensor, is_destination)
        if not hasattr(runtime, "Stream"):
            raise ValueError(
                f"tensor is on {tensor.device}, which has no streams to copy it in the background; "
                "pass a tensor on the CPU"
            )
        self._runtime, self._index = runtime, tensor.device.index
        with runtime.device(self._index):
            if getattr(runtime, "is_current_stream_capturing", bool)():
                raise OpdockError(
                    "a file transfer cannot be captured in a graph.",
                    fix="call it before or after the capture",
                )
            self._callers_work = runtime.current_stream().record_event()
            self._stream = runtime.Stream()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with self._runtime.device(self._index), self._runtime.stream(self._stream):
            try:
                yield
            finally:
                self._stream.record_event().synchronize()

    def begin(self) -> None:
        with self._on_side_stream():
            self._stream.wait_event(self._callers_work)
            super().begin()

    def _empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def move(self, file: File, start: int, size: int, position: int) -> None:
        self._require_storage()
        on_device = as_bytes(self._packed)[start : start + size]
        lead = position % ALIGNMENT  # the file's offset within a page, which saves a second copy
        with self._runtime.device(self._index):  # or pinning would start device 0
            on_host = thread_buffer(lead + size, pinned=True)[lead : lead + size]
        if self._is_destination:
            file.read(on_host.data_ptr(), size, position)
            self._require_storage()
            with self._on_side_stream(), torch.inference_mode(on_device.is_inference()):
                on_device.copy_(on_host, non_blocking=True)
        else:
            with self._on_side_stream():
                on_host.copy_(on_device, non_blocking=True)
            file.write(on_host.data_ptr(), size, position)

    def end(self) -> None:
        with self._on_side_stream():
            super().end()
