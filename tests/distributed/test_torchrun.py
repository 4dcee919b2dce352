"""Real ranks on gloo, over loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import opdock.distributed
from support.programs import ROOT, good_plugin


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
        [*command, "tests/distributed/ranks.py", "tests/distributed/ranks_optimized.py"],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
    assert done.stdout.count(" passed") == 2


@pytest.mark.slow
def test_every_rank_hears_of_one_that_chose_otherwise_and_one_that_failed(site, tmp_path):
    site.install("other", good_plugin(priority=0))
    shared = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    code = """
        import multiprocessing, os, sys, opdock.distributed
        def main(rank, name):
            os.environ.update(RANK=str(rank), OPDOCK_ACCELERATOR=name)
            sys.stderr = open(f"{rank}.log", "w")
            opdock.distributed.init()
        Process = multiprocessing.get_context("fork").Process  # so torch is imported once
        names = enumerate(["cpu", "other", "missing"])
        ranks = [Process(target=main, args=each, daemon=True) for each in names]
        for rank in ranks:
            rank.start()
        assert [rank.join(120) or rank.exitcode for rank in ranks] == [1, 1, 1]
    """
    site.run(code, cwd=tmp_path, OMP_NUM_THREADS=1, **shared)
    for rank in range(3):
        said = (tmp_path / f"{rank}.log").read_text()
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
    with pytest.raises(opdock.OpdockError, match="has no WORLD_SIZE, MASTER_ADDR, MASTER_PORT"):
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


def test_a_named_device_that_is_not_the_ranks_own_is_logged(monkeypatch, caplog):
    class TwoCards:
        @opdock.hookimpl
        def opdock_detect(self):
            cards = [opdock.Device(index=index, name="card") for index in range(2)]
            return opdock.Detection(device_type="cpu", devices=cards, priority=0)

    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(opdock.distributed, "_rendezvous", lambda _: (dist.HashStore(), 1, 2))
    monkeypatch.setattr(opdock.distributed, "_agree", lambda *_: None)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    with opdock.register_backend("two", TwoCards()), opdock.use_accelerator("two:0"):
        opdock.distributed.init(backend="gloo")
    assert "not its LOCAL_RANK's device" in caplog.text


def test_a_backend_may_be_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    opdock.distributed.init(backend="cpu:gloo")
    assert dist.get_backend() == "cpu:gloo"
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["init_method", "store", "rank", "world_size"])
def test_an_argument_that_is_the_launchers_to_give_is_refused(name):
    with pytest.raises(TypeError, match=f"init takes no {name}, since it reads RANK"):
        opdock.distributed.init(**{name: 1})


def test_a_process_that_is_alone_gets_its_own_error(monkeypatch):
    monkeypatch.setenv("OPDOCK_ACCELERATOR", "missing")
    with pytest.raises(opdock.BackendUnavailableError):
        opdock.distributed.init()


@pytest.mark.parametrize(
    ("name", "backend", "is_given"),
    [
        ("cuda:1", "nccl", True),
        ("cuda:1", "cpu:gloo,cuda:nccl", True),
        ("cuda:1", "cpu:gloo", False),
        ("xpu:1", "gloo", False),
    ],
)
def test_torch_is_given_only_a_device_that_it_accepts(monkeypatch, name, backend, is_given):
    device, given = torch.device(name), {}
    monkeypatch.setattr(type(opdock.get_accelerator()), "set_device", lambda self: device)
    monkeypatch.setattr(dist, "init_process_group", lambda _, **options: given.update(options))
    assert opdock.distributed.init(backend=backend) == device
    assert given.get("device_id") == (device if is_given else None)
