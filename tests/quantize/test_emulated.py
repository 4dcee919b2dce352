"""The tests of results, run through each GPU plugin, a stand-in driver and the emulator."""

import subprocess

import pytest

from gpu.test_emulated import launches, run_emulated

pytestmark = pytest.mark.slow
RESULTS = "tests/quantize/test_results.py"


def test_cuda_with_warps_of_32(stand_ins, tmp_path):
    assert launches(run_emulated(stand_ins, tmp_path, "cuda", "sm_90", [RESULTS])) > 400


def test_rocm_with_warps_of_64_under_sanitizers(stand_ins, tmp_path):
    library = stand_ins.library("rocm", "-fsanitize=address,undefined", "-fno-sanitize-recover")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    tests = [RESULTS, "-k", "(across_tiles and (130 or 2048)) or anyhow or packed_bytes"]
    variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    done = run_emulated(stand_ins, tmp_path, "rocm", "gfx942", tests, library, **variables)
    assert launches(done) > 20
