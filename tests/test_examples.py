import re
import subprocess
import sys

import pytest

from support.programs import ROOT


@pytest.mark.slow
def test_fine_tuning_a_real_model_follows_torchs_loss(monkeypatch):
    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other tests, threads mostly wait in turn
    command = [sys.executable, ROOT / "examples/finetune.py", "--steps", "4", "--length", "64"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    losses = re.findall(r"^ +\d +([\d.]+) +([\d.]+)$", done.stdout, re.MULTILINE)
    assert len(losses) == 4
    assert all(float(ours) == pytest.approx(float(theirs), abs=1e-3) for ours, theirs in losses)
