import pytest

from opdock.ops._launch import Launcher


@pytest.fixture
def steps(monkeypatch):
    """Has an item for each call that reaches the kernels."""
    seen, launch = [], Launcher.__call__

    def counted(self, name, *args, **kwargs):
        launch(self, name, *args, **kwargs)
        seen.extend([name] * (name in ("opdock_decode", "opdock_decode_finish")))

    monkeypatch.setattr(Launcher, "__call__", counted)
    return seen
