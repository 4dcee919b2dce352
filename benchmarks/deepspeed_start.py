"""A DeepSpeed program with and without `install()`: its first step from empty caches, and the rest.

Name parts to run only those: start step. Without `install()`, DeepSpeed compiles for minutes.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from _shared import against, chosen_parts, compare, show

_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.01}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}
# It prints the time after each first step. The engine adds a communication op to the build.
_PROGRAM = f"""\
import sys, time
if sys.argv[1] == "opdock":
    import opdock.integrations
    opdock.integrations.deepspeed.install()
import deepspeed, torch

model = torch.nn.Linear(64, 64)
model(torch.ones(64)).sum().backward()
deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters()).step()
print("stepped", time.time())

engine = deepspeed.initialize(model=torch.nn.Linear(64, 64), config={_CONFIG})[0]
engine.backward(engine(torch.ones(64)).sum())
engine.step()
print("stepped", time.time())
assert sys.argv[1] != "opdock" or opdock.ops.load("adam").origin == "built"
"""
_GPT2_BLOCK = [
    768,
    768,
    768 * 2304,
    2304,
    768 * 768,
    768,
    768,
    768,
    768 * 3072,
    3072,
    3072 * 768,
    768,
]
_TENSORS = {
    "one tensor of 64 M": [64 << 20],
    "GPT-2's 148 tensors": [50257 * 768, 1024 * 768, *_GPT2_BLOCK * 12, 768, 768],
    "1,000 tensors of 1,000": [1000] * 1000,
}


def be_one_rank() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # DeepSpeed finds ninja only on PATH.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def seconds_to_first_steps(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TORCH_EXTENSIONS_DIR": empty, "OPDOCK_CACHE_DIR": empty, "CCACHE_DISABLE": "1"}
        began = time.time()
        command = [sys.executable, "-c", _PROGRAM, name]
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    lines = (line.split() for line in done.stdout.splitlines() if line.startswith("stepped "))
    return [float(when) - began for _, when in lines]


def start() -> None:
    ours, theirs = seconds_to_first_steps("opdock"), seconds_to_first_steps("deepspeed")
    for work, a, b in zip(("CPU Adam", "then a ZeRO-2 engine"), ours, theirs, strict=True):
        seconds = {"opdock": a, "deepspeed": b}
        show(f"From launch to the first step: {work}", seconds, against(b / a, 5))


def step() -> None:
    import deepspeed
    import torch

    import opdock.integrations

    modules = {"deepspeed": deepspeed.ops.op_builder.CPUAdamBuilder().load()}
    opdock.integrations.deepspeed.install()
    modules["opdock"] = deepspeed.ops.op_builder.CPUAdamBuilder().load()
    assert opdock.ops.load("adam").native

    def optimizer_for(sizes: list[int]) -> Any:
        torch.manual_seed(0)
        params = [torch.randn(size, requires_grad=True) for size in sizes]
        for param in params:
            param.grad = torch.randn_like(param)
        return deepspeed.ops.adam.DeepSpeedCPUAdam(params, weight_decay=0.01)

    def run_on(name: str, optimizer: Any, work: Callable[[], object]) -> None:
        if name == "deepspeed":  # it is given the real numbers again at every step
            modules[name].create_adam(optimizer.opt_id, 0, 0, 0, 0, 0, True, False)
        optimizer.ds_opt_adam = modules[name]
        work()

    def compare_on(title: str, optimizer: Any, work: Callable[[], object]) -> None:
        """Both run on the same tensors, since their place in memory affects the times."""
        names = "opdock", "deepspeed"
        compare(title, {name: partial(run_on, name, optimizer, work) for name in names}, 101)

    checked = {name: optimizer_for([100_003]) for name in modules}
    for name, optimizer in checked.items():
        run_on(name, optimizer, optimizer.step)
    torch.testing.assert_close(*(each.param_groups[0]["params"] for each in checked.values()))

    for title, sizes in _TENSORS.items():
        optimizer = optimizer_for(sizes)
        compare_on(f"CPU Adam's step: {title}", optimizer, optimizer.step)

    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    engine = deepspeed.initialize(model=model, config=_CONFIG)[0]

    def train() -> None:
        engine.backward(engine(torch.ones(1024)).square().mean())
        engine.step()

    compare_on("Forward, backward and step under ZeRO-2: 8 M", engine.basic_optimizer, train)


if __name__ == "__main__":
    parts = {"start": start, "step": step}
    be_one_rank()
    for part in chosen_parts(parts):
        parts[part]()
