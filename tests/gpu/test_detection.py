"""Both plugins, each in a real probe, against its stand-in driver."""

import json
import shlex
import sys

import pytest

from support.stand_ins import CUDA

CARDS = {"cuda": "sm_70 sm_86 sm_90", "rocm": "gfx906 gfx1100 gfx942:sramecc+:xnack-"}
MASK = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES"}
FIRST_CALL = {"cuda": "cuInit", "rocm": "hipGetDeviceCount"}

DESCRIBE = """
import dataclasses, json, opdock
found = {each.name: dataclasses.asdict(each) for each in opdock.backends()}
print(json.dumps({"chosen": opdock.get_accelerator().name, **found}))
"""


@pytest.fixture(params=CARDS)
def vendor(request):
    return request.param


@pytest.fixture
def machine(site, stand_ins, vendor, tmp_path):
    """Describe the backend on a machine with these cards, this torch and these variables."""
    # Only the kernel driver's files are patched, since a test cannot make them in /dev and /sys.
    (tmp_path / "kfd").touch()
    (site.folder / "sitecustomize.py").write_text(
        f"import opdock_rocm._detect as detect; detect.KFD = {str(tmp_path / 'kfd')!r}\n"
        f"detect.SYSFS = {str(tmp_path)!r}"
    )

    def describe(cards=CARDS[vendor], build=None, targets=(), setup="", **variables):
        shown = stand_ins.install(site.folder, vendor, cards, build=build, targets=targets)
        found = json.loads(site.run(setup + DESCRIBE, **shown | variables).stdout)
        assert found["cpu"]["state"] == "ready"
        assert found["chosen"] == (vendor if found[vendor]["state"] == "ready" else "cpu")
        return found[vendor]

    return describe


def devices(backend, *facts):
    return [tuple(device[fact] for fact in facts) for device in backend["detection"]["devices"]]


def test_cards_of_different_architectures_each_have_their_own_facts(machine, vendor):
    backend = machine()
    assert devices(backend, "name", "total_memory")[2] == ("Stand-in 2", 18 << 30)
    assert devices(backend, "uuid")[1] == ("a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1",)
    assert (devices(backend, "arch", "warp_size"), backend["detection"]["driver_version"]) == {
        "cuda": ([("sm_70", 32), ("sm_86", 32), ("sm_90", 32)], "CUDA 13.0"),
        "rocm": ([("gfx906", 64), ("gfx1100", 32), ("gfx942", 64)], "HIP 6.3"),
    }[vendor]
    claims = [
        [each[name]["support"] for name in ("bf16", "fp8")] for each in backend["capabilities"]
    ]
    assert claims == [["emulated", "absent"], ["native", "absent"], ["native", "native"]]


@pytest.mark.parametrize(
    ("mask", "seen"), [("2,0", [2, 0]), ("GPU-a1", [1]), ("MIG-a2,0", [2, 0]), ("1,7,0", [1])]
)
def test_a_mask_gives_the_drivers_devices_in_its_order(machine, vendor, mask, seen):
    backend = machine(setup=f"import os, opdock; os.environ[{MASK[vendor]!r}] = {mask!r}")
    expected = [
        (f"Stand-in {card}", entry) for card, entry in zip(seen, mask.split(","), strict=False)
    ]
    assert devices(backend, "name", "selector") == expected


@pytest.mark.parametrize("mask", ["", "-1"])
def test_a_mask_that_hides_all_is_named(machine, vendor, mask):
    backend = machine(**{MASK[vendor]: mask})
    assert backend["state"] == "unavailable"
    assert backend["reason"] == f"{MASK[vendor]}={mask!r} hides every device"


def test_no_device_is_not_no_driver(machine):
    backend = machine(cards="")
    assert (backend["state"], backend["reason"][-12:]) == ("unavailable", "finds no GPU")


@pytest.mark.parametrize("build", ["cpu", "other"])
def test_the_wrong_torch_names_the_one_to_install(machine, vendor, build, tmp_path):
    other = {"cuda": "rocm", "rocm": "cuda"}[vendor]
    backend = machine(build=other if build == "other" else build, OPDOCK_DISABLE="generic")
    assert backend["state"] == "unavailable"
    assert "but torch 2.9.0 was built" in backend["reason"]
    assert f"install a {vendor} build of torch" in backend["fix"].lower()


def test_a_driver_too_old_for_torch(machine, vendor):
    old = {
        "cuda": {"STAND_IN_VERSION": f"{int(CUDA.split('.')[0]) - 1}080"},
        "rocm": {"STAND_IN_FAULT": "hipGetDeviceCount=35"},
    }
    backend = machine(**old[vendor])
    assert (backend["state"], "too old for torch" in backend["reason"]) == ("broken", True)


def test_cards_that_torch_has_no_kernels_for(machine, vendor):
    targets = {"cuda": ["sm_100", "compute_120"], "rocm": ["gfx90a", "gfx942:xnack+"]}[vendor]
    backend = machine(targets=targets)
    assert backend["state"] == "unavailable"
    assert "no kernels for device 0" in backend["reason"]
    assert targets[0] in backend["reason"]


def pip_command(version):
    index = f"https://download.pytorch.org/whl/{version.partition('+')[2]}"
    return f"{shlex.quote(sys.executable)} -m pip install torch=={version} --index-url {index}"


@pytest.mark.parametrize("vendor", ["cuda"])
@pytest.mark.parametrize(
    ("setting", "version"),
    [
        ({"cards": "sm_89", "build": "cpu"}, "2.9.0+cu130"),
        ({"cards": "sm_61", "targets": ["sm_75"]}, "2.9.0+cu126"),
        ({"cards": "sm_120", "targets": ["sm_90"]}, "2.9.0+cu130"),
        ({"cards": "sm_80", "STAND_IN_VERSION": 11080}, "2.7.1+cu118"),
    ],
)
def test_the_fix_is_the_command_for_a_torch_that_fits(machine, setting, version):
    assert machine(**setting)["fix"].splitlines()[-1] == pip_command(version)


@pytest.mark.parametrize("vendor", ["cuda"])
def test_no_command_is_made_up_for_a_card_that_no_build_serves(machine):
    fix = machine(cards="sm_87", build="cpu")["fix"]
    assert ("pip install" in fix, "knows none" in fix) == (False, True)


@pytest.mark.parametrize("vendor", ["rocm"])
@pytest.mark.parametrize(
    ("listed", "setting", "version"),
    [
        (90010, {"build": "cuda"}, "2.9.0+rocm6.4"),
        (110501, {"build": "cpu"}, "2.14.1+rocm7.2"),
        (100301, {"build": "cpu", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, "2.9.0+rocm6.4"),
        (0, {"cards": "gfx950", "targets": ["gfx90a", "gfx942"]}, "2.14.1+rocm7.2"),
    ],
)
def test_an_amd_card_gets_its_command_even_with_no_runtime(
    machine, tmp_path, listed, setting, version
):
    for node, number in enumerate((0, listed)):  # the first is the processor
        folder = tmp_path / f"class/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(
            f"simd_count 4\ngfx_target_version {number}\nvendor_id 1\n"
        )
    fix = machine(**setting, OPDOCK_DISABLE="generic")["fix"]
    assert fix.splitlines()[-1] == pip_command(version)


@pytest.mark.parametrize("vendor", ["cuda"])
def test_a_jetson_is_not_refused_for_a_torch_with_desktop_kernels(machine):
    assert machine(cards="sm_87", targets=["sm_80"])["state"] == "ready"


def test_one_such_card_among_good_ones_is_only_noted(machine, vendor):
    backend = machine(
        targets={"cuda": ["sm_80", "compute_89"], "rocm": ["gfx1100", "gfx942"]}[vendor]
    )
    assert backend["state"] == "ready"
    assert backend["reason"].count("device ") == 1
    for_all = {"cuda": "2.9.0+cu128", "rocm": "2.9.0+rocm6.4"}[vendor]
    assert backend["reason"].splitlines()[-1] == pip_command(for_all)


@pytest.mark.parametrize(
    ("fault", "cause"), [("crash", "SIGSEGV"), ("hang", "no answer"), ("999", "driver is faulty")]
)
def test_a_bad_driver_costs_only_its_backend(machine, vendor, fault, cause):
    timeout = 3 if fault == "hang" else None
    backend = machine(STAND_IN_FAULT=f"{FIRST_CALL[vendor]}={fault}", OPDOCK_PROBE_TIMEOUT=timeout)
    assert (backend["state"], cause in backend["reason"]) == ("broken", True)


@pytest.mark.parametrize("vendor", ["cuda"])
@pytest.mark.parametrize(("code", "cause"), [(34, "only a stub"), (803, "different versions")])
def test_a_stub_or_a_mismatch_is_a_fault_and_not_no_gpu(machine, code, cause):
    backend = machine(STAND_IN_FAULT=f"cuInit={code}")
    assert (backend["state"], cause in backend["reason"]) == ("broken", True)


@pytest.mark.parametrize("vendor", ["rocm"])
def test_rocms_masks_and_override_are_the_runtimes(machine):
    backend = machine(
        ROCR_VISIBLE_DEVICES="2,1", HIP_VISIBLE_DEVICES="1", HSA_OVERRIDE_GFX_VERSION="10.3.0"
    )
    assert devices(backend, "name", "arch") == [("Stand-in 1", "gfx1030")]


@pytest.mark.parametrize("vendor", ["rocm"])
def test_a_cards_features_decide_which_code_fits_it(machine):
    backend = machine(cards="gfx90a:xnack-")
    assert devices(backend, "arch", "targets") == [("gfx90a", ["gfx90a", "gfx90a:xnack-"])]


@pytest.mark.parametrize("vendor", ["rocm"])
def test_wsl_has_no_kfd_and_is_detected(machine, tmp_path):
    (tmp_path / "kfd").unlink()
    assert machine()["state"] == "ready"


def test_a_probe_makes_no_context_and_the_program_never_loads_the_driver(machine, vendor, tmp_path):
    setup = """
import opdock
acc = opdock.get_accelerator()
acc.capabilities(), acc.libraries
maps = open("/proc/self/maps").read()
assert "libcuda" not in maps and "libamdhip64" not in maps
"""
    machine(setup=setup, STAND_IN_LOG=tmp_path / "calls", CUDA_HOME=tmp_path, PATH="")
    calls = (tmp_path / "calls").read_text()
    assert FIRST_CALL[vendor] in calls
    assert "Ctx" not in calls
    assert "SetDevice" not in calls


def test_torchs_view_counts_once_it_has_started_the_device(machine, vendor):
    setup = """
import sys, types
card = types.SimpleNamespace(
    name="As torch saw it", major=8, minor=9, gcnArchName="gfx90a",
    total_memory=1, multi_processor_count=1
)
sys.modules["torch.cuda"] = types.SimpleNamespace(
    is_initialized=lambda: True, device_count=lambda: 1, get_device_properties=lambda index: card
)
"""
    assert devices(machine(setup=setup, **{MASK[vendor]: ""}), "name") == [("As torch saw it",)]


def test_no_driver_is_silent_and_a_damaged_one_is_not(site, tmp_path):
    done = site.run(DESCRIBE)
    found = json.loads(done.stdout)
    assert (found["cuda"]["state"], found["rocm"]["state"], done.stderr) == (
        "unavailable",
        "unavailable",
        "",
    )
    (tmp_path / "libcuda.so.1").write_text("cut short")
    damaged = json.loads(site.run(DESCRIBE, LD_LIBRARY_PATH=tmp_path).stdout)["cuda"]
    assert (damaged["state"], "cannot be loaded" in damaged["reason"]) == ("broken", True)
