"""Takes one device's gradients down to the host, and its weights back up. Every wait is here.

While the host steps a bucket, the next comes down and the previous one goes up. So three staging
buffers are used in turn. A bucket's 16-bit weights go up from the buffer that held its gradients.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdock.accelerator import get_accelerator
from opdock.accelerator._runtime import Event

BUFFERS = 3


class Transfer(NamedTuple):
    """One parameter's tensors, on the device and in pinned memory."""

    param: Tensor
    grad: Tensor
    master: Tensor
    host_grad: Tensor
    host_weights: Tensor  # the master itself, if it has the parameter's dtype


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._device, self._accelerator = device, get_accelerator(device)
        self._down, self._up = self._accelerator.stream(device), self._accelerator.stream(device)

    @contextlib.contextmanager
    def after_backward(self) -> Iterator[None]:
        """A step begins with this block, whose work follows all that the program has queued."""
        self._down.wait_stream(self._accelerator.current_stream(self._device))
        with self._accelerator.use_stream(self._down):
            yield

    def step(self, buckets: Sequence[Sequence[Transfer]], update: Callable[[int], None]) -> None:
        """Call `update(i)` on each bucket. Bucket i must lie in the buffer i % BUFFERS."""
        downloaded: list[Event] = []
        uploaded: list[Event] = []
        try:
            for index, bucket in enumerate(buckets):
                for ahead in range(len(downloaded), min(index + BUFFERS - 1, len(buckets))):
                    if ahead >= BUFFERS:
                        self._down.wait_event(uploaded[ahead - BUFFERS])
                    with self._accelerator.use_stream(self._down):
                        for each in buckets[ahead]:
                            each.host_grad.copy_(each.grad, non_blocking=True)
                    downloaded.append(self._down.record_event())

                downloaded[index].synchronize()
                update(index)

                with self._accelerator.use_stream(self._up):
                    for each in bucket:
                        if each.host_weights is not each.master:
                            each.host_weights.copy_(each.master)
                        each.param.copy_(each.host_weights, non_blocking=True)
                uploaded.append(self._up.record_event())
        finally:
            # Then the program may use or free any of these tensors, on any stream.
            self._down.synchronize()
            self._up.synchronize()
