"""Standard output is the job's alone. opdock's messages go to standard error."""

import codecs
import sys
from typing import TextIO

from opdock import _signals
from opdock._text import printable


def note(text: str) -> None:
    with _signals.suppress(OSError):  # with the terminal closed, the files must still come back
        print(f"opdock: {printable(text)}", file=sys.stderr, flush=True)


def show(stream: TextIO, data: bytes, decoder: codecs.IncrementalDecoder) -> None:
    if hasattr(stream, "buffer"):
        stream.flush()
        stream.buffer.write(data)
    else:  # a notebook's, or a StringIO
        stream.write(decoder.decode(data))
    stream.flush()
