"""DeepSpeed's `async_io` module, on `opdock.io`."""

import os
import threading
from typing import Any

import torch
from torch import Tensor

from opdock import io
from opdock.errors import OpdockError
from opdock.integrations.deepspeed import _pinned
from opdock.integrations.deepspeed._native import NativeModule
from opdock.integrations.deepspeed._transfer_order import Access, PendingTransfers
from opdock.io._checks import check_source, checked_count, checked_offset, checked_path
from opdock.ops._tensors import as_bytes, span

_SECTOR = 512


class Handle:
    """`aio_handle`. The settings tune libaio, so here they are only reported back."""

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        block_size = checked_count(block_size, "block_size", 1)
        queue_depth = checked_count(queue_depth, "queue_depth", 1)
        parallelism = checked_count(intra_op_parallelism, "intra_op_parallelism", 1)
        self.get_block_size = lambda: block_size
        self.get_queue_depth = lambda: queue_depth
        self.get_single_submit = lambda: bool(single_submit)
        self.get_overlap_events = lambda: bool(overlap_events)
        self.get_intra_op_parallelism = lambda: parallelism
        self.get_alignment = lambda: parallelism * _SECTOR
        self._engine = io.Engine()
        self._lock = threading.RLock()
        self._pending = PendingTransfers()
        self._to_validate: list[tuple[Tensor, str, int]] = []
        self._count = 0

    new_cpu_locked_tensor = staticmethod(_pinned.allocate)
    free_cpu_locked_tensor = staticmethod(_pinned.free)
    is_pinned = staticmethod(_pinned.is_pinned)

    def async_pread(self, buffer: Tensor, filename: str, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, True, file_offset)

    def async_pwrite(
        self, buffer: Tensor, filename: Any = None, file_offset: int = 0, *, fd: int | None = None
    ) -> int:
        target = filename if fd is None else fd
        path = _path_of(target) if isinstance(target, int) else target
        return self.pwrite(buffer, path, False, True, file_offset)

    def sync_pread(self, buffer: Tensor, filename: str, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: Tensor, filename: str, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def pread(self, *arguments: Any, **keywords: Any) -> int:
        return self._transfer(True, *arguments, **_renamed(keywords))

    def pwrite(self, *arguments: Any, **keywords: Any) -> int:
        return self._transfer(False, *arguments, **_renamed(keywords))

    def read(self, buffer: Tensor, filename: str, validate: bool, file_offset: int = 0) -> int:
        Handle().pread(buffer, filename, validate, False, file_offset)  # `wait` must not count it
        return 0

    def write(self, buffer: Tensor, filename: str, validate: bool, file_offset: int = 0) -> int:
        Handle().pwrite(buffer, filename, validate, False, file_offset)
        return 0

    def wait(self) -> int:
        """Finish all that was queued since the last call, and return how many that was."""
        with self._lock:
            count, to_validate = self._count, self._to_validate
            self._count, self._to_validate = 0, []
            self._pending.clear()
            self._engine.wait()
        for each in to_validate:
            _validate(*each)
        return count

    def _transfer(
        self,
        is_read: bool,
        buffer: Tensor,
        filename: str,
        validate: bool,
        is_async: bool,
        file_offset: int = 0,
    ) -> int:
        check_source(buffer, "buffer")
        path, offset = checked_path(filename), checked_offset(file_offset, buffer.nbytes)
        in_file = range(offset, offset + buffer.nbytes)
        in_memory = range(buffer.data_ptr(), buffer.data_ptr() + span(buffer))
        access = Access(is_read, path, in_file, in_memory)
        data = buffer.data  # DeepSpeed's transfers go unseen by autograd's version counter
        with self._lock:
            self._pending.wait_for_conflicts(access)
            if is_async and not is_read and not _pinned.is_pinned(data):
                # DeepSpeed copies such a buffer in the call, so its caller may change it at once.
                data = io.aligned_empty(data.shape, dtype=data.dtype).copy_(data)
                access = access._replace(in_memory=range(0))
            move = self._engine.read if is_read else self._engine.write
            self._pending.append((access, move(path, data, offset=offset)))
            self._count += 1
            if validate:
                self._to_validate.append((data, path, offset))
            return 0 if is_async else self.wait()


def _renamed(keywords: dict[str, Any]) -> dict[str, Any]:
    return {"is_async" if name == "async" else name: value for name, value in keywords.items()}


def _path_of(descriptor: int) -> str:
    import fcntl  # Windows lacks it, and still gets the optimizers

    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise ValueError(f"file descriptor {descriptor} is read-only; open the file for writing")
    return f"/proc/self/fd/{descriptor}"


def _validate(buffer: Tensor, path: str, offset: int) -> None:
    held = as_bytes(buffer.cpu().contiguous())
    if not torch.equal(io.read(path, torch.empty_like(held), offset=offset).result(), held):
        raise OpdockError(
            f"{path} differs from the buffer after a transfer at offset {offset}.",
            fix="leave both alone until wait() returns; if nothing changed them, check the drive",
        )


class AsyncIO(NativeModule):
    aio_handle = Handle

    @staticmethod
    def aio_read(buffer: Tensor, filename: str, *settings: Any) -> int:
        *tuning, validate = settings
        return Handle(*tuning).read(buffer, filename, validate)

    @staticmethod
    def aio_write(buffer: Tensor, filename: str, *settings: Any) -> int:
        *tuning, validate = settings
        return Handle(*tuning).write(buffer, filename, validate)
