"""Sends back the files that match a pattern.

A link is followed wherever it leads within the working folder, and comes back as a copy. One that
leads out of it, nowhere, or round in a circle is left behind, with a note.
"""

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .channel import Channel

_OUTSIDE = "it links to something outside the working folder"


class FileSender:
    def __init__(self, channel: Channel, folder: Path) -> None:
        self._channel, self._folder = channel, folder
        self._done: set[Path] = set()

    def send(self, pattern: str) -> bool:
        """Return whether anything matched."""
        literal = os.path.lexists(self._folder / pattern)  # "out[0].txt" may be a file's real name
        parts = (glob.escape(pattern) if literal else pattern).replace(os.sep, "/").split("/")
        paths = list(self._match(self._folder, parts))
        for path in paths:
            self._send(path)
        return bool(paths)

    def _match(self, path: Path, parts: Sequence[str]) -> Iterator[Path]:
        """One level at a time, since `glob` would follow any link under `**`."""
        if not parts:
            yield path
        elif os.path.isdir(path) and self._enter(path):
            first, *rest = parts
            if first in ("", ".", "**"):
                yield from self._match(path, rest)
            if first not in ("", "."):
                for name in sorted(glob.glob(first, root_dir=path)):
                    yield from self._match(path / name, parts if first == "**" else rest)

    def _enter(self, folder: Path) -> bool:
        above = [each.resolve() for each in folder.parents if each.is_relative_to(self._folder)]
        if not self._is_inside(folder):
            self._skip(folder, _OUTSIDE)
        elif folder.resolve() in above:
            self._skip(folder, "it links back to a folder that holds it")
        else:
            _add_permissions(folder, 0o500)
            return True
        return False

    def _send(self, path: Path) -> None:
        if path in self._done:
            return
        try:
            if os.path.isdir(path):
                for child in sorted(path.iterdir()) if self._enter(path) else ():
                    self._send(child)
            elif not self._is_inside(path):
                self._skip(path, _OUTSIDE)
            elif os.path.isfile(path):
                self._send_file(path)
            else:
                self._skip(path, "it is not a regular file, nor a link to one")
        except OSError as error:
            self._skip(path, error.strerror)
        self._done.add(path)

    def _send_file(self, path: Path) -> None:
        _add_permissions(path, 0o400)
        with path.open("rb") as file:
            executable = bool(path.stat().st_mode & 0o100)
            self._channel.send("file", name=self._name(path), executable=executable)
            while data := file.read(2**18):
                self._channel.send_bytes("content", data)
        self._channel.send("complete")

    def _skip(self, path: Path, reason: str | None) -> None:
        if path not in self._done:
            self._done.add(path)
            self._channel.note(f"left {self._name(path)} behind: {reason}")

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._folder).replace(os.sep, "/")

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._folder)


def _add_permissions(path: Path, bits: int) -> None:
    """Make a file readable. That is harmless: the job's files are about to be deleted."""
    with contextlib.suppress(OSError):
        if (mode := path.stat().st_mode) & bits != bits:
            path.chmod(mode | bits)
