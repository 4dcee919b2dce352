"""Choosing among this machine's GPUs, which a test plugin makes up."""

import pytest

from remote.harness import install

PLUGIN = """
import opdock

CARDS = [("NVIDIA L4", 23034), ("NVIDIA A100-SXM4-80GB", 81920), ("NVIDIA A100-PCIE-40GB", 40960)]

@opdock.hookimpl
def opdock_detect():
    devices = [
        opdock.Device(index=index, name=name, total_memory=mebibytes * 2**20)
        for index, (name, mebibytes) in enumerate(CARDS)
    ]
    return opdock.Detection(device_type="xpu", devices=devices, visibility_variables=["MY_GPUS"])
"""


@pytest.fixture
def machine(project, site):
    install(site, "cards", "[opdock]\ncards = cards\n", {"cards": PLUGIN})
    project.env["OPDOCK_ACCELERATOR"] = "cards"
    return project


@pytest.mark.parametrize(
    ("words", "visible"),
    [
        ("--gpu a100 --gpu-count 2", "1,2"),
        ("--gpu A100-40GB", "2"),
        ("--gpu-memory 24", "0"),
        ("--gpu-memory 80GB", "1"),
    ],
)
def test_the_job_sees_only_the_gpus_that_it_asked_for(machine, words, visible):
    assert machine.run("--run", "echo $MY_GPUS", *words.split()).stdout == f"{visible}\n"


@pytest.mark.parametrize("words", ["--gpu A10", "--gpu-count 4", "--gpu L4 --gpu-memory 40"])
def test_what_is_not_here_is_refused_with_what_is(machine, words):
    done = machine.run("--run", "echo ran", *words.split())
    assert (done.returncode, done.stdout) == (1, "")
    assert "NVIDIA L4, 24 GB" in done.stderr


def test_a_processor_is_no_gpu(project):
    project.env["OPDOCK_ACCELERATOR"] = "cpu"
    done = project.run("--run", "echo ran", "--gpu-count", "1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "no GPU" in done.stderr
