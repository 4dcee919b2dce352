"""The trials on other instruction levels, another compiler, sanitizers, and ARM under qemu."""

import ctypes
import platform
import struct
import subprocess
from pathlib import Path

import pytest
import torch

import opdock
from attention.trials import BOTH_KERNELS, check_everything
from blocks.trials import OPS, WIDTHS, trial
from opdock.build._inputs import INCLUDE_DIR
from opdock.ops import _tensors
from opdock.ops._definition import definition
from opdock.ops._libraries import HostLibrary
from opdock.ops._loading import bound
from opdock_cpu import _kernels, _processor, _toolchain
from opdock_cpu._levels import LEVELS
from support.tools import program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-builds from x86-64"),
]
X86 = LEVELS["x86_64"]
SOURCE = Path(__file__).with_name("driver.cpp")
QUICKLY = ["-O0", "-Dalways_inline=", "-Wno-psabi"]  # builds several times sooner
SANITIZED = [*QUICKLY, "-fsanitize=address,undefined", "-fno-sanitize-recover"]


class DriverLibrary(HostLibrary):
    """Sends each launch to driver.cpp, with the tensors whose addresses were taken for it."""

    def __init__(self, process, monkeypatch):
        self._process, self._tensors, address = process, [], torch.Tensor.data_ptr
        self._address, self.image = address, b""  # as in release 0.1, it records no types
        monkeypatch.setattr(
            torch.Tensor, "data_ptr", lambda t: self._tensors.append(t) or address(t)
        )

    def launch(self, name, device, size, blocks, packed):
        extents = {}
        for each in filter(torch.numel, self._tensors):
            start = self._address(each)
            ends = extents.setdefault(each.untyped_storage().data_ptr(), [])
            ends += start, start + _tensors.span(each)
        regions = [(min(ends), max(ends) - min(ends)) for ends in extents.values()]
        send = self._process.stdin.write
        send(struct.pack("64sQQ", name.encode(), len(packed) // 8, len(regions)) + packed)
        for region in regions:
            send(struct.pack("QQ", *region) + ctypes.string_at(*region))
        self._process.stdin.flush()
        for start, length in regions:
            returned = self._process.stdout.read(length)
            assert len(returned) == length, f"{name} ended the driver"
            ctypes.memmove(start, returned, length)
        self._tensors.clear()


def compile_driver(compiler, *flags):
    includes = [f"-I{INCLUDE_DIR}", f"-I{_kernels.FOLDER}"]
    subprocess.run([program(compiler), *_toolchain._FLAGS, *includes, SOURCE, *flags], check=True)


@pytest.fixture
def drive(tmp_path, monkeypatch, launches):
    def run(compiler, flags, runner=()):
        compile_driver(compiler, *flags, "-o", tmp_path / "driver")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*runner, tmp_path / "driver"], **pipes) as process:
            library = DriverLibrary(process, monkeypatch)
            for op in OPS:
                monkeypatch.setattr(
                    opdock.ops.load(op), "kernel", bound(definition(op), library, "cpu")
                )
                for seed in range(len(WIDTHS)):
                    trial(op, seed)
            assert len(launches) == 2 * len(OPS) * len(WIDTHS)
            launches.clear()
            library.image = (tmp_path / "driver").read_bytes()  # attention's types are recorded
            kernel = bound(definition("attention"), library, "cpu")
            monkeypatch.setattr(opdock.ops.load("attention"), "kernel", kernel)
            check_everything()
            assert launches == BOTH_KERNELS * 3
        assert process.returncode == 0

    return run


def has(level):
    return X86[level].features <= _processor.this_processor().features


def test_the_baseline_from_clang(drive):
    drive("clang++", [*X86["x86_64"].flags, *QUICKLY])


def test_avx2_under_sanitizers(drive):
    if not has("avx2"):
        pytest.skip("this processor has no avx2")
    drive("g++", [*X86["avx2"].flags, *SANITIZED])


def test_avx512_or_else_its_width_in_portable_code(drive):
    if has("avx512"):
        return drive("g++", X86["avx512"].flags)
    compile_driver("g++", *X86["avx512"].flags, "-fsyntax-only")
    return drive("clang++", ["-DOPDOCK_PORTABLE=16", *QUICKLY])


@pytest.mark.qemu
def test_neon_under_qemu(drive):
    flags = [*LEVELS["aarch64"]["neon"].flags, "-static"]
    drive("aarch64-linux-gnu-g++", flags, [program("qemu-aarch64")])
