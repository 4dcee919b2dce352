"""Runs `ZIG ARGUMENT...` as a C++ compiler. It is a build step, so it imports nothing of opdock."""

import os
import subprocess
import sys


def main(zig: str, *arguments: str) -> int:
    if not _has_cache():
        os.environ["ZIG_GLOBAL_CACHE_DIR"] = os.path.abspath("zig-cache")
    # `zig c++` takes a minute to build libc++ before its first link, and few kernels need it.
    if "-shared" in arguments:
        as_c = subprocess.run([zig, "cc", *arguments], capture_output=True)
        if as_c.returncode == 0:
            return 0
    return subprocess.call([zig, "c++", *arguments])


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
