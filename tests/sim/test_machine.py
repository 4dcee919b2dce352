"""Choosing the device, describing it in OPDOCK_SIM, and the pytest fixture. Each is a process."""

import os
import subprocess
import sys

import pytest

import opdock
from opdock_sim import _machine
from support.programs import good_plugin

pytestmark = pytest.mark.sim


@pytest.fixture
def site(site):
    """With the suite's cache, so that the device is built once."""
    site.variables["OPDOCK_CACHE_DIR"] = os.environ["OPDOCK_CACHE_DIR"]
    return site


def test_it_is_chosen_only_by_name(site):
    code = "import opdock, sys; print(opdock.get_accelerator().name, 'torch' in sys.modules)"
    assert site.run(code, OPDOCK_DISABLE="cpu").stdout == "generic False\n"
    assert site.run(code, OPDOCK_ACCELERATOR="sim").stdout == "sim False\n"
    assert "sim: is chosen only by name" in site.report()["choice"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", {}),
        (" Devices=3\tmemory=1.5GB ", {"devices": 3, "memory": 1_500_000_000}),
        ("memory=1GiB warp=64", {"memory": 1 << 30, "warp": 64}),
        ("without=fp64,BF16 timeout=5", {"without": ["fp64", "bf16"], "timeout": 5}),
    ],
)
def test_settings_are_read(text, wanted):
    assert _machine._parse(text) == wanted


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("device=2", "write it like 'devices=2 "),
        ("devices 2", "write it like"),
        ("devices=0", "from 1 to 16"),
        ("devices=2,warp=64", "spaces between settings"),
        ("memory=1G", "512MiB"),
        ("memory=-1", "512MiB"),
        ("warp=16", "32 or 64"),
        ("races=off", "raise or ignore"),
        ("warp=32 warp=64", "give warp once"),
        ("without=float64", "bf16,fp16,fp64"),
    ],
)
def test_a_mistyped_setting_names_the_cause_and_the_fix(text, fix):
    with pytest.raises(opdock.OpdockError, match="OPDOCK_SIM cannot be read") as raised:
        _machine._parse(text)
    assert fix in raised.value.fix
    assert any(repr(word) in raised.value.found for word in text.split())


def test_a_mistyped_setting_costs_only_this_backend_and_can_be_corrected(site):
    code = """
        import os, opdock, pytest
        assert opdock.get_accelerator().name == "cpu"
        with pytest.raises(opdock.BackendUnavailableError, match="(?s)'warp=46'.*32 or 64"):
            opdock.get_accelerator("sim")
        os.environ["OPDOCK_SIM"] = "warp=64"
        assert opdock.get_accelerator("sim").devices[0].warp_size == 64
    """
    assert site.run(code, OPDOCK_SIM="warp=46").stderr == ""


def test_the_machine_is_as_described(site):
    code = """
        import opdock, pytest, torch
        acc = opdock.get_accelerator("sim")
        assert [each.name[-1] for each in acc.devices] == ["2", "0"]
        assert [torch.sim.get_device_name(i) for i in (0, 1)] == [each.name for each in acc.devices]
        assert [acc.supports(name) for name in ("fp16", "bf16", "fp64")] == [True, False, False]
        x = torch.ones(150_000, device="sim")
        for make in (x.bfloat16, lambda: x.sum(dtype=torch.float64), x.cpu().double().sim):
            with pytest.raises(TypeError, match="OPDOCK_SIM leaves them out"):
                make()
        with pytest.raises(torch.OutOfMemoryError, match="600000 bytes, and 448576 of its 1048576"):
            x.exp()
        assert x.to("sim:1").sum() == 150_000
        with torch.sim.stream(torch.sim.Stream()):
            assert torch.zeros(2).pin_memory().copy_(x[:2], non_blocking=True).tolist() == [1, 1]
    """
    machine = "devices=3 memory=1MiB without=fp64,bf16 races=ignore"
    site.run(code, OPDOCK_SIM=machine, SIM_VISIBLE_DEVICES="2,0")


def test_a_slot_that_is_taken_names_the_cause_and_the_fix(site):
    site.run("""
        import opdock, pytest, torch
        torch.utils.rename_privateuse1_backend("npu")
        with pytest.raises(opdock.BackendUnavailableError, match="(?s)to 'npu'.*AUTOLOAD=0"):
            opdock.get_accelerator("sim")
        assert opdock.get_accelerator().name == "cpu"
    """)


def test_it_works_after_a_backward_pass_on_the_cpu(site):
    site.run("""
        import opdock, torch
        torch.ones(1, requires_grad=True).sum().backward()
        x = torch.ones(2, device=opdock.get_accelerator("sim").torch_device(1), requires_grad=True)
        x.square().sum().backward()
        assert x.grad.tolist() == [2, 2]
    """)


def test_a_forked_child_has_the_device_but_no_backward_pass(site):
    site.run("""
        import multiprocessing, opdock, pytest, torch, warnings
        x = torch.ones(2, device=opdock.get_accelerator("sim").torch_device(), requires_grad=True)

        def child():
            assert x.sum().item() == 2
            with pytest.raises(RuntimeError, match="fork-based multiprocessing"):
                x.sum().backward()

        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork")
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
    """)


LIBRARYS_TEST = """
import opdock, torch

def test_it(accelerator):
    assert opdock.get_accelerator() is accelerator
    print("chosen:", accelerator.name, torch.ones(1, device=accelerator.device_type).device)
"""


@pytest.mark.parametrize("has_card", [False, True])
def test_the_fixture_gives_the_best_real_device_or_else_this_one(site, tmp_path, has_card):
    if has_card:
        site.install("card", good_plugin(100, "meta"))
    (tmp_path / "test_library.py").write_text(LIBRARYS_TEST)
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", "test_library.py"]
    done = subprocess.run(command, cwd=tmp_path, env=site.environment(), capture_output=True)
    assert done.returncode == 0, done.stdout
    assert (b"chosen: card meta" if has_card else b"chosen: sim sim:0") in done.stdout


def test_a_program_may_end_while_autograd_is_still_freeing_its_last_pass(site):
    done = site.run("""
        import opdock, os, torch
        device = opdock.get_accelerator("sim").torch_device()
        x = torch.ones(3, device=device, requires_grad=True)
        # On one core, the device's thread then goes on only when the main one rests.
        core = [min(os.sched_getaffinity(0))]
        def stand_back(grad):
            os.sched_setaffinity(0, core)
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        x.register_hook(stand_back)
        os.sched_setaffinity(0, core)
        (x * x).sum().backward()
    """)
    assert done.stderr == ""
