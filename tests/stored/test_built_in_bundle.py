"""A bundle of the built-in ops outlives upgrades of opdock."""

import platform
from pathlib import Path

import pytest
import torch

import opdock
from opdock import registry
from opdock.build import _bundle
from opdock.testing._cases import cases
from opdock.testing._conformance.kernels import _KernelSpy

HERE = Path(__file__).parent
# The first names its sources by digest, and the second by revision.
BUNDLES = ["built-in-0.1", "built-in-revision-1"]
KERNELS = [(name, item.op) for name in BUNDLES for item in _bundle.read_manifest(HERE / name)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are for x86-64")
@pytest.mark.parametrize(("bundle", "op"), KERNELS)
def test_a_stored_kernel_still_gives_right_results(bundle, op, monkeypatch):
    monkeypatch.setenv("OPDOCK_PREBUILT_PATH", str(HERE / bundle))
    with registry.routed(registry.backend("cpu")):  # so that nothing loaded before is reused
        loaded = opdock.ops.load(op)
        assert loaded.origin == "prebuilt"
        spy = _KernelSpy(loaded.kernel, forks=False)
        monkeypatch.setattr(loaded, "kernel", spy)
        for case in cases(op, torch.device("cpu"), 1024):
            case.check()
    spy.check_side_effects(op)  # which includes that the kernel ran
