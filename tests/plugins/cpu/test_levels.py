"""Every instruction level and both compilers give the same bits."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opdock
from opdock import build, registry
from opdock.build._inputs import INCLUDE_DIR
from opdock.ops._builtin import adam
from opdock.ops._libraries import HostLibrary
from opdock.ops._loading import bound
from opdock_cpu import _kernels, _processor, _toolchain
from opdock_cpu._levels import LEVELS
from support.tools import program
from support.training import DTYPES, adamw, checked_step, give_gradients, parameters

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-builds from x86-64")
X86 = LEVELS["x86_64"]


def built(op, level):
    cpu = registry.backend("cpu")
    return build.Request(cpu, op, cpu.kernels[op], level).obtain().path


def need_processor_with(level):
    if not X86[level].features <= _processor.this_processor().features:
        pytest.skip(f"this processor has no {level}")


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def drive(folder, compiler, flags, runner=()):
    source = Path(__file__).with_name("driver.cpp")
    includes = [f"-I{INCLUDE_DIR}", f"-I{_kernels.FOLDER}"]
    output(
        program(compiler), *_toolchain._FLAGS, *flags, *includes, source, "-o", folder / "driver"
    )
    rows = [line.split() for line in output(*runner, folder / "driver").splitlines()]
    return [digest for digest, _ in rows], [float(norm) for _, norm in rows]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    digests, norms = drive(tmp_path_factory.mktemp("baseline"), "g++", X86["x86_64"].flags)
    assert len(set(digests)) == 108 + 3 * 54
    return digests, norms


def assert_agree(result, expected, rows=None):
    assert result == (expected[0][:rows], pytest.approx(expected[1][:rows], rel=1e-6))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("level", X86)
def test_each_level_matches_float64(monkeypatch, level, dtype):
    library = HostLibrary(built("adam", level))  # so a level that cannot run still compiles
    need_processor_with(level)
    kernel, calls = bound(adam.OP, library, "cpu"), []
    monkeypatch.setattr(opdock.ops.load("adam"), "kernel", lambda *a: calls.append(kernel(*a)))
    params = parameters([*range(1, 70), 50_001], dtype)
    optimizer = adamw(params)
    for seed in range(2):
        give_gradients(params, seed)
        checked_step(optimizer)
    assert len(calls) == 2


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("level", ["x86_64", "avx2"])
def test_every_16_bit_value_rounds_as_the_reference_does(level, stochastic, dtype):
    need_processor_with(level)
    results = []
    for kernel in (bound(adam.OP, HostLibrary(built("adam", level)), "cpu"), adam.OP.reference):
        for decay in (0.25, 0.3, -0.7):  # ties, inexact results, and overflow
            p = torch.arange(-(2**15), 2**15).short().view(dtype)
            row = opdock.ops.Row(
                p, torch.zeros_like(p), torch.tensor(4.0), [torch.zeros_like(p) for _ in "mv"], 3
            )
            options = opdock.ops.AdamOptions(1.0, 0.9, 0.9, 1.0, decay, True, False)
            table = opdock.ops.TensorTable.of([row]).pack()
            kernel(table, opdock.ops.StepOptions(stochastic_rounding=stochastic), options)
            results.append(p)
    torch.testing.assert_close(results[:3], results[3:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "level"), [("clang++", "avx2"), ("g++", "avx512")])
def test_x86_levels_agree(tmp_path, expected, compiler, level):
    need_processor_with(level)
    assert_agree(drive(tmp_path, compiler, X86[level].flags), expected)


@pytest.mark.slow
def test_sixteen_lanes_agree_under_sanitizers(tmp_path, expected):
    """AVX-512's width in portable code, for hosts that cannot run AVX-512 itself."""
    flags = ["-DOPDOCK_PORTABLE=16", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    flags += ["-O0", "-Dalways_inline="]  # builds several times sooner
    assert_agree(drive(tmp_path, "g++", [*flags, "-Wno-psabi"]), expected)


@pytest.mark.qemu
@pytest.mark.parametrize("level", LEVELS["aarch64"])
def test_arm_levels_agree_under_qemu(tmp_path, expected, level):
    flags = [*LEVELS["aarch64"][level].flags, "-static"]
    rows = None
    if level != "neon":  # its code is the x86 baseline's
        flags, rows = [*flags, "-DONLY_ADAM"], 108
    result = drive(tmp_path, "aarch64-linux-gnu-g++", flags, [program("qemu-aarch64")])
    assert_agree(result, expected, rows)


@pytest.mark.qemu
def test_a_processor_without_avx2_gets_the_baseline_and_runs_it(tmp_path, expected):
    nehalem = [program("qemu-x86_64"), "-cpu", "Nehalem"]
    code = "import opdock_cpu; print(opdock_cpu.opdock_detect().devices[0].arch)"
    assert output(*nehalem, sys.executable, "-c", code) == "x86_64\n"
    flags = [*X86["x86_64"].flags, "-DONLY_ADAM"]
    assert_agree(drive(tmp_path, "clang++", flags, nehalem), expected, 108)


@pytest.mark.parametrize("op", _kernels.sources())
def test_a_kernel_needs_no_cxx_or_openmp_library(op):
    dynamic = output(program("readelf"), "--dynamic", built(op, "avx2"))
    needed = {line.split()[-1] for line in dynamic.splitlines() if "NEEDED" in line}
    assert "SYMTAB" in dynamic
    assert needed <= {"[libc.so.6]"}
