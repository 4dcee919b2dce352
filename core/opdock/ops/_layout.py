"""Checks a launch's arguments against its kernel's struct, and lays them out as 8-byte words."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdock.ops import _arguments, _tensors
from opdock.ops._libraries import Library

_MOST_ARGUMENTS = 400  # a GPU launch holds under 4 KB
_ROW_DTYPES = {**_tensors.NATIVE_DTYPES, torch.bool: 3}
_WORDS = {"M": 3, "S": 5}  # other members have one


class Rows(NamedTuple):
    """The options of `launch.rows` that bear on its arguments."""

    shape: Sequence[int]
    swapped: bool
    members: str
    copies: bool


class Struct(NamedTuple):
    letters: str  # for `struct.pack`
    words: list[float]
    places: dict[int, int]  # for each word that an argument's value or address fills, its place
    arguments: Sequence[Any]  # those that were given, unless a tensor had to be copied


def lay_out(
    library: Library,
    kernel: str,
    device: torch.device,
    head: Sequence[int],
    arguments: Sequence[Any],
    rows: Rows | None,
) -> Struct:
    if len(arguments) > _MOST_ARGUMENTS:
        raise ValueError(f"{kernel} has {len(arguments)} arguments; the most is {_MOST_ARGUMENTS}")
    copies = bool(rows and rows.copies)
    kinds = tuple(_kind(kernel, i, each, device, bool(rows)) for i, each in enumerate(arguments))
    image, stated = library.image, rows.members if rows else library.stated_members(kernel)
    members = _members(image, kernel, kinds, bool(rows), stated)
    if _arguments.is_named(image, kernel) and _arguments.takes_rows(image, kernel) != bool(rows):
        how = "launch(..., size=)" if rows else "launch.rows(..., like=)"
        raise TypeError(f"{kernel} is {'not ' * bool(rows)}made by OPDOCK_ROWS; call {how}")
    words: list[float] = [*head]
    letters, places, sent, unused = "q" * len(head), {}, arguments, iter(range(len(arguments)))
    for member in members:
        slot = len(words)
        if member == "N":
            assert rows is not None
            words += _in_walking_order((1, 1, *rows.shape), rows.swapped)
        elif (value := arguments[place := next(unused)]) is None:
            words += [0] * _WORDS.get(member, 1)
        elif isinstance(value, Tensor):
            laid, following = _laid_out(value, member, rows)
            if laid.data_ptr() != value.data_ptr():
                if not copies:  # what the kernel wrote to a copy would be lost
                    raise ValueError(
                        f"argument {place} of {kernel} must be a plain, contiguous tensor"
                    )
                sent = [*sent[:place], laid, *sent[place + 1 :]]
            places[slot] = place
            words += laid.data_ptr(), *following
        else:
            places[slot] = place
            words.append(_tensors.NATIVE_DTYPES[value] if type(value) is torch.dtype else value)
        letters += ("d" if member == "d" else "q") * (len(words) - slot)
    return Struct(letters, words, places, sent)


def _kind(
    kernel: str, place: int, value: object, device: torch.device, any_strides: bool
) -> torch.dtype | str:
    """A tensor's dtype, or the letter of a number, or "" for None, which fits any member."""
    what = f"argument {place} of {kernel}"
    if isinstance(value, Tensor):
        if (value.device.type, value.device.index or 0) != (device.type, device.index or 0):
            raise ValueError(f"{what} is on {value.device}, but the op runs on {device}")
        is_ordinary = _tensors.is_plain(value) and _tensors.is_strided(value)
        if not is_ordinary or not _tensors.is_ready(value, any_strides):
            raise ValueError(f"{what} must be a plain, contiguous tensor")
        _tensors.check_memory(value, what)
        return value.dtype
    if value is None:
        return ""
    if isinstance(value, float):
        return "d"
    number = _tensors.NATIVE_DTYPES.get(value) if type(value) is torch.dtype else value
    if not (isinstance(number, int) and -(2**63) <= number < 2**63):
        raise TypeError(
            f"{what} must be a tensor, a 64-bit int, a float, a bool, None, "
            f"or the dtype fp32, bf16 or fp16, not {value!r}"
        )
    return "q"


@functools.lru_cache(1024)
def _members(image: bytes, kernel: str, kinds: tuple[Any, ...], for_rows: bool, stated: str) -> str:
    """The letters of the struct's members, from the binary's record where it has one."""
    recorded = _arguments.recorded(image, kernel)
    usual = "".join(
        kind if kind in ("d", "q") else "M" if for_rows else "P" if kind else "q" for kind in kinds
    )
    if not _arguments.is_named(image, kernel):
        # Any struct in the binary may be this kernel's, or none, so only pointer types count.
        recorded = tuple(each for each in recorded if not _misfit(each, kinds, types=False))
    misfits = {each: _misfit(each, kinds) for each in recorded or [stated or usual]}
    for members, misfit in misfits.items():
        if not misfit:
            return members
    raise TypeError(next(iter(misfits.values())).replace("KERNEL", kernel))


def _misfit(members: str, kinds: Sequence[Any], types: bool = True) -> str:
    members = members.replace("N", "")
    if len(members) != len(kinds):
        return f"KERNEL takes {len(members)} arguments, not {len(kinds)}"
    for place, (member, kind) in enumerate(zip(members, kinds, strict=True)):
        if isinstance(kind, str):
            fits, given = kind in (member, ""), kind and _arguments.describe(kind)
        else:
            given = f"a tensor of {str(kind).removeprefix('torch.')}"
            fits = kind in _ROW_DTYPES if member in _WORDS else _arguments.accepts(member, kind)
            fits = fits if types else member not in "dq"
        if not fits:
            is_number = isinstance(kind, str) and member not in "dq"
            wanted = "a tensor" if is_number else _arguments.describe(member)
            return (
                f"argument {place} of KERNEL must be {wanted}, as its struct says, not {given} "
                "(the first is argument 0)"
            )
    return ""


def _laid_out(tensor: Tensor, member: str, rows: Rows | None) -> tuple[Tensor, list[int]]:
    """A view or a copy that the member can describe, and the words that follow its address."""
    if member not in _WORDS:
        return tensor.contiguous(), []
    assert rows is not None
    dtype, tensor = _ROW_DTYPES[tensor.dtype], tensor if tensor.dim() else tensor.unsqueeze(0)
    if member == "M":
        if tensor.is_contiguous():
            return tensor, [dtype, tensor.shape[-1] * tensor.itemsize]
        tensor = _with_unit_stride(tensor.reshape(-1, tensor.shape[-1]))
        return tensor, [dtype, tensor.stride(0) * tensor.itemsize]
    tensor = _with_unit_stride(tensor)
    if len(rows.shape) > 4 and tensor.dim() > 3:
        tensor = _with_unit_stride(tensor.expand(*rows.shape[:-3], -1, -1, -1).flatten(0, -4))
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    apart = 0, 0, 0, *(0 if size == 1 else stride * tensor.itemsize for size, stride in steps)
    return tensor, [dtype, apart[-4], *_in_walking_order(apart, rows.swapped)]


def _in_walking_order(by_dimension: Sequence[int], swapped: bool) -> tuple[int, int]:
    middle, inner = by_dimension[-3:-1]
    return (inner, middle) if swapped else (middle, inner)


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.size(-1) == 1 else tensor.contiguous()
