"""DeepSpeed programs on opdock's kernels and builder."""

import sys

from opdock._extras import require
from opdock.errors import OpdockError
from opdock.integrations.deepspeed import _import_hook

__all__ = ["install"]

#: The releases whose source was compared with this package.
_KNOWN_VERSIONS = ("0.20.2", "0.20.3")


def install(*, check_version: bool = True) -> None:
    """Give DeepSpeed's optimizers, transformer layer, inference and async I/O opdock's kernels.

    Call it before or after `import deepspeed`, but before making an optimizer or an engine. It
    also holds in the `multiprocessing` workers that start afterwards.

    Args:
        check_version: False tries a release of DeepSpeed that opdock does not know.
    """
    if "deepspeed" not in sys.modules or sys.modules["deepspeed"] is None:
        require(
            "opdock.integrations.deepspeed",
            "deepspeed",
            requirement=f"deepspeed=={_KNOWN_VERSIONS[-1]}",
        )
    if check_version and (version := _version()).partition("+")[0] not in _KNOWN_VERSIONS:
        raise OpdockError(
            "opdock does not know this version of DeepSpeed, so it has changed nothing.",
            found=f"DeepSpeed {version}; opdock knows {' and '.join(_KNOWN_VERSIONS)}",
            fix=f"run `pip install deepspeed=={_KNOWN_VERSIONS[-1]}`, or call "
            "install(check_version=False) and compare the losses with a run without it",
        )
    _import_hook.patch_once_imported()
    _import_hook.patch_in_workers()


def _version() -> str:
    if version := getattr(sys.modules.get("deepspeed"), "__version__", None):
        return str(version)
    import importlib_metadata

    try:
        return importlib_metadata.version("deepspeed")
    except importlib_metadata.PackageNotFoundError:
        return "of no stated version"
