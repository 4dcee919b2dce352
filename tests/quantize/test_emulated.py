"""The tests of results, run through each GPU plugin, a stand-in driver and the emulator."""

import pytest

from support.emulating import launches, run_emulated, run_sanitized

pytestmark = pytest.mark.slow
RESULTS = "tests/quantize/test_results.py"


def test_cuda_with_warps_of_32(stand_ins, tmp_path):
    assert launches(run_emulated(stand_ins, tmp_path, "cuda", "sm_90", [RESULTS])) > 400


def test_rocm_with_warps_of_64_under_sanitizers(stand_ins, tmp_path):
    tests = [RESULTS, "-k", "(across_tiles and (130 or 2048)) or anyhow or packed_bytes"]
    done = run_sanitized(stand_ins, tmp_path, "gfx942", tests, ("quantize", "dequantize"))
    assert launches(done) > 20
