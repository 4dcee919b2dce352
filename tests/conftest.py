import contextlib
import gc
import os

import pytest

from support.programs import Site

LANES = ("gpu", "models", "peers", "qemu", "soak")
TOOLKITS = ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "sim"],
        default="cpu",
        help="where new tensors go; sim needs a run of its own, as it changes torch for good",
    )
    parser.addoption("--sim", default="", help="OPDOCK_SIM, for `--device sim`")
    parser.addoption("--builds", help="a cache to share with other runs; by default a cold one")


def pytest_collection_modifyitems(config, items):
    """A lane's tests run only under its own `-m`. Only those marked `gpu` ever see a GPU."""
    chosen = config.getoption("markexpr")
    other_device = "sim" if config.getoption("device") == "cpu" else "cpu_only"
    for marker in {*LANES, other_device} - {chosen}:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]
    if chosen != "gpu" and not config.pluginmanager.has_plugin("support.emulated"):
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")


def pytest_collection_finish():
    # Each full collection would walk the million objects that torch and transformers import.
    gc.freeze()
    gc.enable()


def pytest_collection(session):
    """Under `--device sim`, tensors for which no device is named go there, constants too."""
    gc.disable()
    if session.config.getoption("device") == "sim":
        import torch

        import opdock

        with private_environment(session.config):
            torch.set_default_device(opdock.get_accelerator("sim").torch_device())


@pytest.fixture(autouse=True)
def _tests_that_name_sim_keep_the_cpu_as_default(request):
    if not request.node.get_closest_marker("sim"):
        yield
        return
    import torch

    before = torch.get_default_device()
    torch.set_default_device(None)
    yield
    torch.set_default_device(before)


def folder_for_all_workers(config):
    base = config._tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def shared_folder(pytestconfig):
    return folder_for_all_workers(pytestconfig)


@contextlib.contextmanager
def private_environment(config):
    """Tests share one cache, and see none of the developer's own settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("OPDOCK_") or name in ("CXX", "LOCAL_RANK", "MAX_JOBS", *TOOLKITS):
                patch.delenv(name)
        patch.delenv("PYTEST_ADDOPTS", raising=False)  # some tests read the output of a pytest
        patch.setenv("OPDOCK_VERIFY", "0")  # or the reference would hide a wrong kernel from a test
        cache = config.getoption("builds") or folder_for_all_workers(config) / "cache"
        patch.setenv("OPDOCK_CACHE_DIR", str(cache))
        if machine := config.getoption("sim"):
            patch.setenv("OPDOCK_SIM", machine)
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_environment(pytestconfig):
    with private_environment(pytestconfig):
        yield


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the rows that reach the CPU's Adam kernel, and those that reach its reference."""
    from support.spies import spy_on_adam

    return spy_on_adam(monkeypatch)


@pytest.fixture(scope="session")
def stand_ins(shared_folder):
    from support.stand_ins import StandIns

    return StandIns(shared_folder / "stand_ins")
