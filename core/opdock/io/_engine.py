"""The calls that users make: check the arguments, queue a transfer, give back its future."""

import concurrent.futures
import os
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from torch import Tensor

from opdock.io._buffers import ALIGNMENT
from opdock.io._checks import (
    FilePath,
    check_destination,
    check_source,
    checked_count,
    checked_offset,
    checked_path,
)
from opdock.io._device import memory_of
from opdock.io._future import TransferFuture
from opdock.io._operations import AtomicWrite, Operation, Read, Write
from opdock.io._pool import Pool
from opdock.io._transfer import Transfer

T = TypeVar("T")
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    """A queue of transfers with its own threads. Leaving a `with` block calls `wait`.

    Each of at most `threads` threads moves `block_size` bytes at a time. With `direct=False`,
    everything goes through the page cache.
    """

    def __init__(self, *, threads: int = 8, block_size: int = 4 << 20, direct: bool = True) -> None:
        self._threads = checked_count(threads, "threads", 1)
        self._block_size = checked_count(block_size, "block_size", 1)
        self._block_size += -self._block_size % ALIGNMENT
        if not isinstance(direct, bool):
            raise TypeError(f"direct must be True or False, not {direct!r}")
        self._direct = direct
        self._reset()
        _engines.add(self)

    def _reset(self) -> None:
        self._pool = Pool(self._threads)
        # An ordered set of what is under way, and of failures that nobody has seen.
        self._unreported: dict[TransferFuture[Any], None] = {}

    def read(self, path: FilePath, tensor: Tensor, *, offset: int = 0) -> Future[Tensor]:
        """Fill `tensor` from the file, starting at byte `offset`. The future gives `tensor`."""
        name = checked_path(path)
        check_destination(tensor)
        offset = checked_offset(offset, tensor.nbytes)
        memory = memory_of(tensor, is_destination=True)
        memory.mark_changed()  # from here on, a graph that saved the old values must not use them
        return self._submit(Read(name, memory, offset, tensor))

    def write(self, path: FilePath, tensor: Tensor, *, offset: int = 0) -> Future[int]:
        """Put `tensor` at byte `offset` of the file, which is created but never truncated.

        The future gives the number of bytes. Leave the tensor unchanged until then.
        """
        name = checked_path(path)
        check_source(tensor)
        offset = checked_offset(offset, tensor.nbytes)
        return self._submit(Write(name, [memory_of(tensor, is_destination=False)], offset))

    def write_atomic(self, path: FilePath, tensors: Tensor | Iterable[Tensor]) -> Future[int]:
        """Replace the whole file with a tensor, or with several laid end to end.

        The path always holds all of the old file or all of the new one. The future gives the
        number of bytes once the new one is flushed to the disk.
        """
        name = checked_path(path)
        if isinstance(tensors, Mapping | str | bytes) or not isinstance(tensors, Iterable):
            raise TypeError(
                f"tensors must be a tensor or a list of tensors, not {type(tensors).__name__}"
            )
        parts = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if not parts:  # probably an exhausted iterator, so do not empty the file
            raise ValueError("tensors is empty; to make an empty file, pass torch.empty(0)")
        for index, part in enumerate(parts):
            check_source(part, "tensor" if part is tensors else f"tensors[{index}]")
        memories = [memory_of(part, is_destination=False) for part in parts]
        return self._submit(AtomicWrite(name, memories, 0))

    def wait(self) -> None:
        """Wait for every transfer queued so far, then raise the first failure not yet seen."""
        futures = list(self._unreported.copy())
        concurrent.futures.wait(futures)
        for future in futures:
            self._forget(future)  # so that later failures are logged, unless they are asked for
        for future in futures:
            if future.has_unseen_failure:
                future.result()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.wait()
        else:  # the block's own error is the one to raise
            concurrent.futures.wait(self._unreported.copy())

    def _submit(self, operation: Operation[T]) -> Future[T]:
        future: TransferFuture[T] = TransferFuture(self._forget)
        transfer = Transfer(operation, future, self._pool, self._block_size, self._direct)
        self._remember(future)
        try:
            self._pool.submit(transfer.run)
        except BaseException:  # Ctrl-C: `wait` must not wait for what was never queued
            self._forget(future)
            raise
        return future

    def _remember(self, future: TransferFuture[Any]) -> None:
        self._unreported[future] = None

    def _forget(self, future: TransferFuture[Any]) -> None:
        self._unreported.pop(future, None)


class _SharedEngine(Engine):
    def _remember(self, future: TransferFuture[Any]) -> None:
        """Nobody can call `wait`, so a failure is logged as soon as its future is dropped."""


def _reset_in_child() -> None:
    for engine in _engines:
        engine._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)

_shared = _SharedEngine()
read, write, write_atomic = _shared.read, _shared.write, _shared.write_atomic
