"""The commands and the example, on the simulated device."""

import json
import os
import subprocess
import sys

import pytest

import opdock_sim
from opdock.cli import main
from opdock.testing import BackendSuite, _timing
from support.manual import code_blocks
from support.programs import ROOT

pytestmark = [pytest.mark.sim, pytest.mark.slow]


class TestSim(BackendSuite):
    backend = "sim"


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


def test_the_example_fine_tunes_with_the_gpu_kernels_sources():
    variables = os.environ | {"OPDOCK_ACCELERATOR": "sim", "OPDOCK_REQUIRE_NATIVE": "1"}
    for name in ("OPDOCK_VERIFY", "USE_HUB_KERNELS"):
        variables.pop(name)
    command = [sys.executable, "-c", BOTH_OPTIMIZED, "--steps", "2", "--length", "8"]
    examples = ROOT / "examples"
    done = subprocess.run(command, cwd=examples, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "<LoadedOp adam for sim: " in done.stdout
    assert float(done.stdout.partition("largest difference in loss: ")[2].split()[0]) < 1e-5


def test_bench_times_a_device_by_its_events_on_wide_rows(capsys, monkeypatch):
    monkeypatch.setattr(_timing, "on_host", lambda function: pytest.fail("it timed the host"))
    monkeypatch.setattr(_timing, "_LARGER_THAN_A_CACHE", 1 << 10)
    words = ["bench", "swiglu", "adagrad", "--backend", "sim", "--elements", "65536"]
    with opdock_sim.count_waits() as waits:
        assert main([*words, "--rounds", "1", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert results[0]["case"].startswith("16 x 4096 float32")
    assert all(each["speedup"] > 0 and each["origin"] != "reference" for each in results)
    assert waits.count("Event.synchronize") == len(results) * 7 * 2  # 2 rivals, 5 streams; rounds


def test_the_manuals_examples_run(accelerator):
    names = {}
    exec("\n".join(code_blocks("sim", "python")), names)
    names["test_my_layer"](accelerator)
