"""Runs `ZIG ARGUMENT...` as a C++ compiler. It is a build step, so it imports nothing of opdock.

Before its first link for a system, zig compiles the runtime libraries that the link names. That
takes about two minutes for libc++, and as long for MinGW's. So a link tries the fewest first.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

# Windows grows a stack one page at a time. So a function calls this before it takes a large frame,
# to touch each page of the rax bytes below its own. It must leave every register as it was.
_STACK_PROBE = """\
.globl ___chkstk_ms
___chkstk_ms:
    push %rcx; push %rdx
    lea 24(%rsp), %rcx; mov %rcx, %rdx; sub %rax, %rdx
1:  sub $4096, %rcx
    cmp %rdx, %rcx; cmovb %rdx, %rcx
    testb $0, (%rcx)
    cmp %rdx, %rcx; ja 1b
    pop %rdx; pop %rcx
    ret
"""
_WINDOWS_OWN_RUNTIME = ("-nostdlib", "-Wl,--no-entry", "-lucrtbase")
# In a linker's errors. The one for macOS leaves names mangled.
_CXX_SYMBOL = re.compile(rb"std::|operator |typeinfo|__(cxa|cxx|gxx|dynamic_cast|Z)|_Unwind")


def main(zig: str, *arguments: str) -> int:
    own_folder = os.path.abspath("zig-cache")  # it goes with the build's folder
    os.environ["ZIG_LOCAL_CACHE_DIR"] = own_folder
    if not _has_cache():
        os.environ["ZIG_GLOBAL_CACHE_DIR"] = own_folder
    if "-shared" not in arguments or "-c" in arguments:
        return subprocess.call([zig, "c++", *arguments])
    for extra in _quicker_links(arguments):
        link = subprocess.run([zig, "cc", *arguments, *extra], capture_output=True)
        if link.returncode == 0:
            return 0
    if _CXX_SYMBOL.search(link.stderr):
        return subprocess.call([zig, "c++", *arguments])
    sys.stderr.buffer.write(link.stderr)
    return link.returncode


def _quicker_links(arguments: Sequence[str]) -> Iterator[Sequence[str]]:
    if "x86_64-windows-gnu" in arguments and not any(map(_may_need_start_up, arguments)):
        Path("stack_probe.s").write_text(_STACK_PROBE)
        yield "stack_probe.s", *_WINDOWS_OWN_RUNTIME
    yield ()


def _may_need_start_up(word: str) -> bool:
    """Only MinGW's runtime calls constructors, and a link without it would drop them silently."""
    if word.endswith(".o") and os.path.isfile(word):
        return bool(re.search(rb"\.[cd]tors|\.CRT\$", Path(word).read_bytes()))
    return word.startswith(("-l", "-Wl,", "-Xlinker", "@")) or word.endswith((".a", ".lib", ".obj"))


def _has_cache() -> bool:
    """zig keeps each system's C runtime in a cache of its own, and stops if it cannot write it."""
    if os.name == "nt" or "ZIG_GLOBAL_CACHE_DIR" in os.environ:
        return True
    home = os.environ.get("HOME", "")
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache"), "zig")
    if not os.path.isabs(folder):
        return False
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
