"""Every instruction level gives the reference's bits, also under sanitizers and qemu."""

import itertools
import platform
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from opdock.build._inputs import INCLUDE_DIR
from opdock.ops._builtin import _quantizer
from opdock.ops._tensors import NATIVE_DTYPES
from opdock_cpu import _kernels, _processor, _toolchain
from opdock_cpu._levels import LEVELS
from support.quantizing import DTYPES, MODES, awkward_groups
from support.tools import program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-builds from x86-64"),
]
X86, ARM = LEVELS["x86_64"], LEVELS["aarch64"]
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover", "-Wno-psabi"]
SIZES = [(1, 2), (31, 32), (33, 6), (97, 34), (640, 32), (4201, 128), (4201, 4100)]


@pytest.fixture(scope="module")
def jobs():
    """The driver's input, and each tensor that it must write."""
    given, expected = [], []
    normal = torch.randn(4201, generator=torch.Generator().manual_seed(0))
    for dtype, mode in itertools.product(DTYPES, MODES):
        bits, symmetric, seed = mode.values()
        inputs = [(normal[:count].to(dtype), size + (bits == 8)) for count, size in SIZES]
        awkward = awkward_groups(dtype)
        for x, size in [
            *inputs,
            (awkward.reshape(-1), 8),
            (awkward[::7].repeat(1, 5).view(-1), 40),
        ]:
            job = len(x), size, bits, NATIVE_DTYPES[dtype], symmetric, seed or -1
            given += [struct.pack("6q", *job), x.view(torch.uint8).numpy().tobytes()]
            codes, scales, offsets = _quantizer.quantize(
                x, bits, size, symmetric, seed and torch.tensor(seed)
            )
            parts = codes, scales, None if symmetric else offsets
            values = _quantizer.dequantize(*parts, x.shape, dtype, bits, size)
            expected += [(job, each) for each in (*parts, values) if each is not None]
    return b"".join(given), expected


def built(folder, compiler, flags):
    command = [program(compiler), *_toolchain._FLAGS, *flags, f"-I{INCLUDE_DIR}"]
    command += [f"-I{_kernels.FOLDER}", Path(__file__).with_name("driver.cpp")]
    subprocess.run([*command, "-o", folder / "driver"], check=True)
    return folder / "driver"


def assert_agrees(jobs, *command):
    given, expected = jobs
    done = subprocess.run(command, input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert len(done.stdout) == sum(each.nbytes for _, each in expected)
    start = 0
    for job, tensor in expected:
        found = torch.frombuffer(
            bytearray(done.stdout[start : start + tensor.nbytes]), dtype=tensor.dtype
        )
        assert ((found == tensor) | (found.isnan() & tensor.isnan())).all(), job
        start += tensor.nbytes


@pytest.mark.parametrize(
    ("compiler", "level", "flags"),
    [
        ("g++", "x86_64", []),
        ("g++", "avx2", SANITIZERS),
        ("clang++", "avx2", []),
        ("g++", "avx512", []),
        # AVX-512's width and code, for hosts that cannot run AVX-512 itself.
        ("g++", "x86_64", ["-DOPDOCK_PORTABLE=16", *SANITIZERS, "-O0"]),
    ],
    ids=["baseline", "avx2-sanitized", "avx2-clang", "avx512", "sixteen-lanes-sanitized"],
)
def test_x86_levels(tmp_path, jobs, compiler, level, flags):
    driver = built(tmp_path, compiler, [*X86[level].flags, *flags])
    if not X86[level].features <= _processor.this_processor().features:
        pytest.skip(f"it compiles, but this processor has no {level}")
    assert_agrees(jobs, driver)


@pytest.mark.qemu
def test_neon_under_qemu(tmp_path, jobs):
    driver = built(tmp_path, "aarch64-linux-gnu-g++", [*ARM["neon"].flags, "-static"])
    assert_agrees(jobs, program("qemu-aarch64"), driver)
