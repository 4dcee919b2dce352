"""Trains under DeepSpeed on two spawned ranks. Each writes what it saw to FOLDER/RANK.json.

`install` is called only in the parent, and before DeepSpeed is imported.
"""

import functools
import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch

import opdock.integrations

RANKS, STEPS, WIDTH = 2, 4, 768  # wide enough that DeepSpeed swaps a rank's part of a layer
ADAM = {"lr": 1e-3, "betas": (0.8, 0.9), "eps": 1e-5, "weight_decay": 0.1}
CLIP = 0.05
seen = Counter()


def offloads(folder):
    nvme = {"device": "nvme", "nvme_path": str(folder)}
    return {
        "zero2_cpu": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "zero3_cpu": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "zero3_nvme": {
            "stage": 3,
            "offload_optimizer": nvme,
            "offload_param": nvme | {"buffer_size": 1 << 20, "max_in_cpu": 0},
            "sub_group_size": 1 << 18,
            "stage3_max_reuse_distance": 0,
        },
        "zero3_nvme_pipelined": {
            "stage": 3,
            "offload_optimizer": nvme
            | {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12},
            "sub_group_size": 1 << 18,
        },
        "zero1_fused": {"stage": 1},
    }


def count(owner, attribute, name):
    real = getattr(owner, attribute)
    setattr(owner, attribute, lambda *a, **k: seen.update([name]) or real(*a, **k))


def problem():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH)]
    return torch.nn.Sequential(*layers), torch.randn(RANKS, 4, WIDTH)


def torch_losses(rank):
    model, inputs = problem()
    optimizer, losses = torch.optim.AdamW(model.parameters(), **ADAM), []
    for _ in range(STEPS):
        each = (model(inputs) - inputs).square().mean((1, 2))
        each.mean().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
        losses.append(each[rank].item())
    return losses


def deepspeed_run(deepspeed, rank, zero):
    model, inputs = problem()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": dict(ADAM)},
        "zero_optimization": zero | {"reduce_bucket_size": 1 << 21},
    }
    seen.clear()
    engine, losses = deepspeed.initialize(model=model, config=config)[0], []
    for _ in range(STEPS):
        loss = (engine(inputs[rank]) - inputs[rank]).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return {"losses": losses, "optimizer": type(engine.basic_optimizer).__name__, **seen}


def sharded_step(deepspeed):
    """The largest difference from a step on the whole tensor. DeepSpeed's own kernel crashes."""
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (RANKS,))
    whole = torch.nn.Parameter(torch.randn(5, 3))
    whole.grad = torch.randn(5, 3)
    sharded = torch.nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, [Shard(0)]))
    sharded.grad = distribute_tensor(whole.grad, mesh, [Shard(0)])
    deepspeed.ops.adam.DeepSpeedCPUAdam([sharded], **ADAM).step()
    torch.optim.AdamW([whole], **ADAM).step()
    return (sharded.full_tensor() - whole).abs().max().item()


def rank_main(rank, folder):
    assert "deepspeed" not in sys.modules  # a worker that does not use it must not pay for it
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    import cpuinfo
    import deepspeed

    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # it takes a second
    store = (folder / "store").as_uri()
    deepspeed.init_distributed("gloo", False, init_method=store, rank=rank, world_size=RANKS)
    op = opdock.ops.load("adam")
    count(op, "kernel", "native" if op.native else "reference")
    count(opdock.io.Engine, "read", "reads")
    count(opdock.io.Engine, "write", "writes")
    results = {
        name: deepspeed_run(deepspeed, rank, zero) for name, zero in offloads(folder).items()
    }
    total = torch.tensor([rank + 1.0])
    deepspeed.comm.inference_all_reduce(total)
    results |= {
        "torch": torch_losses(rank),
        "sum": total.item(),
        "sharded": sharded_step(deepspeed),
    }
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    opdock.integrations.deepspeed.install()
    torch.multiprocessing.spawn(rank_main, (Path(sys.argv[1]),), RANKS)
