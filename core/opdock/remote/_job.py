"""What to run, and on what. A `Job` checks its fields when it is made."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from opdock._text import listing
from opdock.remote._worker.libraries import LIBRARIES
from opdock.remote._worker.profilers import PROFILERS

_CALLS_OPDOCK = re.compile(
    r"(?:^|[;&|({`\n]|\s-m)\s*"  # where a command starts
    r"(?:(?:\w+=\S*|if|then|else|do|time|env|exec|nice|timeout\s+\S+)\s+)*opdock(?:\s|$)"
)


@dataclass(frozen=True, kw_only=True)
class Job:
    run: str  # a shell line
    compile: str | None = None  # a shell line; if it fails, `run` is not started
    folder: str | os.PathLike[str] = "."  # sent less what git ignores
    gpu: str | None = None  # a kind, such as "H100"
    gpu_memory: float | None = None  # the least for each GPU, in GB as the card is sold
    gpu_count: int = 0  # becomes 1 when only a kind or a memory is given
    libraries: Sequence[str] = ()  # gains those that the commands and the profiler imply
    profile: Literal["nsys", "ncu", "torch"] | None = None
    fetch: Sequence[str] = ()  # paths or glob patterns, relative to the folder
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # values may be secrets
    timeout: float = 1800  # seconds, for both commands together
    max_upload: int = 100_000_000  # bytes, before compression

    def __post_init__(self) -> None:
        _check_text("run", self.run)
        for name in ("compile", "gpu"):
            if getattr(self, name) is not None:
                _check_text(name, getattr(self, name))
        for name in ("libraries", "fetch"):
            _check_texts(name, getattr(self, name))
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"folder must be a path, not {self.folder!r}")
        _check_positive("timeout", self.timeout)
        _check_positive("max_upload", self.max_upload)
        if self.gpu_memory is not None:
            _check_positive("gpu_memory", self.gpu_memory)
        if type(self.gpu_count) is not int:
            raise TypeError(f"gpu_count must be a whole number, not {self.gpu_count!r}")
        if self.gpu_count < 0:
            raise ValueError(f"gpu_count must be 0 or more, not {self.gpu_count}")
        if self.profile not in (None, *PROFILERS):
            raise ValueError(f"{self.profile!r} is no profiler; use one of {listing(PROFILERS)}")
        for pattern in self.fetch:
            _check_pattern(pattern)
        _check_environment(self.env)

        object.__setattr__(self, "libraries", self._all_libraries())
        object.__setattr__(self, "fetch", tuple(self.fetch))
        object.__setattr__(self, "env", dict(self.env))
        if self.gpu or self.gpu_memory:
            object.__setattr__(self, "gpu_count", self.gpu_count or 1)

    def _all_libraries(self) -> tuple[str, ...]:
        names = {name.lower() for name in self.libraries}
        if unknown := names.difference(LIBRARIES):
            raise ValueError(f"{min(unknown)!r} is no known library; use {listing(LIBRARIES)}")
        if any(_CALLS_OPDOCK.search(line) for line in (self.compile or "", self.run)):
            names.add("opdock")
        if "opdock" in names or self.profile == "torch":
            names.add("torch")
        return tuple(sorted(names))


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {text!r}")
    if not text.strip() or "\0" in text:
        raise ValueError(f"{name} must not be blank or hold a NUL character, but is {text!r}")


def _check_texts(name: str, texts: object) -> None:
    if isinstance(texts, str) or not isinstance(texts, Sequence):
        raise TypeError(f"{name} must be a list of strings, not {texts!r}")
    for text in texts:
        _check_text(f"each of {name}", text)


def _check_positive(name: str, number: object) -> None:
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} must be a number, not {number!r}")
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {number!r}")


def _check_pattern(pattern: str) -> None:
    path = PurePath(pattern)
    if path.anchor or ".." in path.parts:
        raise ValueError(
            f"cannot fetch {pattern!r}, which leaves the working folder; have the command copy "
            "the file into that folder, and name it by a relative path"
        )


def _check_environment(env: object) -> None:
    if not isinstance(env, Mapping):
        raise TypeError(f"env must map names to values, but is a {type(env).__name__}")
    for name, value in env.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ValueError(f"{name!r} is no variable name; use letters, digits and _")
        if not isinstance(value, str):
            raise TypeError(f"the value of {name} must be a string, not a {type(value).__name__}")
        if "\0" in value:
            raise ValueError(f"the value of {name} must not hold a NUL character")
