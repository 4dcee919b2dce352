import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """Tests share one cold cache, and see none of the developer's own settings."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("OPDOCK_") or name in ("CXX", "LOCAL_RANK", "MAX_JOBS"):
                patch.delenv(name)
        patch.setenv("OPDOCK_CACHE_DIR", str(shared / "cache"))
        yield
