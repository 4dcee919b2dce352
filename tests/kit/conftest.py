import functools

import pytest

from kit.running import runner_named
from support.devices import GPUS

CPUS = [
    pytest.param("g++", marks=pytest.mark.cpu_only),
    *(
        pytest.param(name, marks=[pytest.mark.cpu_only, pytest.mark.slow])
        for name in ("g++ baseline", "clang++")
    ),
    pytest.param("arm", marks=[pytest.mark.cpu_only, pytest.mark.qemu]),
]


@pytest.fixture(scope="session")
def runners(tmp_path_factory):
    return functools.cache(lambda name: runner_named(name, tmp_path_factory.mktemp("kit")))


@pytest.fixture(params=[*CPUS, *GPUS])
def anywhere(request, runners):
    return runners(request.param)
