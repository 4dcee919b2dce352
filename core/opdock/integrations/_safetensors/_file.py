"""A safetensors file with a versioned manifest, and with checksums, which safetensors lacks.

Files of every version must always open. docs/inference.md describes the format.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opdock.errors import OpdockError
from opdock.io._atomic_file import AtomicFile
from opdock.io._errors import TransferError, TransferFailure, explain
from opdock.io._file import File

VERSION = "1"
_VERSION, _MANIFEST, _CHECKSUM = "opdock.version", "opdock.manifest", "opdock.manifest_crc32"


def write(path: str, tensors: dict[str, Tensor], manifest: dict[str, Any]) -> None:
    """The tensors are contiguous and on the CPU, and share no memory."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    checksums = {key: _checksum(each) for key, each in tensors.items()}
    text = json.dumps(manifest | {"crc32": checksums}, separators=(",", ":"))
    metadata = {_VERSION: VERSION, _MANIFEST: text, _CHECKSUM: str(zlib.crc32(text.encode()))}
    summary = f"cannot write {path}."
    try:
        with contextlib.closing(AtomicFile(path, needs_name=True)) as file:
            file.fill_by(lambda name: save_file(tensors, name, metadata))
            file.publish()
    except SafetensorError as error:
        fix = "check the disk's free space; a file that was at this path is unchanged"
        raise TransferError(summary, found=str(error), fix=fix) from error
    except (OSError, TransferFailure) as error:
        raise explain(error, summary) from None


class Reader:
    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file = path, file
        metadata = file.metadata() or {}
        if _VERSION not in metadata:
            raise OpdockError(
                f"{path} holds no quantized model.",
                found="a safetensors file that save_quantized did not write, or a damaged one",
                fix="load its weights in the usual way, and then call quantize_weights",
            )
        if metadata[_VERSION] != VERSION:
            raise OpdockError(
                f"{path} cannot be read.",
                found=f"format version {metadata[_VERSION]}; this opdock reads version {VERSION}",
                fix="upgrade opdock",
            )
        text = metadata.get(_MANIFEST, "")
        if str(zlib.crc32(text.encode())) != metadata.get(_CHECKSUM):
            raise _damaged(path, "its manifest does not match its checksum")
        self.manifest: dict[str, Any] = json.loads(text)

    def has(self, key: str) -> bool:
        return key in self.manifest["crc32"]

    def tensor(self, key: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(key)
        if _checksum(tensor) != self.manifest["crc32"][key]:
            raise _damaged(self._path, f"{key} does not match its checksum")
        return tensor


@contextlib.contextmanager
def opened(path: str) -> Iterator[Reader]:
    from safetensors import SafetensorError, safe_open

    try:
        with contextlib.closing(File.open(path, os.O_RDONLY)) as file:
            file.size()  # refuses a folder or a pipe, in the usual words
    except (OSError, TransferFailure) as error:
        raise explain(error, f"cannot read {path}.") from None
    try:
        # A mapping would count twice in memory, and change under the model if the file did.
        with safe_open(path, "pt", backend="pread") as file:
            yield Reader(path, file)
    except SafetensorError as error:
        raise _damaged(path, str(error)) from error


def _checksum(tensor: Tensor) -> int:
    start = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode())
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, start)


def _damaged(path: str, found: str) -> OpdockError:
    return OpdockError(
        f"{path} is damaged, so the model was left unchanged.",
        found=found,
        fix="copy or download it again, or save it anew with save_quantized",
    )
