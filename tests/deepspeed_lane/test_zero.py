"""Whole DeepSpeed engines on two gloo ranks, against torch in one process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.programs import finish


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("ranks.py"), folder]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    finish(subprocess.Popen(command, env=variables, cwd=folder, **pipes))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    "name", ["zero2_cpu", "zero3_cpu", "zero3_nvme", "zero3_nvme_pipelined", "zero1_fused"]
)
def test_the_losses_are_torchs_and_our_kernel_ran(ranks, name):
    for rank in ranks:
        run, expected = rank[name], rank["torch"]
        assert expected[-1] < 0.9 * expected[0]
        assert run["losses"] == pytest.approx(expected, rel=1e-5)
        assert run["optimizer"] == ("FusedAdam" if "fused" in name else "DeepSpeedCPUAdam")
        assert run["native"] >= len(expected)
        if "nvme" in name:
            assert min(run["reads"], run["writes"]) >= len(expected)


def test_the_inference_all_reduce_works_without_the_shared_memory_op(ranks):
    assert [rank["sum"] for rank in ranks] == [3, 3]


def test_cpu_adam_takes_uneven_shards(ranks):
    assert all(rank["sharded"] < 1e-6 for rank in ranks)
