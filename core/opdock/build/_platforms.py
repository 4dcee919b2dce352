"""The systems that a library can be for. Only a file's own header is believed about which."""

import os
import re
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from opdock import _signals
from opdock._text import listing
from opdock.errors import BuildError

#: What `opdock build --platform` takes, and the tag of each one's wheels.
WHEEL_TAGS = {
    "linux-x86_64": "manylinux2014_x86_64.manylinux_2_17_x86_64",
    "linux-aarch64": "manylinux2014_aarch64.manylinux_2_17_aarch64",
    "macos-arm64": "macosx_11_0_arm64",
    "windows-x86_64": "win_amd64",
}
MANYLINUX_GLIBC = (2, 17)

# Device code is ELF too, with a machine that is not here.
_ELF_MACHINES = {62: "linux-x86_64", 183: "linux-aarch64"}
_PE_MACHINES = {0x8664: "windows-x86_64", 0xAA64: "windows-arm64"}
_MACH_O_MACHINES = {0x100000C: "macos-arm64", 0x1000007: "macos-x86_64"}


def parse(lists: Sequence[str]) -> list[str]:
    """The platforms that these typed lists name."""
    chosen: list[str] = []
    for text in lists:
        for word in re.sub("[,;]", " ", text).split() or [text]:
            if word.lower() not in (*WHEEL_TAGS, "all"):
                fix = f"choose from {listing(WHEEL_TAGS)}, or all"
                raise BuildError(f"there is no platform named {word!r}.", fix=fix)
            chosen += WHEEL_TAGS if word.lower() == "all" else [word.lower()]
    return list(dict.fromkeys(chosen))


def current() -> str:
    if sys.platform == "win32":  # of this Python, which Windows on Arm may be emulating
        return "windows-arm64" if "(ARM64)" in sys.version else "windows-x86_64"
    return f"{'macos' if sys.platform == 'darwin' else sys.platform}-{os.uname().machine}"


def split_target(target: str) -> tuple[str | None, str]:
    """A target for a named platform is `PLATFORM/TARGET`."""
    name, _, rest = target.partition("/")
    return (name, rest) if name in WHEEL_TAGS else (None, target)


def of_library(path: Path) -> str | None:
    """None for device code, which runs under any host, and for a file that cannot be read."""
    with _signals.suppress(OSError, struct.error), open(path, "rb") as file:
        header = file.read(64)
        if header.startswith(b"\x7fELF"):
            return _ELF_MACHINES.get(struct.unpack_from("<H", header, 18)[0])
        if header.startswith(b"\xcf\xfa\xed\xfe"):
            return _MACH_O_MACHINES.get(struct.unpack_from("<I", header, 4)[0])
        if header.startswith(b"MZ"):
            file.seek(struct.unpack_from("<I", header, 60)[0] + 4)
            return _PE_MACHINES.get(struct.unpack("<H", file.read(2))[0])
    return None


def glibc_needed(library: Path) -> tuple[int, ...]:
    """The newest symbol version that a shared library names. Only the finished file can tell."""
    names = re.findall(rb"\0GLIBC_(\d+)\.(\d+)", library.read_bytes())
    return max((tuple(map(int, each)) for each in names), default=())
