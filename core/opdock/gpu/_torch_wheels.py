"""Chooses among PyTorch's published builds, and words the command that installs one."""

import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from opdock import host

INDEX = "https://download.pytorch.org/whl"
# The first release of torch that has wheels for each of the newer Pythons.
_FIRST_RELEASE_FOR = {(3, 14): (2, 9), (3, 15): (2, 13)}


class TorchWheel(NamedTuple):
    """One build in PyTorch's wheel index."""

    release: str  # "2.9.1"
    variant: str  # its folder in the index, and its local version: "cu128"
    platforms: Sequence[str]  # as `sysconfig.get_platform` names them
    targets: Sequence[str]


def torch_fix(advice: str, wheels: Sequence[TorchWheel], cards: Sequence[Sequence[str]]) -> str:
    """`advice`, then the command for the best of these wheels. `cards` holds each one's targets."""
    if command := install_command(wheels, cards):
        return f"{advice}:\n{command}"
    if not wheels:
        return advice
    return f"{advice}; opdock knows none in PyTorch's index that fits, so try the vendor's own"


def install_command(wheels: Sequence[TorchWheel], cards: Sequence[Sequence[str]]) -> str | None:
    """Prefers the most cards, then the installed release, which others may pin, then the newest."""
    import sysconfig

    torch = host.torch_build()
    installed = torch.version.partition("+")[0] if torch else ""
    oldest = max([(0, 0), *(r for p, r in _FIRST_RELEASE_FOR.items() if sys.version_info >= p)])

    def served(wheel: TorchWheel) -> int:
        return sum(not set(card).isdisjoint(wheel.targets) for card in cards)

    def is_installed(wheel: TorchWheel) -> bool:
        """A release's patches are all built alike."""
        is_release = re.fullmatch(r"\d+\.\d+\.\d+", installed)
        return bool(is_release) and _series(installed) == _series(wheel.release)

    usable = [
        each
        for each in wheels
        if sysconfig.get_platform() in each.platforms and _series(each.release) >= oldest
    ]
    usable = [each for each in usable if served(each) or not cards]
    if not usable:
        return None
    best = max(usable, key=lambda each: (served(each), is_installed(each), _series(each.release)))
    # Without the local version, pip would take the build that is here for the one asked for.
    version = f"{installed if is_installed(best) else best.release}+{best.variant}"
    python = "python" if getattr(sys, "frozen", False) else sys.executable or "python"
    pip = f"-m pip install torch=={version} --index-url {INDEX}/{best.variant}"
    return f"{_quoted(python)} {pip}"


def _series(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")[:2]))


def _quoted(path: str) -> str:
    import shlex
    import subprocess

    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(path)
