"""The kernels' tests, run through each GPU plugin, a stand-in driver and the emulator."""

import pytest

from blocks.trials import OPS
from support.emulating import launches, run_emulated, run_sanitized

pytestmark = pytest.mark.slow
TESTS = ["tests/blocks/test_results.py", "-k", "kernel and not many_more"]


def test_cuda_with_warps_of_32(stand_ins, tmp_path):
    assert launches(run_emulated(stand_ins, tmp_path, "cuda", "sm_90", TESTS)) > 240


def test_rocm_with_warps_of_64_under_sanitizers(stand_ins, tmp_path):
    assert launches(run_sanitized(stand_ins, tmp_path, "gfx942", TESTS, OPS)) > 240
