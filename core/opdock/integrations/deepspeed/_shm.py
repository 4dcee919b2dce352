"""Puts off the build of DeepSpeed's shared-memory op until something needs it.

DeepSpeed builds it whenever a CPU job starts, yet only `inference_all_reduce` over all ranks uses
it. Every rank makes that call, so all can set the op up together there.
"""

import functools
import importlib
import os
from typing import Any

import torch
from deepspeed.comm import comm as api


def build_on_first_use() -> None:
    comm: Any = importlib.import_module("deepspeed.comm.torch")
    build, reduce = comm.build_shm_op, comm.TorchBackend.inference_all_reduce

    # Under torch.compile this runs once while tracing, and leaves nothing in the graph.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def set_up() -> bool:
        backend = api.cdb
        if not hasattr(backend, "shm_vector_kernel_level"):
            size = backend.get_world_size()
            # The op works only if DeepSpeed's launcher has said that all ranks share a machine.
            op = build() if size > 1 and os.environ.get("LOCAL_SIZE") == str(size) else None
            if op is not None:
                op.initialize(size, backend.get_rank())
            backend.shm_comm_op = op
            backend.shm_vector_kernel_level = 0 if op is None else op.vector_kernel_level()
        return True

    @functools.wraps(reduce)
    def inference_all_reduce(self: Any, tensor: torch.Tensor, op: Any, group: Any = None) -> Any:
        world_size = torch.distributed.get_world_size
        if tensor.is_cpu and world_size(group) == world_size():
            set_up()
        return reduce(self, tensor, op, group)

    comm.build_shm_op = lambda: None
    comm.TorchBackend.inference_all_reduce = inference_all_reduce
