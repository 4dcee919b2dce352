"""Trains, quantizes, saves, loads and generates with small models, on shapes that keep changing.
Each result must match plain torch's, and memory, descriptors and threads must stop growing.

.venv/bin/python tests/soak/models.py [SECONDS]
"""

import copy
import ctypes
import gc
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import opdock
from opdock import ops
from optimize.models import assert_same_step, small

# Wide enough for `optimize` to choose each kernel, and for the optimizer to keep 8-bit state.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
OPS = {"attention", "linear_cross_entropy", "adam_8bit", "quantize", "quantized_linear", "decode"}
OPS |= {"rms_norm", "rotary_embedding", "swiglu", "grad_norm"}
MOST_GROWTH = 32 << 20


def count_kernel_calls(calls):
    class Counted:
        def __init__(self, name, kernel):
            self.name, self.kernel = name, kernel

        def __getattr__(self, name):
            return getattr(self.kernel, name)

        def __call__(self, *arguments):
            result = self.kernel(*arguments)
            calls[self.name] += result is not NotImplemented
            return result

    for name in OPS:
        loaded = ops.load(name)
        assert loaded.native, loaded.reason
        loaded.kernel = Counted(name, loaded.kernel)


def train(model, chance):
    plain = copy.deepcopy(model)
    opdock.optimize(model)
    optimizer = opdock.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0, state_bits=8)
    for _ in range(3):
        tokens = torch.randint(1, 203, (chance.randint(1, 3), chance.randint(2, 300)))
        plain.load_state_dict(model.state_dict())
        assert_same_step(model, plain, lambda each, x=tokens: each(x, labels=x).loss, 1e-3)
        optimizer.step()
    assert all(each.isfinite().all() for each in model.parameters())


@torch.no_grad()
def serve(model, chance, path):
    opdock.save_quantized(opdock.quantize_weights(model, chance.choice([8, 4])), path)
    with torch.device("meta"):
        empty = type(model)(model.config)
    loaded = opdock.optimize(opdock.load_quantized(empty, path).eval())
    plain = opdock.dequantize_weights(opdock.unoptimize(model)).eval()
    prompt = torch.randint(1, 203, (chance.randint(1, 4), chance.randint(1, 40)))
    length = chance.randint(2, 40)
    made = loaded.generate(
        prompt,
        min_new_tokens=length,
        max_new_tokens=length,
        output_logits=True,
        return_dict_in_generate=True,
    )
    wanted = plain(made.sequences[:, :-1]).logits[:, -length:]
    torch.testing.assert_close(torch.stack(made.logits, 1), wanted, rtol=0, atol=2e-2)


def resources():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
    return opdock.get_accelerator("cpu").memory_allocated(), counts


def soak(path, seconds):
    chance, calls, seen = random.Random(0), Counter(), []
    count_kernel_calls(calls)
    for _ in range(2):  # the first half fills every cache
        stop_at = time.monotonic() + seconds / 2
        while time.monotonic() < stop_at:
            model = small(chance.choice(["llama", "qwen2", "qwen3", "gemma"]), **SIZES)
            train(model, chance)
            serve(model, chance, path)
            calls["models"] += 1
        seen.append(resources())
    (before, counts_before), (after, counts) = seen
    assert all(calls[name] for name in OPS), f"a kernel never ran: {calls}"
    assert counts == counts_before, "descriptors or threads leak"
    assert after - before < MOST_GROWTH, f"memory grew by {(after - before) >> 20} MiB"
    return {**calls, "MiB gained": (after - before) >> 20}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(soak(Path(scratch, "model.safetensors"), float(sys.argv[1]) if sys.argv[1:] else 240))
