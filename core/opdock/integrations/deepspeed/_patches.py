"""Every change that is made to DeepSpeed.

DeepSpeed binds its builder classes to names in many modules as it is imported, and so may the
user. So the classes are patched in place, which reaches every such name.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from opdock.integrations.deepspeed import (
    _aio,
    _cpu_optimizers,
    _fused_optimizers,
    _inference,
    _shm,
    _transformer,
)
from opdock.integrations.deepspeed._batching import batch_steps
from opdock.integrations.deepspeed._native import NativeModule

#: Under deepspeed.ops.op_builder. Other vendors have classes of their own, which stay as they are.
_BUILDERS: dict[str, type[NativeModule]] = {
    "cpu.cpu_adam.CPUAdamBuilder": _cpu_optimizers.CpuAdam,
    "cpu.cpu_adagrad.CPUAdagradBuilder": _cpu_optimizers.CpuAdagrad,
    "cpu.cpu_lion.CPULionBuilder": _cpu_optimizers.CpuLion,
    "cpu.async_io.AsyncIOBuilder": _aio.AsyncIO,
    "cpu.fused_adam.FusedAdamBuilder": _fused_optimizers.FusedAdam,
    "fused_adam.FusedAdamBuilder": _fused_optimizers.FusedAdam,
    "fused_lion.FusedLionBuilder": _fused_optimizers.FusedLion,
    "fused_lamb.FusedLambBuilder": _fused_optimizers.FusedLamb,
}
#: Builders that DeepSpeed's CPU accelerator lacks, with the modules that hold a stand-in for each.
_NEW_ON_CPU = {
    "FusedLionBuilder": ("fused_lion.FusedLionBuilder", "deepspeed.ops.lion.fused_lion"),
    "FusedLambBuilder": ("fused_lamb.FusedLambBuilder", "deepspeed.ops.lamb.fused_lamb"),
}


@functools.cache
def apply() -> None:
    builders = {_builder(path): module for path, module in _BUILDERS.items()}
    _keep_gds_needing_libaio()
    for builder, module in builders.items():
        _patch_builder(builder, module)
    _add_to_cpu_accelerator()
    batch_steps(deepspeed.ops.adam.DeepSpeedCPUAdam, "ds_opt_adam")
    batch_steps(deepspeed.ops.adagrad.DeepSpeedCPUAdagrad, "ds_opt_adagrad", takes_sparse=True)
    batch_steps(deepspeed.ops.lion.DeepSpeedCPULion, "ds_opt_lion")
    batch_steps(deepspeed.ops.lamb.FusedLamb, "fused_lamb_cuda")
    _transformer.replace_kernels(importlib.import_module("deepspeed.ops.transformer.transformer"))
    _inference.replace_injection(deepspeed.InferenceEngine)
    _shm.build_on_first_use()


def _builder(path: str) -> Any:
    module, _, name = f"deepspeed.ops.op_builder.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def _patch_builder(builder: Any, module: type[NativeModule]) -> None:
    stock_load, stock_is_compatible = builder.load, builder.is_compatible
    ours = functools.cache(lambda: module(lambda: stock_load(builder())))

    def either(our_answer: Callable[[], object], stock: Callable[..., object]) -> Any:
        @functools.wraps(stock)
        def method(self: object, *arguments: Any, **keywords: Any) -> object:
            # A subclass builds other sources.
            return our_answer() if type(self) is builder else stock(self, *arguments, **keywords)

        return method

    builder.load = either(ours, stock_load)
    builder.is_compatible = either(lambda: True, stock_is_compatible)
    probed = vars(deepspeed.ops).get("__compatible_ops__", {})  # getattr would run every probe
    if builder.NAME in probed:
        probed[builder.NAME] = True


def _keep_gds_needing_libaio() -> None:
    """GDS stays DeepSpeed's. It asks the async I/O builder for libaio, which ours does without."""
    gds, async_io = _builder("gds.GDSBuilder"), _builder("cpu.async_io.AsyncIOBuilder")
    has_cufile, has_libaio = gds.is_compatible, async_io.is_compatible
    gds.is_compatible = lambda self, verbose=False: (
        has_cufile(self, verbose) and has_libaio(async_io(), verbose)
    )


def _add_to_cpu_accelerator() -> None:
    added = {name: _builder(path) for name, (path, _) in _NEW_ON_CPU.items()}
    stock = CPU_Accelerator.get_op_builder
    CPU_Accelerator.get_op_builder = lambda self, class_name: (
        added.get(class_name) or stock(self, class_name)
    )
    if isinstance(get_accelerator(), CPU_Accelerator):
        for name, (_, wrapper) in _NEW_ON_CPU.items():
            for module in (deepspeed.ops.op_builder, importlib.import_module(wrapper)):
                setattr(module, name, added[name])
