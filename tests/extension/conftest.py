import pytest

from support.extensions import counting_compiler


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CC", "CUDAHOSTCXX", "CUDA_HOME", "CUDA_PATH", "CUDNN_HOME", "CUDNN_PATH"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Counts the sources that have been compiled."""
    compiler, count = counting_compiler(tmp_path)
    monkeypatch.setenv("CXX", str(compiler))
    return count
