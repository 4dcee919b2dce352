"""Measures a quantized model's memory, and what it takes to make, save and load one.

Run `python benchmarks/weights.py` on Linux. It needs transformers, and downloads a model. Each
step runs in a new process, and its memory is what it adds to the resident set.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import opdock
from _shared import verdict

TARGETS = {8: 0.30, 4: 0.18}


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) << 10


def measured(work: Callable[[], object], full: int) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    peak, after = ((resident(field) - before) / full for field in ("VmHWM", "VmRSS"))
    return f"{seconds:.2f} s; memory {peak:+.1%} of fp32's at the peak, {after:+.1%} after"


def nbytes(model: Any) -> int:
    tensors = (*model.parameters(), *model.buffers())
    return sum({id(each): each.nbytes for each in tensors}.values())


def make(name: str, bits: int, path: Path) -> None:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    opdock.save_quantized(opdock.quantize_weights(torch.nn.Linear(64, 64)), path)  # warms up
    full = nbytes(model)
    quantizing = measured(lambda: opdock.quantize_weights(model, bits), full)
    saving = measured(lambda: opdock.save_quantized(model, path), full)
    share = nbytes(model) / full
    result = f"target {TARGETS[bits]:.0%}: {verdict(share <= TARGETS[bits])}"
    print(f"{name}, {bits} bits")
    print(f"    weights {nbytes(model) / 1e6:.1f} MB, {share:.1%} of fp32's ({result})")
    print(f"    file {path.stat().st_size / 1e6:.1f} MB")
    print(f"    quantize_weights {quantizing}\n    save_quantized {saving}", flush=True)


def load(name: str, path: Path) -> None:
    config, load_quantized = transformers.AutoConfig.from_pretrained(name), opdock.load_quantized
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    loading = measured(lambda: load_quantized(model, path), nbytes(model))
    print(f"    load_quantized {loading}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.modeling_utils"])
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        for bits in TARGETS:
            path = Path(folder, "model.safetensors")
            pool.apply(make, (name, bits, path))
            pool.apply(load, (name, path))


if __name__ == "__main__":
    main()
