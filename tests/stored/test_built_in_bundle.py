"""A bundle of the built-in ops outlives upgrades of opdock.

After changing a kernel, run `python tests/stored/test_built_in_bundle.py` to list its new sources.
That claims that the earlier builds can still be called, which the stored one then has to show.
"""

import platform
import shutil
from pathlib import Path

import pytest
import torch

import opdock
from opdock import build, registry
from opdock.build import _bundle, _inputs, _lineage
from opdock.testing._cases import cases
from opdock.testing._conformance.kernels import _Witness

BUNDLE = Path(__file__).with_name("built-in-0.1")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample is for x86-64")


def installed_sources(*backends):
    return {
        f"{op} {build.Request(registry.backend(name), op, sources, 'any').fingerprint}"
        for name in backends
        for op, sources in registry.ask(name, "opdock_kernels").items()
    }


def listed():
    return set(_lineage.TABLE.read_text().splitlines())


def unlisted():
    return installed_sources("cpu", "cuda", "rocm") - listed()


def test_todays_sources_are_listed():
    assert not unlisted(), __doc__


@on_x86
@pytest.mark.parametrize("op", [item.op for item in _bundle.read_manifest(BUNDLE)])
def test_the_first_releases_kernel_still_gives_right_results(op, monkeypatch):
    monkeypatch.setenv("OPDOCK_PREBUILT_PATH", str(BUNDLE))
    with registry.routed(registry.backend("cpu")):  # so that nothing loaded before is reused
        loaded = opdock.ops.load(op)
        assert loaded.origin == "prebuilt"
        witness = _Witness(loaded.kernel, forks=False)
        monkeypatch.setattr(loaded, "kernel", witness)
        for case in cases(op, torch.device("cpu"), 1024):
            case.check()
    witness.require_good_conduct(op)  # which includes that the kernel ran


@on_x86
def test_changed_sources_take_an_older_build_only_once_they_are_listed(monkeypatch, tmp_path):
    headers = shutil.copytree(_inputs.INCLUDE_DIR, tmp_path / "include")
    with open(headers / "opdock/adam.h", "a") as header:
        header.write("// tuned\n")
    monkeypatch.setattr(_inputs, "INCLUDE_DIR", str(headers))
    monkeypatch.setattr(_lineage, "TABLE", Path(shutil.copy(_lineage.TABLE, tmp_path)))
    monkeypatch.setenv("OPDOCK_PREBUILT_PATH", str(BUNDLE))
    cpu = registry.backend("cpu")
    request = build.Request(cpu, "adam", cpu.kernels["adam"], cpu.detection.devices[0])
    assert request.look_up() is None
    add_to_table(installed_sources("cpu"))
    assert request.look_up().origin == "prebuilt"


def add_to_table(lines):
    _lineage.TABLE.write_text("".join(f"{line}\n" for line in sorted(listed() | lines)))


if __name__ == "__main__":
    add_to_table(unlisted())
