"""These tests need DeepSpeed. Without it they are left out, or fail if they were asked for."""

import functools
import importlib.util
import warnings
from collections import Counter
from pathlib import Path

import pytest

HERE = Path(__file__).parent.resolve()


def pytest_ignore_collect(config):
    named = (config.invocation_params.dir / each.partition("::")[0] for each in config.args)
    if importlib.util.find_spec("deepspeed") is None:
        return not any(path.resolve().is_relative_to(HERE) for path in named) or None
    return None


@pytest.fixture(scope="session", autouse=True)
def deepspeed(tmp_path_factory):
    """DeepSpeed, imported before `install`. Nothing of its own may be compiled."""
    import opdock.integrations

    extensions = tmp_path_factory.mktemp("extensions")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(extensions))
        patch.setenv("DS_ACCELERATOR", "cpu")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            try:
                import cpuinfo
                import deepspeed
            except ModuleNotFoundError as error:
                pytest.fail(f"{HERE.name} needs the deepspeed extra: {error}", pytrace=False)
        # DeepSpeed spends a second on this for each optimizer.
        patch.setattr(cpuinfo, "get_cpu_info", functools.cache(cpuinfo.get_cpu_info))
        opdock.integrations.deepspeed.install()
        yield deepspeed
    assert list(extensions.iterdir()) == []


@pytest.fixture
def native_rows(monkeypatch):
    """Counts the tensors that reach each op's compiled kernel, and the calls that bring them."""
    import opdock

    rows = Counter()

    def spy(op):
        assert op.origin in ("built", "cached"), op.reason
        kernel = op.kernel

        def counted(table, *options):
            rows.update({op.name: len(table), "calls": 1})
            return kernel(table, *options)

        monkeypatch.setattr(op, "kernel", counted)

    for name in ("adam", "adagrad", "lion", "lamb"):
        spy(opdock.ops.load(name))
    return rows
