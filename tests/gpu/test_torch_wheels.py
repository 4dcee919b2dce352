"""The tables of PyTorch's builds, and the choice among them."""

import shlex
import sys
import sysconfig

import pytest
import torch
from packaging.requirements import Requirement

from opdock import host
from opdock.gpu._torch_wheels import install_command
from opdock_cuda import _targets
from opdock_cuda._torch_wheels import for_driver
from opdock_rocm._torch_wheels import published


@pytest.fixture
def command(monkeypatch):
    def words(installed, wheels, *cards, platform="linux-x86_64", python=(3, 12)):
        build = installed and host.TorchBuild(version=installed, folder="")
        with monkeypatch.context() as patch:
            patch.setattr(host, "torch_build", lambda: build)
            patch.setattr(sysconfig, "get_platform", lambda: platform)
            patch.setattr(sys, "version_info", python)
            text = install_command(wheels, [_targets.runnable_on(card) for card in cards])
        return text and shlex.split(text)

    return words


@pytest.mark.parametrize(
    ("installed", "driver", "cards", "where", "chosen"),
    [
        ("2.14.0+cpu", 13, [86], {}, "2.14.0+cu130"),
        ("2.14.1+cu130", 12, [86], {}, "2.14.1+cu126"),
        ("2.14.1+cu130", 13, [70], {}, "2.14.1+cu126"),
        ("2.14.1+cu130", 12, [120], {}, "2.11.0+cu128"),
        ("2.14.1+cu130", 13, [70, 120], {}, "2.10.0+cu128"),
        ("2.6.0+cu124", 13, [120], {}, "2.14.1+cu130"),
        ("2.13.0a0+git1234", 13, [90], {}, "2.14.1+cu130"),
        ("2.99.0", 13, [90], {}, "2.14.1+cu130"),
        (None, 14, [90], {"platform": "win-amd64"}, "2.14.1+cu130"),
        ("2.9.1", 13, [121], {"platform": "linux-aarch64"}, "2.14.1+cu130"),
        ("2.14.1", 13, [75], {"platform": "linux-aarch64"}, None),
        ("2.14.1", 13, [37], {}, None),
        ("2.14.1", 11, [80], {"python": (3, 14)}, None),
    ],
)
def test_the_build_fits_the_cards_the_driver_and_this_python(
    command, installed, driver, cards, where, chosen
):
    words = command(installed, for_driver(driver), *cards, **where)
    assert (words and words[4]) == (chosen and f"torch=={chosen}")


def test_pip_would_not_take_the_installed_build_for_the_one_named(command):
    wanted = Requirement(command("2.14.1+cu130", for_driver(13), 61)[4]).specifier
    assert [each in wanted for each in ("2.14.1", "2.14.1+cu130", "2.14.1+cu126")] == [0, 0, 1]


def test_the_interpreters_path_stays_one_word(command, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my venv/$(it's)/python")
    assert command(None, for_driver(13), 90)[:3] == [sys.executable, "-m", "pip"]


def test_an_old_amd_driver_is_offered_the_last_major_version(command):
    assert command("2.14.1+rocm7.2", published(before_major=7))[4] == "torch==2.9.1+rocm6.4"


def test_the_cuda_table_agrees_with_the_installed_torch():
    """Recent releases list their sister builds. Every CUDA build records its own targets."""
    build, stated = host.torch_build(), {}
    for cuda, machines in getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {}).items():
        for machine, numbers in machines.items() if isinstance(machines, dict) else ():
            stated["cu" + cuda.replace(".", ""), f"linux-{machine}"] = {f"sm_{n}" for n in numbers}
    if build.cuda:
        cubins = {each for each in _targets.torch_targets(build) if each.startswith("sm_")}
        stated["cu" + build.cuda.replace(".", ""), sysconfig.get_platform()] = cubins
    ours = {
        (wheel.variant, platform): set(wheel.targets)
        for wheel in for_driver(99)
        if wheel.release.split(".")[:2] == build.version.split(".")[:2]
        for platform in wheel.platforms
    }
    if not (shared := ours.keys() & stated.keys()):
        pytest.skip(f"the table has no build that torch {build.version} describes")
    assert {key: ours[key] for key in shared} == {key: stated[key] for key in shared}
