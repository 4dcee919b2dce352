"""End to end, on a system that is not CI's own, with opdock installed from its platform wheel.

`make test-windows` and `make test-arm` run these inside an emulated Python. They are left out
unless this folder is named. Starting torch is slow there, so only pytest's own process does.
"""

from pathlib import Path

HERE = Path(__file__).parent.resolve()


def pytest_ignore_collect(config):
    named = (config.invocation_params.dir / each.partition("::")[0] for each in config.args)
    return not any(path.resolve().is_relative_to(HERE) for path in named) or None
