"""A command line for NVRTC and hiprtc, whose interfaces differ only in their names.

    python -I -S _rtc.py LIBRARY PRELOAD PREFIX PRODUCT SOURCE OUTPUT [OPTION...]

It runs as a build step, in a process with no torch, and so imports only the standard library.
"""

import ctypes
import os
import sys
from typing import Any


def _encode(option: str) -> bytes:
    if sys.platform == "win32" and option.startswith("-I") and not option.isascii():
        # NVRTC opens headers in the legacy code page. A short name fits any, if the disk has them.
        short = ctypes.create_unicode_buffer(1 << 15)
        ctypes.WinDLL("kernel32").GetShortPathNameW(option[2:], short, len(short))
        return f"-I{short.value or option[2:]}".encode("mbcs", "replace")
    return os.fsencode(option)


def main(library: str, preload: str, prefix: str, product: str, *rest: str) -> int:
    source, output, *options = rest
    if preload:  # found by name later, although its folder is on no search path
        ctypes.CDLL(preload)
    compiler = ctypes.CDLL(library)
    program = ctypes.c_void_p()

    def call(name: str, *arguments: Any) -> int:
        return int(getattr(compiler, prefix + name)(*arguments))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        call(f"Get{what}", program, buffer)
        return buffer.raw[: size.value]

    with open(source, "rb") as file:
        text = file.read()
    words = [_encode(word) for word in (*options, f"-I{os.path.dirname(source)}")]
    name = os.fsencode(os.path.basename(source))
    status = call("CreateProgram", ctypes.byref(program), text, name, 0, None, None)
    status = status or call(
        "CompileProgram", program, len(words), (ctypes.c_char_p * len(words))(*words)
    )
    sys.stderr.buffer.write(fetch("ProgramLog").rstrip(b"\0"))
    code = b"" if status else fetch(product)
    if not code:
        print(f"\nerror: {prefix} produced no code (status {status})", file=sys.stderr)
        return 1
    with open(output, "wb") as result:
        result.write(code)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except OSError as error:
        sys.exit(f"error: {error}")
