"""Explains a library that needs a newer libstdc++ than this process has, as under conda."""

import contextlib
import os
import re
from collections.abc import Sequence

from opdock import gpu
from opdock.errors import BuildError


def older_cxx_library(summary: str, loader_said: str, compiler: Sequence[str]) -> BuildError | None:
    needed = re.search(r"version \W((?:GLIBCXX|CXXABI)_[\w.]+)\W not found", loader_said)
    if needed is None:
        return None
    in_use = gpu.mapped_library("libstdc++.so") or "an older one"
    compilers = _cxx_library_of(compiler) if compiler else "on the machine that built it"
    return BuildError(
        summary,
        found=f"it needs {needed[1]} from its compiler's C++ library, {compilers}\n"
        f"this process has loaded {in_use}, which is older",
        fix="upgrade the older one (conda install -c conda-forge libstdcxx), set CXX to an "
        "older compiler, or start Python with the newer one in LD_PRELOAD",
    )


def _cxx_library_of(compiler: Sequence[str]) -> str:
    with contextlib.suppress(gpu.ChildFailed):
        if os.path.isabs(path := gpu.output_of([*compiler, "-print-file-name=libstdc++.so"])):
            return os.path.realpath(path)
    return f"the libstdc++ of {' '.join(compiler)}"
