"""A call's arguments, checked, with every path made absolute."""

import os
import platform
from collections.abc import Iterable
from typing import Literal

import torch

from opdock import _signals
from opdock.build import _flags
from opdock.build._flags import FOLDER_OPTIONS, FORCED_OPTIONS, HEADER_OPTIONS, values_of

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Kind = Literal["module", "library", "program"]

TORCH_FOLDER = os.path.dirname(os.path.abspath(torch.__file__))
_THIS_PROCESSOR = ("-march=native", "-mcpu=native")
_LANGUAGES = {".cu": "cuda", ".cuh": "cuda", ".hip": "hip", ".sycl": "sycl"}


class Extension:
    def __init__(
        self,
        name: str,
        kind: Kind,
        sources: Paths,
        include_dirs: Paths | None,
        flags: list[str],
        device_flags: list[str],
        link_flags: list[str],
        libraries: list[str],
        with_cuda: bool | None,
        with_sycl: bool | None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        if not name or (kind == "module" and not (name.isascii() and name.isidentifier())):
            raise ValueError(f"name must be letters, digits and '_', as in C, not {name!r}")
        self.name, self.kind, self.libraries = name, kind, libraries
        self.title = f"the extension {name}"
        self.sources = list(dict.fromkeys(map(_absolute, as_strings(sources, "sources"))))
        if not self.sources:
            raise ValueError("sources must name at least one file")
        self.include_dirs = [
            _absolute(each) for each in as_strings(include_dirs, "extra_include_paths")
        ]
        self.flags = _flags.map_values(flags, HEADER_OPTIONS, _absolute_if_exists)
        self.device_flags = _flags.map_values(device_flags, HEADER_OPTIONS, _absolute_if_exists)
        self.link_flags = [
            _absolute(word) if not word.startswith("-") and os.path.isfile(word) else word
            for word in _flags.map_values(link_flags, ["-L"], _absolute_if_exists)
        ]
        self.processor = _processor([*flags, *device_flags])
        self.language = _device_language(self.sources, with_cuda, with_sycl)

    def own_files(self) -> list[str]:
        """The sources, and the headers that flags force into them."""
        forced = values_of([*self.flags, *self.device_flags], *FORCED_OPTIONS)
        return [*self.sources, *filter(os.path.isfile, forced)]

    def own_folders(self) -> list[str]:
        """The user's include folders. torch's are left out, since its version is in the key."""
        named = values_of([*self.flags, *self.device_flags], *FOLDER_OPTIONS)
        torch_headers = os.path.join(TORCH_FOLDER, "include")
        return [each for each in (*self.include_dirs, *named) if not each.startswith(torch_headers)]


def as_strings(given: Paths | None, what: str) -> list[str]:
    """A list of strings. A single string or path counts as a list of one."""
    if given is None:
        return []
    items = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    found = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"{what} must hold str or paths, not {type(item).__name__}")
        found.append(os.fsdecode(item))
        if "\0" in found[-1]:
            raise ValueError(f"{what} holds a null character: {item!r}")
    return found


def split_flags(flags: Paths | None, what: str) -> list[str]:
    return [word for flag in as_strings(flags, what) for word in _flags.split(flag.strip()) if word]


def language_of(source: str) -> str:
    return _LANGUAGES.get(os.path.splitext(source)[1], "c++")


def _device_language(
    sources: list[str], with_cuda: bool | None, with_sycl: bool | None
) -> str | None:
    found = set(map(language_of, sources)) - {"c++"}
    found |= {name for name, wanted in (("cuda", with_cuda), ("sycl", with_sycl)) if wanted}
    if "sycl" in found and len(found) > 1:
        raise ValueError("one extension cannot hold both SYCL and CUDA or HIP")
    if found and (with_sycl if "sycl" in found else with_cuda) is False:
        raise ValueError("sources hold device code, so with_cuda or with_sycl cannot be False")
    return "hip" if "hip" in found else next(iter(found), None)


def _absolute(path: str) -> str:
    # Not `abspath`, which would misread `link/..`.
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _absolute_if_exists(path: str) -> str:
    """The compiler runs in another folder. A path that does not exist may be on its search path."""
    return _absolute(path) if os.path.exists(path) else path


def _processor(flags: list[str]) -> str:
    """The CPU's features under `-march=native`, for the key: different CPUs may share a cache."""
    if not any(option in flag for flag in flags for option in _THIS_PROCESSOR):
        return ""
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            first = file.read(1 << 14).partition("\n\n")[0].splitlines()
    except OSError as error:
        _signals.reraise_if_from_handler(error)
        return platform.node()
    return "\n".join(line for line in first if line.startswith(("flags", "Features")))
