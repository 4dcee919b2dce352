"""Turns the dynamic loader's complaint into its cause."""

import contextlib
import os
import re
import subprocess
from collections.abc import Sequence

from opdock import gpu
from opdock.errors import BuildError
from opdock.extension._arguments import Extension
from opdock.extension._opening import Binary

_FIXES = {
    "undefined symbol": "add the source or library that defines it; c++filt makes its name legible",
    "module export function": "name the module TORCH_EXTENSION_NAME in PYBIND11_MODULE; "
    "for TORCH_LIBRARY alone, pass is_python_module=False",
    "cannot open shared object": "name the library in `libraries`, or add -Wl,-rpath,FOLDER to "
    "extra_ldflags",
    "failed to map segment": "put OPDOCK_CACHE_DIR on a file system that is not mounted noexec",
}


def explain(extension: Extension, binary: Binary, error: BaseException) -> BuildError:
    summary = f"{extension.title} was built, but cannot be loaded."
    said = str(error.__cause__ or error)  # torch wraps the loader's words
    if needed := re.search(r"version \W((?:GLIBCXX|CXXABI)_[\w.]+)\W not found", said):
        in_use = gpu.mapped_library("libstdc++.so") or "an older one"
        compilers = _cxx_library_of(binary.compiler)
        return BuildError(
            summary,
            found=f"it needs {needed[1]} from its compiler's C++ library, {compilers}\n"
            f"this process has loaded {in_use}, which is older",
            fix="upgrade the older one (conda install -c conda-forge libstdcxx), set CXX to an "
            "older compiler, or start Python with the newer one in LD_PRELOAD",
        )
    fix = next((fix for sign, fix in _FIXES.items() if sign in said), "correct what it reports")
    return BuildError(summary, found=said, fix=fix)


def _cxx_library_of(compiler: Sequence[str]) -> str:
    with contextlib.suppress(OSError, gpu.ChildFailed, subprocess.TimeoutExpired):
        if os.path.isabs(path := gpu.output_of([*compiler, "-print-file-name=libstdc++.so"])):
            return os.path.realpath(path)
    return f"the libstdc++ of {' '.join(compiler)}"
