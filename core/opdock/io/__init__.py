"""Asynchronous reads and writes between tensors and files, with direct I/O where possible."""

from opdock.io._buffers import aligned_empty
from opdock.io._engine import Engine, read, write, write_atomic
from opdock.io._errors import TransferError

__all__ = ["Engine", "TransferError", "aligned_empty", "read", "write", "write_atomic"]
