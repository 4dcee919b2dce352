import os
import re
import subprocess
import sys

import pytest

from support.programs import ROOT

pytestmark = pytest.mark.models


def test_fine_tuning_a_real_model_follows_torchs_loss(monkeypatch):
    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other tests, threads mostly wait in turn
    command = [sys.executable, ROOT / "examples/finetune.py", "--steps", "4", "--length", "64"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    losses = re.findall(r"^ +\d +([\d.]+) +([\d.]+)$", done.stdout, re.MULTILINE)
    assert len(losses) == 4
    assert all(float(ours) == pytest.approx(float(theirs), abs=1e-3) for ours, theirs in losses)


# Two right forward passes differ in this loss by more than 1e-5, as torch's does from fp64's. So
# both runs get the same one here, and only the optimizers differ.
BOTH_OPTIMIZED = """
import finetune, opdock

class Run(finetune.Run):
    def __init__(self, model, with_opdock):
        super().__init__(opdock.optimize(model), with_opdock)

finetune.Run = Run
finetune.main()
"""


def test_the_example_fine_tunes_with_the_gpu_kernels_sources_on_sim():
    variables = os.environ | {"OPDOCK_ACCELERATOR": "sim", "OPDOCK_REQUIRE_NATIVE": "1"}
    del variables["OPDOCK_VERIFY"]
    command = [sys.executable, "-c", BOTH_OPTIMIZED, "--steps", "2", "--length", "8"]
    examples = ROOT / "examples"
    done = subprocess.run(command, cwd=examples, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "<LoadedOp adam for sim: " in done.stdout
    assert float(done.stdout.partition("largest difference in loss: ")[2].split()[0]) < 1e-5
