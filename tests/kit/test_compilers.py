"""Every compiler takes the kit, and records signatures. GPU code is only compiled here."""

import functools
import os
import re
import subprocess

import pytest
import torch

import opdock
from kit.running import built, cross_built
from opdock.build._inputs import INCLUDE_DIR
from opdock.ops import _arguments
from support.manual import code_blocks
from support.programs import ROOT
from support.toolchains import choose
from support.tools import program

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]

FOR_THE_CPU = ["g++ cpu baseline", "clang++ cpu baseline", "arm"]
FOR_GPUS = [
    *(f"{name} cuda {kind}_90" for name in ("nvrtc", "nvcc") for kind in ("sm", "compute")),
    *("hiprtc rocm gfx942", "hiprtc rocm gfx1100", "clang rocm gfx90a"),
]
EVERY = [*FOR_THE_CPU, "g++ sim emulator", "clang++ sim emulator", *FOR_GPUS]
ENTRY_POINTS = {
    "cross_entropy.cpp": ["cross_entropy", "cross_entropy_backward"],
    "fast_forms.cpp": ["twice"],
    "halves.cpp": ["float32_to_bfloat16", "float16_to_float32", "one_by_one", "many_at_once"],
    "maths.cpp": ["constants", "functions"],
    "packs.cpp": ["functions"],
    "reductions.cu": ["reduce_float32", "team_sum", "argmax", "shuffle_three", "reverse"],
    "release_0_1.cpp": ["plain", "untyped", "nested", "constructed", "by_hand", "total"],
}


@pytest.fixture
def binary(compiler, tmp_path, monkeypatch):
    if compiler == "arm":
        return lambda file: cross_built(file, tmp_path / "kernel.so", "-shared")
    toolchain, backend, target = compiler.split()
    choose(toolchain, monkeypatch, tmp_path)

    def binary(file):
        artifact = built(file, backend, target)
        assert toolchain in artifact.toolchain  # and not a later one, after a failure
        return artifact.path

    return binary


def functions_in(path):
    if path.suffix == ".ptx":
        return set(re.findall(r"\.entry (\w+)\(", path.read_text()))
    symbols = subprocess.check_output([program("readelf"), "--syms", "--wide", path], text=True)
    return set(re.findall(r" FUNC +GLOBAL .* (\w+)$", symbols, re.M))


@pytest.mark.parametrize("file", ENTRY_POINTS)
@pytest.mark.parametrize("compiler", FOR_GPUS)
def test_each_gpu_compiler_builds_what_the_other_tests_run(binary, file):
    assert functions_in(binary(file)) >= set(ENTRY_POINTS[file])


@pytest.mark.parametrize("compiler", ["clang++ cpu baseline", "arm"])
def test_the_other_cpu_compilers_take_kernels_written_for_0_1(binary):
    assert _arguments.recorded(binary("release_0_1.cpp").read_bytes(), "nested") == ("fffqqqq",)


@pytest.mark.parametrize("compiler", ["g++ cpu avx2", "clang++ cpu avx2"])
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="builds for x86-64")
def test_a_row_kernels_lambdas_are_inlined(binary):
    """A call for each pack would pass every pack through memory."""
    path = binary(ROOT / "csrc/common/swiglu.cpp")
    symbols = subprocess.check_output([program("nm"), "--demangle", path], text=True)
    assert "run_items<Swiglu>" in symbols
    assert "(opdock::At)" not in symbols


@pytest.mark.parametrize("compiler", EVERY)
def test_a_binary_records_each_entry_points_struct(binary):
    image = binary("signatures.cpp").read_bytes()
    recorded = functools.partial(_arguments.recorded, image)
    assert recorded("for_each") == ("fDEeBbhHiIlLPPdq",)
    assert recorded("rows") == ("MNSd",)
    assert recorded("named") == ("id",)
    # Without OPDOCK_ARGUMENTS, it may be any struct that the file uses in a Launch.
    assert set(recorded("unnamed")) == set(recorded("local")) == {"id", "lqq", "D"}
    entries = "for_each", "rows", "named", "unnamed"
    assert [_arguments.is_named(image, each) for each in entries] == [True, True, True, False]
    assert [_arguments.takes_rows(image, each) for each in entries] == [False, True, False, False]


def test_a_binary_of_0_1_has_no_record():
    (library,) = (ROOT / "tests/stored/bundle").glob("*.so")
    assert _arguments.recorded(library.read_bytes(), "ramp") == ()


@pytest.mark.parametrize(
    ("letter", "taken", "refused"),
    [
        ("f", "float32", "int32 int64 bfloat16 float64"),
        ("E", "bfloat16", "float16 int16"),
        ("e", "float16", "bfloat16 int16"),
        ("h", "int16 bfloat16 float16", "int32 int8"),
        ("H", "int16 bfloat16 float16", "float32 uint8"),
        ("l", "int64", "int32 float64"),
        ("P", "float32 bool int64", ""),
        ("q", "", "int64"),
    ],
)
def test_which_dtypes_a_member_takes(letter, taken, refused):
    names = f"{taken} {refused}".split()
    assert [n for n in names if _arguments.accepts(letter, getattr(torch, n))] == taken.split()


@pytest.mark.parametrize("compiler", ["g++ cpu baseline", "nvrtc cuda sm_90", "hiprtc rocm gfx942"])
@pytest.mark.parametrize("members", ["float* out; float scale;", "float* out; int a, b;"])
def test_a_member_that_a_launch_cannot_fill_does_not_compile(binary, tmp_path, members):
    source = tmp_path / "narrow.cpp"
    source.write_text(
        f"#include <opdock/kernel.h>\nstruct Narrow {{ {members} }};\n"
        "static_assert(sizeof(opdock::Launch<Narrow>));\n"
    )
    with pytest.raises(opdock.BuildError, match="each argument must be a pointer, a double or"):
        binary(source)


@pytest.mark.parametrize(
    ("compiler", "header", "message"),
    [
        ("g++ cpu baseline", "reduce.h", "for GPUs; include it under #if OPDOCK_GPU"),
        ("nvrtc cuda sm_90", "simd.h", "for the CPU; include it under #if !OPDOCK_GPU"),
    ],
)
def test_a_header_for_the_other_side_says_so(binary, tmp_path, header, message):
    (tmp_path / "wrong.cpp").write_text(f"#include <opdock/{header}>\n")
    with pytest.raises(opdock.BuildError, match=message):
        binary(tmp_path / "wrong.cpp")


@pytest.mark.parametrize("compiler", ["g++ cpu baseline", "nvrtc cuda sm_90", "hiprtc rocm gfx942"])
def test_the_manuals_examples_compile(compiler, binary, tmp_path):
    for number, code in enumerate(code_blocks("kernel-headers", "cpp")):
        if "OPDOCK_KERNEL" in code and " cpu " in compiler:
            continue
        (source := tmp_path / f"example{number}.cpp").write_text(code)
        (name,) = set(re.findall(r"OPDOCK_(?:FOR_EACH\(|ROWS\(|KERNEL )(\w+)", code))
        assert name in functions_in(binary(source))


def test_the_manual_names_every_public_header():
    headers = {name for name in os.listdir(f"{INCLUDE_DIR}/opdock") if name.endswith(".h")}
    assert (
        set(re.findall(r"^\| `(\w+\.h)`", (ROOT / "docs/kernel-headers.md").read_text(), re.M))
        == headers
    )
