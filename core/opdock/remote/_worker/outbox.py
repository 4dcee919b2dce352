"""Sends back the files that match a pattern, and none from outside their folder."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from .channel import Channel


def matches(folder: Path, pattern: str) -> Iterator[str]:
    literal = os.path.lexists(folder / pattern)  # "out[0].txt" may be a file's real name
    for name in (
        [pattern] if literal else sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    ):
        path = folder / name
        if not (path.is_dir() and _inside(folder, path)):
            yield os.path.normpath(name)
            continue
        for parent, _, names in os.walk(path):
            yield from (os.path.relpath(Path(parent, each), folder) for each in sorted(names))


def send_file(channel: Channel, folder: Path, name: str) -> None:
    path = folder / name
    if not _inside(folder, path):
        channel.note(f"left {name} behind: it links to something outside the working folder")
    elif not os.path.isfile(path):
        channel.note(f"left {name} behind: it is not a regular file")
    else:
        try:
            with path.open("rb") as file:
                channel.send("file", name=name, executable=bool(path.stat().st_mode & 0o100))
                while data := file.read(2**18):
                    channel.send_bytes("content", data)
            channel.send("complete")
        except OSError as error:
            channel.note(f"left {name} behind: {error.strerror}")


def _inside(folder: Path, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder)
