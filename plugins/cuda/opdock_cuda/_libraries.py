"""Finds NVIDIA's libraries, with their headers, by their files. Nothing is loaded."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from opdock import Library, Unavailable, gpu, hookimpl, host
from opdock_cuda import _search


class _LibraryFiles(NamedTuple):
    header: str
    version_header: str
    version_macro: str  # the name of its first part; the others follow it
    wheel: str  # its folder under nvidia/, until CUDA 13 gathered most in one
    variables: tuple[str, ...] = ()


_LIBRARIES = {
    "cudart": _LibraryFiles("cuda_runtime_api.h", "", "", "cuda_runtime"),
    "cudnn": _LibraryFiles(
        "cudnn.h", "cudnn_version.h", "CUDNN_MAJOR", "cudnn", ("CUDNN_HOME", "CUDNN_PATH")
    ),
    "nccl": _LibraryFiles("nccl.h", "nccl.h", "NCCL_MAJOR", "nccl", ("NCCL_HOME", "NCCL_ROOT")),
    "cublas": _LibraryFiles("cublas_v2.h", "cublas_api.h", "CUBLAS_VER_MAJOR", "cublas"),
    "cublasLt": _LibraryFiles("cublasLt.h", "cublas_api.h", "CUBLAS_VER_MAJOR", "cublas"),
    "cufft": _LibraryFiles("cufft.h", "cufft.h", "CUFFT_VER_MAJOR", "cufft"),
    "curand": _LibraryFiles("curand.h", "curand.h", "CURAND_VER_MAJOR", "curand"),
    "cusolver": _LibraryFiles(
        "cusolverDn.h", "cusolver_common.h", "CUSOLVER_VER_MAJOR", "cusolver"
    ),
    "cusparse": _LibraryFiles("cusparse.h", "cusparse.h", "CUSPARSE_VER_MAJOR", "cusparse"),
    "nvrtc": _LibraryFiles("nvrtc.h", "", "", "cuda_nvrtc"),
}
# Their headers include cuda_fp16.h, which includes nv/target, which torch does not bring.
_WITH_HALF_TYPES = ("cublas", "cublasLt", "cusolver", "cusparse", "nccl")
_SEARCH_VARIABLES = (*_search.HOME_VARIABLES, "CONDA_PREFIX")


@hookimpl
def opdock_find_library(name: str) -> Library | Unavailable | None:
    return next((find(each) for each in _LIBRARIES if each.lower() == name), None)


def find(name: str) -> Library | Unavailable:
    found = _locate(name)
    return _with_cuda_headers(found) if isinstance(found, Library) else found


def _locate(name: str) -> Library | Unavailable:
    known, misses = _LIBRARIES[name], []
    named = _search.named_roots(known.variables)
    # A library that was asked for is never replaced.
    for root, how in named or _search.library_roots(known.wheel):
        if flaw := "" if named else _search.major_version_mismatch(root):
            misses.append(f"{root}: {flaw}")
        elif library := in_root(name, root, how):
            if named or how == "in a wheel":  # these outrank CUDA_HOME
                return library
            reason = f"it holds no {name} for this torch; the one at {root} is used"
            return replace(library, warnings=_search.ignored_variable_warnings(how, reason))
    where = f"{named[0][1]}={named[0][0]}" if named else "wheels, CUDA_HOME, conda or the system"
    torch = host.torch_build()
    missing = f"there is no {known.header} with {_search.file_name(name)} in {where}"
    return Unavailable(
        reason="\n".join([missing, *misses]),
        fix=f"set {(*known.variables, 'CUDA_HOME')[0]} to the folder above its include and lib"
        + ("" if torch and torch.cuda else ", or install a CUDA build of torch, which brings it"),
    )


def in_root(name: str, root: str, how: str) -> Library | None:
    known = _LIBRARIES[name]
    headers = _search.headers_in(root, known.header)
    files = _search.libraries_in(root, name)
    if not (headers and files):
        return None
    folder = os.path.dirname(headers[0])
    return Library(
        name=name,
        version=_version(folder, known) or ".".join(map(str, _search.toolkit_version(root))),
        found=f"{how}, at {root}",
        include_dirs=[folder],
        files=files[:1],
        variables=[*known.variables, *_SEARCH_VARIABLES],
    )


def _version(folder: str, known: _LibraryFiles) -> str:
    try:
        with open(os.path.join(folder, known.version_header), errors="replace") as file:
            text = file.read()
    except OSError:
        return ""
    stem = known.version_macro.removesuffix("MAJOR")
    return ".".join(re.findall(rf"#define\s+{stem}(?:MAJOR|MINOR|PATCH\w*)\s+(\d+)", text)[:3])


def _with_cuda_headers(library: Library) -> Library | Unavailable:
    """All of NVIDIA's headers include the runtime's, and those include some of nvcc's."""
    roots = [root for root, _ in _search.library_roots("cuda_runtime", "cuda_nvcc", "cuda_cccl")]
    roots = [root for root in roots if not _search.major_version_mismatch(root)]
    folders = list(library.include_dirs)
    for header in ("cuda_runtime_api.h", "crt/host_defines.h", "nv/target"):
        places = [*folders, *_folders_with(header, roots), *_triton_header_folders()]
        folder = next((f for f in places if os.path.isfile(os.path.join(f, header))), None)
        if folder is None and (header != "nv/target" or library.name in _WITH_HALF_TYPES):
            return Unavailable(
                reason=f"{library.name} is {library.found}, but {header} is missing",
                fix="set CUDA_HOME to a toolkit, or install the missing wheel in torch's version "
                "of CUDA: cuda-toolkit[cudart,crt,cccl], or nvidia-cuda-cccl-cu12",
            )
        folders += [folder] if folder and folder not in folders else []
    return replace(library, include_dirs=folders)


def _folders_with(header: str, roots: Iterable[str]) -> list[str]:
    return [path[: -len(header) - 1] for root in roots for path in _search.headers_in(root, header)]


def _triton_header_folders() -> list[str]:
    """With nothing but `pip install torch`, the only copy of nvcc's headers is Triton's."""
    torch = host.torch_build()
    site = os.path.dirname(torch.folder) if torch else None
    return gpu.find_files(site, "triton/backends/nvidia/include") if site else []


def header_folders() -> list[str]:
    """Include folders of the libraries that torch's CUDA headers need. A toolkit may lack them."""
    found = (_locate(name) for name in ("cublas", "cusparse", "cusolver"))
    return [each.include_dirs[0] for each in found if isinstance(each, Library)]
