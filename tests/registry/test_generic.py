"""The built-in backend, with a stand-in torch that has a device we lack."""

import pytest

from support.programs import good_plugin

TORCH = """
import types
open(__file__ + ".imported", "w").close()
_npu = types.SimpleNamespace(
    is_available=lambda: {available},
    device_count=lambda: 2,
    get_device_properties=lambda i: types.SimpleNamespace(name=f"npu {{i}}", total_memory=7),
)
accelerator = types.SimpleNamespace(current_accelerator=lambda: types.SimpleNamespace(type="npu"))
get_device_module = lambda name: _npu
"""


def install_torch(site, source, sign=True):
    (site.folder / "torch").mkdir()
    (site.folder / "torch/__init__.py").write_text(source)
    (site.folder / "torch/version.py").write_text("__version__ = '2.6.0'\ncuda = None\n")
    if sign:
        (site.install("npu", "") / "entry_points.txt").write_text("[torch.backends]\nnpu = x:y\n")
    return site.folder / "torch/__init__.py.imported"


def test_it_serves_a_device_that_no_plugin_claims(site):
    install_torch(site, TORCH.format(available=True))
    report = site.report()
    assert report["accelerator"] == "generic"
    assert report["backends"]["generic"]["device_type"] == "npu"
    assert [each["name"] for each in report["backends"]["generic"]["devices"]] == ["npu 0", "npu 1"]


@pytest.mark.parametrize("source", [TORCH.format(available=False), "import os; os.abort()"])
def test_it_stays_the_last_resort_when_torch_has_no_working_device(site, source):
    install_torch(site, source)
    assert site.report()["accelerator"] == "cpu"
    report = site.report(OPDOCK_DISABLE="cpu")
    assert (report["accelerator"], report["backends"]["generic"]["device_type"]) == (
        "generic",
        "cpu",
    )


def test_it_imports_no_torch_without_a_sign(site):
    imported = install_torch(site, TORCH.format(available=True), sign=False)
    assert site.report()["accelerator"] == "cpu"
    assert not imported.exists()


def test_it_imports_no_torch_when_a_plugin_serves_the_device(site):
    imported = install_torch(site, TORCH.format(available=True))
    site.install("vendor", good_plugin(100, "npu"))
    assert site.report()["accelerator"] == "vendor"
    assert not imported.exists()


@pytest.mark.parametrize(
    ("answer", "supports"),
    [
        (
            "lambda including_emulation=True: including_emulation or not _now",
            ["native", "emulated"],
        ),
        ("lambda: _now == 1", ["emulated", "native"]),
        ("lambda: 1 / 0", ["emulated", "emulated"]),
    ],
)
def test_it_asks_torch_whether_each_device_has_bf16(site, answer, supports):
    more = (
        f"_npu.set_device = lambda i: globals().update(_now=i)\n_npu.is_bf16_supported = {answer}"
    )
    install_torch(site, TORCH.format(available=True) + more)
    devices = site.report()["backends"]["generic"]["devices"]
    assert [each["capabilities"]["bf16"]["support"] for each in devices] == supports


def test_apples_gpu_is_named_by_its_type_and_shares_the_hosts_memory(site):
    more = "del _npu.get_device_properties\n_npu.recommended_max_memory = lambda: 12"
    install_torch(site, TORCH.format(available=True).replace('"npu"', '"mps"') + more)
    site.run("""
        import opdock
        acc = opdock.get_accelerator("mps")
        first = acc.devices[0]
        assert (acc.name, first.total_memory, first.shares_host_memory) == ("generic", 12, True)
    """)
