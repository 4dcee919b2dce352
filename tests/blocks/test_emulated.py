"""The kernels' tests, run through each GPU plugin, a stand-in driver and the emulator."""

import shutil
import subprocess

import pytest

from blocks.trials import OPS
from gpu.test_emulated import launches as count_launches
from gpu.test_emulated import run_emulated
from support.programs import ROOT

pytestmark = pytest.mark.slow
TESTS = ["tests/blocks/test_results.py", "-k", "kernel and not many_more"]
QUICKLY = "-O0", "-Dalways_inline="  # builds several times sooner


@pytest.fixture
def kernels(tmp_path):
    """Only these ops, since the emulator's library takes a while to build."""
    folder = shutil.copytree(ROOT / "csrc/gpu", tmp_path / "kernels")
    for source in folder.glob("*.cu"):
        if source.stem not in OPS:
            source.unlink()
    return folder


def test_cuda_with_warps_of_32(stand_ins, tmp_path, kernels):
    library = stand_ins.library("cuda", *QUICKLY, kernels=kernels)
    assert count_launches(run_emulated(stand_ins, tmp_path, "cuda", "sm_90", TESTS, library)) > 240


def test_rocm_with_warps_of_64_under_sanitizers(stand_ins, tmp_path, kernels):
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover", *QUICKLY
    library = stand_ins.library("rocm", *flags, kernels=kernels)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    done = run_emulated(stand_ins, tmp_path, "rocm", "gfx942", TESTS, library, **variables)
    assert count_launches(done) > 240
