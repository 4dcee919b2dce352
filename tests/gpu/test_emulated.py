"""The optimizers' own tests, run through each GPU plugin, a stand-in driver and the emulator."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.programs import ROOT
from support.stand_ins import rocm_path

pytestmark = pytest.mark.slow
LAUNCHING = "tests/gpu/launching.py"
NORMS = "tests/ops/test_ops.py"
ONLY_ON_THE_CPU = "not allocates_nothing"  # it watches torch's allocations


def run_emulated(stand_ins, folder, vendor, devices, tests, library=None, **variables):
    library = library or stand_ins.library(vendor)
    variables |= stand_ins.install(folder, vendor, devices, library)
    variables |= {"EMULATED_VENDOR": vendor, "EMULATED_TORCH": folder, "EMULATED_LIBRARY": library}
    variables |= {
        "ROCM_PATH": rocm_path() if vendor == "rocm" else None,
        "PYTEST_XDIST_WORKER": None,
    }
    variables |= {"PYTHONPATH": ROOT / "tests", "OMP_NUM_THREADS": 1}
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    options = [
        "-p",
        "support.emulated",
        "-p",
        "no:cacheprovider",
        "-q",
        "--tb=short",
        "-m",
        "not slow",
    ]
    # torch's autograd asks the stand-in for more than it has.
    options += ["-W", "ignore:CUDA initialization", f"--basetemp={folder / 'temp'}"]
    command = [sys.executable, "-m", "pytest", *options, *tests]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def launches(done):
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return int(re.search(r"emulated launches: (\d+)", done.stdout)[1])


def test_cudas_shipped_path_passes_the_optimizers_tests(stand_ins, tmp_path):
    tests = ["tests/optim", NORMS, LAUNCHING, "-k", ONLY_ON_THE_CPU]
    assert launches(run_emulated(stand_ins, tmp_path, "cuda", "sm_90 sm_90", tests)) > 1000


def test_rocms_shipped_path_passes_the_tests_that_concern_a_device(stand_ins, tmp_path):
    tests = ["tests/optim/test_devices.py", NORMS, LAUNCHING]
    devices = "gfx942:sramecc+:xnack- gfx942"
    assert launches(run_emulated(stand_ins, tmp_path, "rocm", devices, tests)) > 300


def test_the_kernels_are_clean_under_sanitizers(stand_ins, tmp_path):
    """With a warp of 32 on ROCm, which the test above leaves out."""
    library = stand_ins.library("rocm", "-fsanitize=address,undefined", "-fno-sanitize-recover")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    done = run_emulated(
        stand_ins,
        tmp_path,
        "rocm",
        "gfx1100",
        ["tests/optim/test_devices.py", "-k", "every_length"],
        library,
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert launches(done) > 10


def test_the_emulator_catches_a_missing_barrier(stand_ins, tmp_path):
    kernels = shutil.copytree(ROOT / "csrc/gpu", tmp_path / "kernels")
    reduce = kernels / "reduce.h"
    reduce.write_text(reduce.read_text().replace("sync_block();", ""))
    library = stand_ins.library("cuda", kernels=kernels)
    tests = ["tests/ops/test_ops.py", "-x", "-k", "norm_is_right"]
    done = run_emulated(stand_ins, tmp_path, "cuda", "sm_80", tests, library)
    assert "Scalars are not close" in done.stdout
