"""The commands and the manual's examples, on the simulated device."""

import json

import pytest

import opdock_sim
from opdock.cli import main
from opdock.testing import BackendSuite, _timing
from support.manual import code_blocks

pytestmark = [pytest.mark.sim, pytest.mark.slow]


class TestSim(BackendSuite):
    backend = "sim"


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
