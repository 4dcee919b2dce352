"""Reads the argument types that opdock/detail/signature.h records in a kernel's binary.

A signature has one letter for each member of the kernel's struct.
"""

import functools
import re
from typing import NamedTuple

import torch

from opdock.gpu._driver import THREADS

_MARK = b"opdock.signature:"
_RECORD = re.compile(re.escape(_MARK) + rb"(launch|rows|budget):(\w*):([A-Za-z]*);")
# PTX is text, and spells out an array as decimal numbers.
_RECORD_IN_PTX = re.compile(rb"\{(%s[\d, ]*)\}" % b", ".join(b"%d" % byte for byte in _MARK))

_VALUES = {
    "q": "an int",
    "d": "a float",
    "M": "a float32, bfloat16 or float16 tensor",
    "S": "a strided tensor",
}
_TYPED = {
    "f": (torch.float32, torch.complex64),
    "D": (torch.float64, torch.complex128),
    "E": (torch.bfloat16,),
    "e": (torch.float16, torch.complex32),
    "B": (torch.bool, torch.uint8),
    "b": (torch.int8, torch.uint8, torch.bool),
    "h": (torch.int16, torch.uint16, torch.bfloat16, torch.float16),
    "i": (torch.int32, torch.uint32),
    "l": (torch.int64, torch.uint64),
}
# Kernels use unsigned integers for the bits of any type.
_UNSIGNED_BYTES = {"H": 2, "I": 4, "L": 8}


class Budget(NamedTuple):
    """Of a GPU's row kernel, as in opdock/rows/layout.h."""

    packs: int = 0
    f32_packs: int = 0
    threads: int = THREADS


def budget(image: bytes, entry: str) -> Budget:
    """The entry point's recorded budget, or the default if its binary has none."""
    for kind, name, letters in _all_records(image):
        if (kind, name) == ("budget", entry):
            packs, f32_packs, threads = (ord(letter) - ord("a") for letter in letters)
            return Budget(packs, f32_packs, threads * THREADS)
    return Budget()


def recorded(image: bytes, entry: str) -> tuple[str, ...]:
    """The entry point's signature; if it has none by name, every one that has no name."""
    records = _records(image)
    named = [letters for _, name, letters in records if name == entry]
    return tuple(dict.fromkeys(named or (letters for _, name, letters in records if not name)))


def entry_points(image: bytes) -> list[str]:
    """Those that have a record by their own name."""
    return sorted({name for _, name, _ in _records(image) if name})


def is_named(image: bytes, entry: str) -> bool:
    """Whether the entry point has a record by its own name."""
    return any(name == entry for _, name, _ in _records(image))


def takes_rows(image: bytes, entry: str) -> bool:
    """Whether OPDOCK_ROWS made it, so that a Grid comes before its arguments and not a size."""
    return any((kind, name) == ("rows", entry) for kind, name, _ in _records(image))


def _records(image: bytes) -> list[tuple[str, str, str]]:
    return [each for each in _all_records(image) if each[0] != "budget"]


@functools.lru_cache(256)
def _all_records(image: bytes) -> list[tuple[str, str, str]]:
    arrays = (bytes(map(int, each.split(b","))) for each in _RECORD_IN_PTX.findall(image))
    return [
        (kind.decode(), name.decode(), letters.decode())
        for text in (image, *arrays)
        for kind, name, letters in _RECORD.findall(text)
    ]


def accepts(letter: str, dtype: torch.dtype) -> bool:
    """Whether the member is a pointer that may point to a tensor of this dtype."""
    if letter in _UNSIGNED_BYTES:
        return dtype.itemsize == _UNSIGNED_BYTES[letter]
    return letter == "P" or dtype in _TYPED.get(letter, ())


def describe(letter: str) -> str:
    if letter in _UNSIGNED_BYTES:
        return f"a tensor of {8 * _UNSIGNED_BYTES[letter]}-bit elements"
    if letter in _TYPED:
        name = str(_TYPED[letter][0]).removeprefix("torch.")
        return f"{'an' if name.startswith('int') else 'a'} {name} tensor"
    return _VALUES.get(letter, "a tensor")
