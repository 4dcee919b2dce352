from collections import Counter

import pytest
import torch

import opdock
from opdock.ops._launch import Launcher


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the calls that reach each native kernel. The emulator's plugin reads "calls"."""
    calls = Counter()

    def spy_on(op):
        assert op.origin in ("built", "cached"), op.reason
        kernel = op.kernel

        def counted(*arguments):
            calls.update([op.name, "calls"])
            return kernel(*arguments)

        monkeypatch.setattr(op, "kernel", counted)

    for name in ("quantize", "dequantize"):
        spy_on(opdock.ops.load(name, torch.get_default_device()))
    return calls


@pytest.fixture
def launched(monkeypatch):
    """Counts the launches of each native kernel."""
    counts = Counter()

    def counting(launch):
        def counted(self, name, *arguments, **options):
            launch(self, name, *arguments, **options)
            counts[name] += 1

        return counted

    for method in ("__call__", "bare"):
        monkeypatch.setattr(Launcher, method, counting(getattr(Launcher, method)))
    return counts
