"""`pick_device` and free memory, through both plugins' real probes and stand-in libraries."""

import textwrap

import pytest

CARDS = {"cuda": "sm_80 sm_80 sm_90", "rocm": "gfx90a gfx90a gfx942"}  # of 16, 17 and 18 GiB
MASK = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES"}
INIT = {"cuda": "nvmlInit_v2", "rocm": "amdsmi_init"}

# Stands in for a torch that has started no device, and which would start one for any other call.
PROLOGUE = """
import sys, types, opdock
from opdock.accelerator import _picking
GiB, _picking.POLL_SECONDS = 1 << 30, 0.01
acc = opdock.get_accelerator()
acc._runtime = types.SimpleNamespace(is_initialized=lambda: False)
sys.modules["torch"] = types.SimpleNamespace(device="{}:{}".format)
def pick(*arguments):
    try:
        print(acc.pick_device(*arguments))
    except opdock.OpdockError as error:
        print(error)
"""


@pytest.fixture(params=CARDS)
def vendor(request):
    return request.param


@pytest.fixture
def machine(site, stand_ins, vendor, tmp_path):
    """Run code where each card has this load: MiB in use and percent busy, or an error code."""
    (site.folder / "sitecustomize.py").write_text(
        f"import opdock_rocm._detect as detect; detect.SYSFS = {str(tmp_path)!r}"
    )

    def run(code, *loads, manager=(), cards=CARDS[vendor], **variables):
        shown = stand_ins.install(site.folder, vendor, cards)
        if manager is not None:
            library = stand_ins.manager(vendor, *manager)
            (site.folder / "torch/lib" / library.name).symlink_to(library)
            shown["LD_LIBRARY_PATH"] += f":{library.parent}"
        (tmp_path / "usage").write_text("".join(f"{each}\n" for each in loads))
        shown["STAND_IN_USAGE"] = tmp_path / "usage"
        return site.run(PROLOGUE + textwrap.dedent(code), **shown | variables)

    return run


def test_the_least_busy_of_those_with_room_is_picked_with_no_context(machine, vendor, tmp_path):
    code = """
        pick(), pick(8 * GiB), pick(17.5 * GiB)
        assert not any(map(opdock.gpu.mapped_library, ("libcuda", "libnvidia", "libamd")))
    """
    done = machine(code, "0 40", "16000 5", "0 90", STAND_IN_LOG=tmp_path / "calls")
    assert (done.stdout.split(), done.stderr) == (["cuda:1", "cuda:0", "cuda:2"], "")
    calls = (tmp_path / "calls").read_text()
    assert INIT[vendor] in calls
    assert "Ctx" not in calls
    assert "SetDevice" not in calls


def test_of_equally_busy_cards_the_emptiest_is_picked(machine):
    assert machine("pick()", "100 0", "100 0", "9000 0").stdout == "cuda:1\n"


def test_a_mask_hides_the_idlest_card_and_renumbers_the_rest(machine, vendor):
    unasked = {"STAND_IN_FAULT": "amdsmi_get_gpu_device_bdf=2"}  # so only the UUID can join them
    done = machine("pick()", "0 20", "0 0", "0 90", **{MASK[vendor]: "2,0"}, **unasked)
    assert (done.stdout, done.stderr) == ("cuda:1\n", "")


@pytest.mark.parametrize("vendor", ["rocm"])
@pytest.mark.parametrize("how", [{"STAND_IN_NO_UUID": 1}, {"manager": ["-DBEFORE_ROCM_6_4"]}])
def test_with_no_uuid_the_pci_address_joins_them(machine, how):
    done = machine("pick()", "0 20", "0 0", "0 90", ROCR_VISIBLE_DEVICES="2,0", **how)
    assert (done.stdout, done.stderr) == ("cuda:1\n", "")


def test_cards_that_cannot_say_how_busy_they_are_go_by_memory(machine):
    done = machine("pick()", "9000 -1", "100 -1", "9000 -1")
    assert (done.stdout, done.stderr) == ("cuda:1\n", "")


def test_with_no_room_the_error_lists_each_card(machine):
    said = machine("pick(10 * GiB); pick(19 * GiB, 1000)", *["10240 7"] * 3).stdout
    assert "device has 10.0 GiB free." in said
    assert "device 2 (Stand-in 2) has 8.0 GiB free, and is 7% busy" in said
    assert "the largest has 18.0 GiB in all" in said


def test_it_waits_for_another_program_to_end(machine):
    code = """
        import os, pathlib
        usage = pathlib.Path(os.environ["STAND_IN_USAGE"])
        pick(10 * GiB, 0.05)
        _picking.warn = lambda message: usage.write_text("10240 7\\n0 99\\n10240 7\\n")
        pick(10 * GiB, float("inf"))
    """
    done = machine(code, *["10240 7"] * 3)
    assert "free, after 0.05 s." in done.stdout
    assert done.stdout.endswith("cuda:1\n")


def test_a_card_that_cannot_be_read_is_passed_over(machine, vendor):
    done = machine("pick(); pick()", "9000 80", "9000 70", "15")
    assert done.stdout.split() == ["cuda:1"] * 2
    assert done.stderr.count(f"passes over {vendor} device 2") == 1


@pytest.mark.parametrize("fault", [None, "9", "crash"])
def test_a_missing_or_faulty_library_is_logged_and_costs_nothing_else(machine, vendor, fault):
    code = "pick(); print(opdock.registry.backend(acc.name).state)"
    done = machine(code, manager=fault and (), STAND_IN_FAULT=f"{INIT[vendor]}={fault}")
    assert done.stdout.split() == ["cuda:2", "ready"]
    assert done.stderr.count("cannot see what other programs use") == 1
    assert ("SIGSEGV" if fault == "crash" else "cannot be used") in done.stderr


def write_pools(sysfs, shared, set_aside):
    folder = sysfs / "bus/pci/devices/0001:c0:02.0"
    folder.mkdir(parents=True)
    (folder / "mem_info_gtt_total").write_text(f"{shared}\n")
    (folder / "mem_info_vram_total").write_text(f"{set_aside}\n")


def test_an_integrated_gpu_has_what_the_host_has_free(machine, vendor, tmp_path):
    write_pools(tmp_path, 16 << 30, 1 << 29)
    code = """
        for room in (5, 40):
            opdock.host.available_memory = lambda: room * GiB
            print(acc.available_memory() / GiB)
            pick(6 * GiB)
        acc._runtime.is_initialized, acc._runtime.memory_reserved = lambda: True, lambda _: GiB
        print(acc.available_memory() / GiB)
    """
    done = machine(code, "0 3", cards=CARDS[vendor].split()[0], STAND_IN_INTEGRATED=1)
    lines = done.stdout.splitlines()
    assert (lines[0], lines[-3:], done.stderr) == ("5.0", ["16.0", "cuda:0", "15.0"], "")
    assert "has 5.0 GiB free, and is 3% busy" in done.stdout


@pytest.mark.parametrize(("vendor", "integrated"), [("cuda", None), ("rocm", None), ("rocm", 1)])
def test_memory_that_is_the_cards_own_is_the_drivers_to_count(machine, integrated, tmp_path):
    write_pools(tmp_path, 16 << 30, (96 if integrated else 8) << 30)
    code = "acc._runtime.mem_get_info = lambda index: (7, 9); print(acc.available_memory())"
    assert machine(code, STAND_IN_INTEGRATED=integrated).stdout == "7\n"
