"""Checks that this machine has the libraries that a job names, and puts them on its paths."""

import ctypes.util
import importlib.util
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .spec import JobRefused

_SHARED = ("cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "nccl", "nvrtc")
LIBRARIES = (*_SHARED, "opdock", "torch")


def add_path(env: dict[str, str], variable: str, folder: Path, *, first: bool = False) -> None:
    present = [each for each in env.get(variable, "").split(os.pathsep) if each]
    if first:
        env[variable] = os.pathsep.join([str(folder), *present])
    elif str(folder) not in present:
        env[variable] = os.pathsep.join([*present, str(folder)])


def toolkits(env: dict[str, str]) -> list[Path]:
    return [Path(home) for home in (env.get("CUDA_HOME"), "/usr/local/cuda") if home]


def provide(libraries: Sequence[str], env: dict[str, str], private: Path) -> None:
    # `python` must be the interpreter whose packages are checked here. Where it already is, the
    # order stays, or /usr/bin would come to hide a toolkit's compilers.
    own = Path(sys.executable).parent
    names = ("python.exe",) if sys.platform == "win32" else ("python", "python3")
    if any(_is_hidden(own / name, env["PATH"]) for name in names):
        add_path(env, "PATH", own, first=True)
    for name in libraries:
        if name == "opdock":
            _provide_opdock(env, private)
        elif name in _SHARED:
            (_provide_dll if sys.platform == "win32" else _provide_shared)(name, env)
        elif importlib.util.find_spec(name) is None:
            raise JobRefused(
                f"the job needs {name}, which {platform.node()} lacks.",
                found=f"{sys.executable} cannot import it",
                fix=f"install {name} for that interpreter",
            )


def _is_hidden(program: Path, search_path: str) -> bool:
    return program.exists() and shutil.which(program.name, path=search_path) != str(program)


def _provide_opdock(env: dict[str, str], private: Path) -> None:
    command = private / "bin" / "opdock"
    command.parent.mkdir()
    if sys.platform == "win32":
        env["_OPDOCK_PYTHON"] = sys.executable  # cmd reads its scripts in a legacy code page
        command.with_suffix(".cmd").write_text('@"%_OPDOCK_PYTHON%" -m opdock %*\n')
    else:
        command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m opdock "$@"\n')
        command.chmod(0o755)
    add_path(env, "PATH", command.parent, first=True)
    add_path(env, "PYTHONPATH", private / "site", first=True)


def _provide_dll(name: str, env: dict[str, str]) -> None:
    named = [Path(each) for each in env["PATH"].split(os.pathsep) if each]
    wheels = [
        folder
        for site in sys.path
        for pattern in ("torch/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64")
        for folder in Path(site).glob(pattern)
    ]
    folder = next((each for each in (*named, *wheels) if any(each.glob(f"{name}64_*.dll"))), None)
    if folder is None:
        raise JobRefused(
            f"the job needs {name}, which {platform.node()} lacks.",
            found=f"no {name}64_*.dll on PATH or in the wheels of {sys.executable}",
            fix="install it there, or put its folder on PATH",
        )
    add_path(env, "PATH", folder)


def _provide_shared(name: str, env: dict[str, str]) -> None:
    def holding(folders: Iterable[Path]) -> Path | None:
        return next((each for each in folders if any(each.glob(f"lib{name}.so*"))), None)

    named = [Path(each) for each in env.get("LD_LIBRARY_PATH", "").split(os.pathsep) if each]
    folder = holding([*named, *(home / "lib64" for home in toolkits(env))])
    if folder is None and ctypes.util.find_library(name):
        return
    folder = folder or holding(
        each for site in sys.path for each in Path(site).glob("nvidia/*/lib")
    )
    if folder is None:
        raise JobRefused(
            f"the job needs {name}, which {platform.node()} lacks.",
            found=f"no lib{name}.so in the system's folders, LD_LIBRARY_PATH, the CUDA toolkit "
            f"or the wheels of {sys.executable}",
            fix="install it there, or name its folder with --env LD_LIBRARY_PATH=FOLDER",
        )
    add_path(env, "LD_LIBRARY_PATH", folder)
    add_path(env, "LIBRARY_PATH", folder)
    if (headers := folder.parent / "include").is_dir():
        # Unlike CPATH, these rank below the -isystem folders of a toolkit.
        add_path(env, "C_INCLUDE_PATH", headers)
        add_path(env, "CPLUS_INCLUDE_PATH", headers)
