"""What `install` changes, and what it leaves to DeepSpeed."""

import importlib
import re
from types import SimpleNamespace

import pytest
import torch

import opdock.integrations
from opdock.integrations.deepspeed._native import NativeModule
from support.programs import ROOT

OURS = ["CPUAdam", "CPUAdagrad", "CPULion", "FusedAdam", "FusedLion", "FusedLamb", "AsyncIO"]
MANUAL = (ROOT / "docs/deepspeed.md").read_text()


@pytest.mark.parametrize("name", OURS)
def test_every_way_to_a_builder_leads_to_ours(deepspeed, name):
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    name += "Builder"
    builders = [
        getattr(deepspeed.ops.op_builder, name)(),
        deepspeed.get_accelerator().create_op_builder(name),
        CUDA_Accelerator.__new__(CUDA_Accelerator).create_op_builder(name),
    ]
    for builder in builders:
        assert builder.is_compatible()
        assert isinstance(builder.load(), NativeModule)


def test_a_second_call_changes_nothing(deepspeed):
    before = deepspeed.ops.adam.DeepSpeedCPUAdam.step, deepspeed.ops.op_builder.CPUAdamBuilder.load
    opdock.integrations.deepspeed.install()
    assert deepspeed.ops.adam.DeepSpeedCPUAdam.step is before[0]
    assert deepspeed.ops.op_builder.CPUAdamBuilder.load is before[1]


@pytest.fixture
def stock_builds(deepspeed, monkeypatch):
    """Stands in for DeepSpeed's compiler. Lists what it built, and the optimizers made there."""
    log = []
    module = SimpleNamespace(
        create_adam=lambda *settings: log.append(settings),
        destroy_adam=lambda number: log.append(("destroy", number)),
        zenflow_adam_create=lambda number, cores: "DeepSpeed's handle",
    )
    jit_load = lambda self, verbose: log.append(self.name) or module  # noqa: E731
    monkeypatch.setattr(deepspeed.ops.op_builder.OpBuilder, "jit_load", jit_load)
    return log


def test_other_ops_and_subclasses_stay_deepspeeds(deepspeed, stock_builds):
    class Mine(deepspeed.ops.op_builder.CPUAdamBuilder):
        NAME = "mine"

    Mine().load()
    deepspeed.ops.op_builder.PinMemoryBuilder().load()
    assert stock_builds == ["mine", "pin_memory"]
    with pytest.raises(ValueError, match="not been implemented on CPU"):
        deepspeed.ops.op_builder.TransformerBuilder().load()


def test_zenflow_gets_deepspeeds_functions_with_its_optimizer(deepspeed, stock_builds):
    from opdock.integrations.deepspeed._cpu_optimizers import CpuAdam

    module = CpuAdam(deepspeed.ops.op_builder.CPUAdamBuilder().load()._load_stock)
    settings = (7, 1e-3, 0.9, 0.999, 1e-8, 0.0, True, False)
    module.create_adam(*settings)
    assert not hasattr(module, "_repr_html_")
    assert stock_builds == []
    assert module.zenflow_adam_create(7, [0]) == "DeepSpeed's handle"
    assert stock_builds == ["cpu_adam", settings]
    module.destroy_adam(7)
    assert stock_builds[-1] == ("destroy", 7)


@pytest.mark.parametrize(("local_size", "builds"), [("2", 1), ("1", 0)])
def test_the_shared_memory_op_is_built_by_the_first_reduce_that_can_use_it(
    deepspeed, monkeypatch, local_size, builds
):
    comm = importlib.import_module("deepspeed.comm.torch")
    started, reduced = [], []
    op = SimpleNamespace(initialize=lambda *a: started.append(a), vector_kernel_level=lambda: 0)
    backend = comm.TorchBackend.__new__(comm.TorchBackend)
    monkeypatch.setenv("LOCAL_SIZE", local_size)
    monkeypatch.setattr(deepspeed.ops.op_builder.OpBuilder, "jit_load", lambda *_: op)
    monkeypatch.setitem(vars(deepspeed.ops), "__compatible_ops__", {"deepspeed_shm_comm": True})
    monkeypatch.setattr(deepspeed.comm.comm, "cdb", backend)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group=None: group or 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group=None: 1)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda **a: reduced.append(a))
    total = deepspeed.comm.ReduceOp.SUM
    backend.inference_all_reduce(torch.ones(2), total, group=1)
    assert started == []
    for _ in range(2):
        backend.inference_all_reduce(torch.ones(2), total)
    assert (started, len(reduced)) == ([(2, 1)] * builds, 2)


@pytest.mark.slow
def test_after_deepspeed_has_been_used(site):
    site.run("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        import deepspeed, torch, opdock.integrations
        from deepspeed.ops.adam import DeepSpeedCPUAdam
        from deepspeed.ops.op_builder import CPUAdamBuilder

        param = torch.zeros(3, requires_grad=True)
        param.grad = torch.ones(3)
        # As its first instance does, this has torch wrap `step` in its hooks.
        torch.optim.Optimizer.__init__(DeepSpeedCPUAdam.__new__(DeepSpeedCPUAdam), [param], {
            "amsgrad": False})
        deepspeed.ops.__compatible_ops__ = {"async_io": False}
        opdock.integrations.deepspeed.install()
        assert deepspeed.ops.__compatible_ops__["async_io"]
        assert "opdock" in repr(CPUAdamBuilder().load())
        optimizer, seen = DeepSpeedCPUAdam([param], lr=0.5), []
        optimizer.register_step_post_hook(lambda *_: seen.append(round(param[0].item(), 4)))
        optimizer.step()
        assert seen == [-0.5], seen
    """)


def test_the_example_in_the_manual_runs(native_rows):
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.S)), {})
    assert native_rows["adam"] == 2


def test_the_manual_covers_every_accelerator_method_and_build_flag(deepspeed):
    methods = {name for name in vars(deepspeed.accelerator.DeepSpeedAccelerator) if name[0] != "_"}
    theirs = "".join(line.split("|")[1] for line in MANUAL.splitlines() if line.startswith("|"))
    assert methods - set(re.findall(r"`(\w+)", theirs)) == set()
    for name in OURS:
        assert f"`{getattr(deepspeed.ops.op_builder, name + 'Builder').BUILD_VAR}`" in theirs
    accelerator = opdock.get_accelerator()
    for name in re.findall(r"`acc\.(\w+)", MANUAL):
        assert hasattr(accelerator, name), name


@pytest.mark.slow
def test_a_worker_that_imports_deepspeed_first_inherits_it(site, tmp_path):
    (tmp_path / "program.py").write_text(
        "import multiprocessing, warnings\n"
        "def builder_in_worker():\n"
        "    return repr(FusedAdamBuilder().load())\n"
        "if __name__ == '__main__':\n"
        "    import opdock.integrations\n"
        "    opdock.integrations.deepspeed.install()\n"
        "    with multiprocessing.get_context('forkserver').Pool(1) as pool:\n"
        "        print(pool.apply(builder_in_worker))\n"
        "else:\n"
        "    warnings.simplefilter('ignore', DeprecationWarning)\n"
        "    from deepspeed.ops.op_builder import FusedAdamBuilder\n"
    )
    done = site.run("import runpy; runpy.run_path('program.py', run_name='__main__')", cwd=tmp_path)
    assert "opdock's FusedAdam" in done.stdout
