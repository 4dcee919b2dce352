"""The `launch` that an op's `native` function is given: one call for host and device."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdock.gpu._driver import THREADS, Shape
from opdock.ops._arguments import budget
from opdock.ops._layout import Rows, Struct, lay_out
from opdock.ops._libraries import DeviceLibrary, Library
from opdock.ops._memo import Known, Writer, has_come_before, remember

Dimensions = int | Sequence[int]

_MOST_THREADS = 1024
_MOST_SHARED_BYTES = 48 << 10  # more needs a setting that only some cards have
_MOST_BLOCKS = 2**24 - 1  # HIP counts a grid's threads in 32 bits
# These are the row kernels' own, in opdock/rows.h.
_SEGMENT, _GPU_PACK = 16384, 8
_MOST_ROW_BLOCKS, _MOST_PARTS = 4096, 512
_COLUMNS_IN_A_CORE = 16384  # whose sums a multiprocessor's registers hold


class Launcher:
    """`copies` lets it copy a tensor that a row kernel could not read in place."""

    def __init__(self, library: Library, device: torch.device | str, copies: bool = False) -> None:
        self.library, self._device, self._copies = library, device, copies
        self._known: Known = {}

    @functools.cached_property
    def device(self) -> torch.device:
        """Made late, since an op can be loaded before torch knows its vendor's device type."""
        return torch.device(self._device)

    def __call__(
        self,
        kernel: str,
        *arguments: Any,
        size: int,
        blocks: Dimensions | None = None,
        threads: Dimensions | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Run a kernel over `size` items. The other options shape a GPU's launch."""
        if not (isinstance(size, int) and 0 <= size < 2**63):
            raise ValueError(f"{kernel} needs size from 0, as an int, not {size!r}")
        shape = None
        if blocks is not None or threads is not None or shared_bytes:
            shape = _shape(kernel, blocks, threads, shared_bytes)
        key = kernel, len(arguments), size, shape
        for recall in self._known.get(key, ()):
            if recall(arguments):
                return
        self._check_and_run(key, kernel, [size], arguments, size, shape)

    def rows(
        self,
        kernel: str,
        *arguments: Any,
        like: Tensor,
        parts: int = 0,
        span: int = 0,
        swapped: bool = False,
        members: str = "",
    ) -> None:
        """Run a kernel made by OPDOCK_ROWS over the rows of `like`.

        Args:
            parts: from `column_sums`, if the kernel sums down its columns.
            span: the number of columns that the kernel walks, if that is less than the width.
            swapped: visit the two dimensions before the last in the other order.
            members: the struct's letters, for a binary that records none and has a `Strided`.
        """
        key = kernel, len(arguments), like.shape, parts, span, swapped
        for recall in self._known.get(key, ()):
            if recall(arguments):
                return
        if not like.dim():
            raise ValueError(f"like= of {kernel} must have at least one dimension, but is 0-d")
        made_for = (getattr(each, "_opdock_sums", None) for each in arguments if each is not like)
        if any(each and each[0] == like.shape and each[1] != parts for each in made_for):
            raise ValueError(
                f"{kernel} is given sums from launch.column_sums, so it needs that call's "
                f"number of parts, as parts=; it has {parts or 'none'}"
            )
        grid, shape = self._grid(kernel, like, parts, span)
        rows = Rows(like.shape, swapped, members, self._copies)
        self._check_and_run(key, kernel, grid, arguments, like.numel(), shape, rows)

    def column_sums(self, like: Tensor, count: int) -> tuple[int, list[Tensor]]:
        """A number of parts, and `count` matrices for each part's sums down the columns of `like`.

        The parts depend on the shape and the GPU alone, so totals repeat on any number of threads.
        """
        width = like.shape[-1]
        if not (count and like.numel()):
            return 0, [like.new_zeros((1, width), dtype=torch.float32) for _ in range(count)]
        rows = like.numel() // width
        if isinstance(self.library, DeviceLibrary):  # as many as fill the card once
            columns = self.library.cores * _COLUMNS_IN_A_CORE
            least, most = 4, max(columns >> (width - 1).bit_length(), 1)
        else:
            least, most = max(min(rows // 16, 32), 8192 // width, 1), _MOST_PARTS
        parts = -(-rows // max(least, -(-rows // most)))
        options: dict[str, Any] = {"dtype": torch.float32, "device": like.device}
        sums = [torch.empty(parts, width, **options) for _ in range(count)]
        for each in sums:  # a launch with more parts would write past their end
            each._opdock_sums = like.shape, parts  # type: ignore[attr-defined]
        return parts, sums

    def bare(self, kernel: str, *arguments: Any, size: int) -> None:
        """For a struct that is not a `Launch`, and so does not begin with the size."""
        key = kernel, len(arguments), size
        if not any(recall(arguments) for recall in self._known.get(key, ())):
            self._check_and_run(key, kernel, [], arguments, size, None)

    def _check_and_run(
        self,
        key: tuple[Any, ...],
        kernel: str,
        head: Sequence[int],
        arguments: Sequence[Any],
        size: int,
        shape: Shape | None,
        rows: Rows | None = None,
    ) -> None:
        """Also remember a function that makes the same launch, for arguments that match these."""
        laid = lay_out(self.library, kernel, self.device, head, arguments, rows)
        if not size:
            return
        packed, where = struct.pack(laid.letters, *laid.words), (kernel, self.device, size, shape)
        self.library.launch(*where, packed)
        if laid.arguments is arguments and has_come_before(self._known, key):
            writer = Writer(arguments)
            packing, conditions = _repacking(writer, laid, packed)
            library, *fixed = map(writer.constant, (self.library, *where))
            call = f"{library}.launch({', '.join(fixed)}, {packing}) or True"
            remember(self._known, key, writer.recall(call, conditions))

    def _grid(
        self, kernel: str, like: Tensor, parts: int, span: int
    ) -> tuple[list[int], Shape | None]:
        """Grid in opdock/rows.h, and the blocks that a GPU needs for it."""
        if not like.numel():
            return [0] * 5, None
        width = like.shape[-1]
        rows = like.numel() // width
        parts, team_bits, shape = parts or rows, 0, None
        if isinstance(self.library, DeviceLibrary):
            limits = budget(self.library.image, kernel)
            kept = limits.f32_packs if like.dtype is torch.float32 else limits.packs
            team_bits = _team_bits(span or width, kept, limits.threads)
            segment = kept * _GPU_PACK << team_bits or _SEGMENT
            threads, block = parts * -(-width // segment) << team_bits, max(THREADS, 1 << team_bits)
            shape = Shape((min(-(-threads // block), _MOST_ROW_BLOCKS), 1, 1), (block, 1, 1))
        return [rows, width, parts, -(-rows // parts), team_bits], shape


def _repacking(writer: Writer, laid: Struct, packed: bytes) -> tuple[str, list[str]]:
    """Code that packs the same struct with other addresses and numbers, and when it may."""
    letters, words, conditions, start = "", [], [], 0
    for slot, place in laid.places.items():
        name, value = f"a{place}", laid.arguments[place]
        if isinstance(value, torch.dtype):
            conditions.append(f"{name} is {writer.constant(value)}")
            continue
        if fixed := packed[start : 8 * slot]:
            letters += f"{len(fixed)}s"
            words.append(writer.constant(fixed))
        letters, start = letters + laid.letters[slot], 8 * slot + 8
        words.append(f"{name}.data_ptr()" if isinstance(value, Tensor) else name)
        conditions += [f"-2**63 <= {name} < 2**63"] * isinstance(value, int)
    pack = struct.Struct(f"{letters}{len(packed) - start}s").pack
    words.append(writer.constant(packed[start:]))
    return f"{writer.constant(pack)}({', '.join(words)})", conditions


def _team_bits(columns: int, kept: int, most_threads: int) -> int:
    """The fewest threads that hold these columns, since each then has the most loads in flight."""
    packs = -(-columns // _GPU_PACK)
    threads = max(-(-packs // (kept or 1)), min(packs, 8))  # 8 read a whole cache line
    return (min(threads, most_threads) - 1).bit_length()


def _shape(kernel: str, blocks: Any, threads: Any, shared_bytes: Any) -> Shape:
    def three(name: str, given: Any, most: tuple[int, int, int]) -> Any:
        sizes = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not 1 <= len(sizes) <= 3 or not all(
            isinstance(size, int) and 0 < size <= limit
            for size, limit in zip(sizes, most, strict=False)
        ):
            raise ValueError(
                f"{kernel} needs {name} from 1 to {most[0]}, or up to three numbers from 1 to "
                f"{most}, not {given!r}"
            )
        return (*sizes, 1, 1)[:3]

    threads = three("threads", THREADS if threads is None else threads, (1024, 1024, 64))
    if math.prod(threads) > _MOST_THREADS:
        raise ValueError(f"{kernel} can have {_MOST_THREADS} threads in a block, not {threads}")
    most = min(_MOST_BLOCKS, (2**32 - 1) // threads[0]), 65535, 65535
    if not (isinstance(shared_bytes, int) and 0 <= shared_bytes <= _MOST_SHARED_BYTES):
        raise ValueError(
            f"{kernel} needs shared_bytes from 0 to {_MOST_SHARED_BYTES}, not {shared_bytes!r}"
        )
    blocks = Shape().blocks if blocks is None else three("blocks", blocks, most)
    return Shape(blocks, threads, shared_bytes)
