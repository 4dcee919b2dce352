"""Packs tables for GPU kernels and launches them. Nothing here waits for the device.

The layouts and constants are those of csrc/gpu/table.h, optimizer.h and measure.h.
"""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from opdock.gpu._driver import THREADS, Module
from opdock.hookspecs import Device
from opdock.ops._table import StepOptions, TensorTable

_CHUNK = 4096
_TABLE_BYTES = 3840 - 64
_PREPARED_BYTES = 64
_MOST_STATES = 3
_BLOCKS_FOR_A_CORE = 32


class _Part(NamedTuple):
    """The rows of one launch."""

    first_row: int
    rows: int
    chunks: int
    blocks: int
    packed: bytes


class _Prepared:
    """The launches that work out each row's constants, and the memory that these use."""

    def __init__(
        self,
        name: str,
        table: TensorTable,
        step: StepOptions,
        lr: float | Tensor,
        options: bytes,
        advance: bool,
    ) -> None:
        device, rows = table.device, len(table)
        # Once the launches are queued, torch's allocator keeps these for the stream's work.
        self._memory = torch.empty((rows + 1) * _PREPARED_BYTES, dtype=torch.uint8, device=device)
        numbers = (lr, step.grad_factor, 0.0 if step.skip is None else step.skip)
        self._numbers = [_on(device, number) for number in numbers]
        scalars = b"".join(map(_pack_scalar, self._numbers))
        self.launches = []
        for first in range(0, rows, THREADS):
            steps = table.written_addresses[rows + first : rows + min(first + THREADS, rows)]
            rates = 0 if step.rate_factors is None else step.rate_factors.data_ptr() + 8 * first
            head = struct.pack("PP48sii", self.at(first), rates, scalars, len(steps), advance)
            places = array("I", table.places[first : first + THREADS])
            tail = _padded(steps) + _padded(places) + bytes(8) + options
            self.launches.append((f"{name}_prepare", 1, head + tail))

    def at(self, row: int) -> int:
        start = self._memory.data_ptr()
        return start + -start % _PREPARED_BYTES + row * _PREPARED_BYTES


class DeviceLibrary:
    threads = THREADS  # in a block

    def __init__(self, module: Module, device: Device) -> None:
        self._module = module
        self._most_blocks = _BLOCKS_FOR_A_CORE * (device.cores or 128)

    def optimizer(self, name: str) -> Callable[..., None]:
        def run(table: TensorTable, step: StepOptions, lr: float | Tensor, options: bytes) -> None:
            prepared = _Prepared(name, table, step, lr, options, advance=True)
            states = len(table.written_addresses) // len(table) - 2
            launches = list(prepared.launches)
            for part in self._optimizer_parts(table):
                head = struct.pack(
                    "Pii", prepared.at(part.first_row), states, step.stochastic_rounding
                )
                launches.append((name, part.blocks, head + part.packed))
            self._module.launch(table.device.index or 0, launches)

        return run

    def measure(self, name: str) -> Callable[..., Tensor]:
        def run(table: TensorTable, step: StepOptions, options: bytes) -> Tensor:
            prepared = _Prepared(name, table, step, 0.0, options, advance=False)
            parts = self._optimizer_parts(table)
            of_rows = torch.zeros(len(table), 2, dtype=torch.float64, device=table.device)
            of_chunks = of_rows.new_empty(max((part.chunks for part in parts), default=0), 2)
            launches = list(prepared.launches)
            for part in parts:
                sums = of_chunks.data_ptr(), of_rows.data_ptr() + 16 * part.first_row
                packed = struct.pack("PPP", prepared.at(part.first_row), *sums) + part.packed
                launches.append((f"{name}_chunks", part.blocks, packed))
                launches.append((f"{name}_rows", part.rows, packed))
            self._module.launch(table.device.index or 0, launches)
            return of_rows

        return run

    def sum_of_squares(self, name: str) -> Callable[[TensorTable], Tensor]:
        def run(table: TensorTable) -> Tensor:
            parts = list(self._parts(table, [table.grad_addresses], 1))
            starts = [0, *accumulate(part.blocks for part in parts)]
            sums = torch.empty(starts[-1], dtype=torch.float64, device=table.device)
            launches = [
                (name, part.blocks, struct.pack("P", sums.data_ptr() + 8 * start) + part.packed)
                for part, start in zip(parts, starts, strict=False)
            ]
            self._module.launch(table.device.index or 0, launches)
            return sums.sum()

        return run

    def launch(
        self, name: str, device: torch.device, size: int, blocks: int | None, packed: bytes
    ) -> None:
        blocks = blocks or min(-(-size // THREADS), self._most_blocks)
        self._module.launch(device.index or 0, [(name, blocks, packed)])

    def _optimizer_parts(self, table: TensorTable) -> list[_Part]:
        params, _, *states = _columns(table.written_addresses, len(table))
        return list(self._parts(table, [params, table.grad_addresses, *states], 2 + _MOST_STATES))

    def _parts(
        self, table: TensorTable, addresses: Sequence["array[int]"], slots: int
    ) -> Iterator[_Part]:
        width = 3 + slots
        per_launch = _TABLE_BYTES // (8 * width)
        if width not in table.launch_rows:
            table.launch_rows[width] = _unaddressed_rows(table, width, per_launch)
        words = table.launch_rows[width]
        for column, each in enumerate(addresses, 3):
            words[column::width] = each
        for first in range(0, len(table), per_launch):
            some = words[first * width : (first + per_launch) * width]
            if chunks := some[-width + 1]:
                rows = len(some) // width
                packed = struct.pack("q", rows) + some.tobytes()
                yield _Part(first, rows, chunks, min(chunks, self._most_blocks), packed)


def _unaddressed_rows(table: TensorTable, width: int, per_launch: int) -> "array[int]":
    counts = [end - start for start, end in pairwise([0, *table.ends])]
    chunk_ends = [
        end
        for first in range(0, len(counts), per_launch)
        for end in accumulate(-(-count // _CHUNK) for count in counts[first : first + per_launch])
    ]
    words = array("Q", bytes(8 * width * len(counts)))
    words[0::width], words[1::width] = array("Q", counts), array("Q", chunk_ends)
    words[2::width] = table.kinds
    return words


def _padded(column: "array[int]") -> bytes:
    return column.tobytes().ljust(column.itemsize * THREADS, b"\0")


def _columns(addresses: "array[int]", rows: int) -> list["array[int]"]:
    return [addresses[start : start + rows] for start in range(0, len(addresses), rows)]


def _on(device: torch.device, number: float | Tensor) -> float | Tensor:
    """A number that the kernel can read with no wait: by value, or as fp64 on its own device."""
    if isinstance(number, Tensor) and (number.device == device or not number.is_cpu):
        return number.detach().to(device, torch.float64, non_blocking=True)
    return float(number)


def _pack_scalar(number: float | Tensor) -> bytes:
    if isinstance(number, Tensor):
        return struct.pack("Pd", number.data_ptr(), 0.0)
    return struct.pack("Pd", 0, number)
