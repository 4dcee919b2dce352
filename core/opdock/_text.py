"""Formats text for messages. Control characters from a plugin or a compiler are escaped."""

import signal
from collections.abc import Iterable

# Windows has no signals: a process that crashes exits with one of these.
_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000409: "an abort",
}


def printable(text: str) -> str:
    """Escape control characters and stray surrogates, keeping line breaks and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def decode(output: bytes) -> str:
    return output.decode("utf-8", "backslashreplace").replace("\r\n", "\n").strip()


def listing(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def describe_exit(status: int) -> str:
    """Put a `subprocess` return code in words."""
    if status >= 0xC0000000:
        return f"was ended by {_WINDOWS_FAULTS.get(status, 'a fault')} (0x{status:X})"
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def describe_exception(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # a plugin's __str__ may raise too
        return type(error).__name__
