"""Real ranks on gloo, over loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import opdock.distributed
from support.programs import ROOT, finish, good_plugin


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
def test_the_ranks_tests_pass_under_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--tee=3"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--log-dir={tmp_path}"]
    command += ["-m", "pytest", "-xq", "--tb=short", "-p", "no:cacheprovider"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "SHARED_FOLDER": str(tmp_path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, "tests/distributed/ranks.py"],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
    assert done.stdout.count(" passed") == 2


@pytest.mark.slow
def test_every_rank_hears_of_one_that_chose_otherwise_and_one_that_failed(site):
    site.install("other", good_plugin(priority=0))
    shared = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    code = "import opdock.distributed; opdock.distributed.init()"
    ranks = [
        site.start(code, RANK=rank, OPDOCK_ACCELERATOR=name, **shared)
        for rank, name in enumerate(["cpu", "other", "missing"])
    ]
    for rank in ranks:
        said = finish(rank, status=1).stderr
        assert "the ranks cannot all start on one backend" in said
        assert "rank 0: cpu over gloo" in said
        assert "rank 1: other over gloo" in said
        assert "rank 2: BackendUnavailableError: there is no backend named 'missing'" in said


def test_with_no_launcher_the_group_is_this_process(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for _ in range(2):
        assert opdock.distributed.init() == torch.device("cpu")
        assert dist.get_world_size() == 1
        dist.destroy_process_group()


def test_a_launch_that_is_half_set_up_names_what_is_missing(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(opdock.OpdockError, match="WORLD_SIZE, MASTER_ADDR, MASTER_PORT is not set"):
        opdock.distributed.init()


@pytest.mark.parametrize("size", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_processes_of_another_launcher_train_apart_only_if_told_to(monkeypatch, size):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv(size, "8")
    with pytest.raises(opdock.OpdockError, match=f"{size} is 8, but RANK"):
        opdock.distributed.init()
    monkeypatch.setenv("WORLD_SIZE", "1")
    opdock.distributed.init()
    assert dist.get_world_size() == 1
    dist.destroy_process_group()


def test_a_backend_may_be_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    opdock.distributed.init(backend="cpu:gloo")
    assert dist.get_backend() == "cpu:gloo"
    dist.destroy_process_group()


@pytest.mark.parametrize(("name", "is_given"), [("cuda:1", True), ("xpu:1", False)])
def test_only_a_cuda_device_is_given_to_torch_whose_2_6_refuses_others(monkeypatch, name, is_given):
    device, given = torch.device(name), {}
    monkeypatch.setattr(type(opdock.get_accelerator()), "set_device", lambda self: device)
    monkeypatch.setattr(dist, "init_process_group", lambda _, **options: given.update(options))
    assert opdock.distributed.init() == device
    assert given.get("device_id") == (device if is_given else None)
