import pytest
import torch

from opdock.ops._dispatch import kernels_at_any_size
from opdock.ops._launch import Launcher


@pytest.fixture
def launches(monkeypatch):
    """The names of the native kernels that run."""
    names, launch = [], Launcher.rows

    def counted(self, name, *args, **kwargs):
        launch(self, name, *args, **kwargs)
        names.append(name)

    monkeypatch.setattr(Launcher, "rows", counted)
    return names


@pytest.fixture
def kernel_runs(launches):
    """Calls that torch would serve reach the kernel too. Fails a test in which none did."""
    with kernels_at_any_size():
        yield
    assert "opdock_attention" in launches


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
