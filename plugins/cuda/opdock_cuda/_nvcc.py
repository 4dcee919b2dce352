"""Runs nvcc, which pastes its arguments into shell commands and splits them at commas.

    python -I -S _nvcc.py SOURCE NVCC [OPTION...]

So nvcc is shown only links with plain names, and escaped macros. This runs as a build step, in
the build's private folder, and imports only the standard library.
"""

import os
import re
import subprocess
import sys

_PLAIN = re.compile(r"[\w=,.:+/@%-]+", re.ASCII)


def main(source: str, nvcc: str, *options: str) -> int:
    paths: dict[bytes, bytes] = {}

    def link(path: str) -> str:
        name = b"opdock-link-%d-" % len(paths)
        paths[name] = os.fsencode(path)
        os.symlink(path, name)
        return name.decode()

    def safe(word: str) -> str:
        if word.startswith("-I") and len(word) > 2:
            return "-I" + link(word[2:])
        if word.startswith("-D"):  # once for the shell's double quotes, and once for nvcc
            return re.sub(r'([\\,"])', r"\\\1", re.sub(r"([\\$`])", r"\\\1", word))
        if word.startswith("-ccbin=") or _PLAIN.fullmatch(word):
            return word
        sys.exit(f"error: nvcc would let a shell read the flag {word!r}; take out its punctuation")

    words = [link(source), "-I" + link(os.path.dirname(source)), *map(safe, options)]
    done = subprocess.run(
        [nvcc, *words],
        env={**os.environ, "TMPDIR": "."},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    said = re.sub(rb"opdock-link-\d+-", lambda name: paths.get(name[0], name[0]), done.stdout)
    sys.stderr.buffer.write(said)
    return done.returncode


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except OSError as error:
        sys.exit(f"error: {error}")
