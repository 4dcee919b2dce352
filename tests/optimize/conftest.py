import pytest

from blocks.conftest import launches  # noqa: F401
from decode.conftest import steps  # noqa: F401
from opdock.nn._optimize import _attention, _layers
from opdock.ops import _products


@pytest.fixture(autouse=True)
def _small_models_take_every_path(monkeypatch):
    monkeypatch.setattr(_layers, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(_products, "LEAST_MACS", 0)
    monkeypatch.setattr(_attention, "_LEAST_SCORES", 0)
    monkeypatch.setattr(_layers, "_least_size", lambda op: 0)
    monkeypatch.setenv("OPDOCK_MATMUL", "onednn")
