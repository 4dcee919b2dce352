"""Times quantize and dequantize beside the same maths in eager torch, and their cold builds.

Run `python benchmarks/quantize.py`. It exits with status 1 if a result is wrong or a target is
missed. With `--compiled` it shows torch.compile too, which takes minutes.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

from _shared import verdict
from opdock import ops
from opdock.ops._builtin._quantizer_examples import torch_dequantize, torch_quantize
from opdock.ops._examples import name_of, values
from opdock.testing._cases import cases
from opdock.testing._timing import race

CPU = torch.device("cpu")
SHAPES = ((2048, 2048), (20480, 2048))
BUILD_SECONDS = 3
TARGETS = {"quantize": 3, "dequantize": 1}
#: dtype, bits, group size, symmetric, stochastic
SETTINGS = (
    (torch.float32, 8, 128, True, False),
    (torch.float32, 8, 128, True, True),
    (torch.float32, 4, 32, False, False),
    (torch.bfloat16, 8, 128, True, False),
    (torch.bfloat16, 4, 128, False, True),
    (torch.float16, 8, 2048, False, False),
)


def cold_build(name: str) -> bool:
    began = time.perf_counter()
    op = ops.load(name)
    seconds = time.perf_counter() - began
    print(f"Cold build of {name}: {seconds:.1f} s (target {BUILD_SECONDS} s)")
    return op.origin == "built" and seconds < BUILD_SECONDS


def compare(
    name: str, ours: Callable[[], object], eager: Callable[[], object], compiled: bool
) -> bool:
    rivals = {"opdock": ours, "eager": eager}
    if compiled:
        torch.compiler.reset()
        rivals["compiled"] = torch.compile(lambda: eager(), fullgraph=True)
    timings = race(rivals, rounds=21)
    peers = [f"{timings.ratio(peer, to='opdock'):5.1f}x {peer}" for peer in list(rivals)[1:]]
    is_met = timings.ratio("eager", to="opdock") >= TARGETS[name]
    result = f"(target {TARGETS[name]}x eager: {verdict(is_met)})"
    print(f"  {name:10} {timings.seconds('opdock') * 1e3:6.2f} ms", *peers, result, flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true", help="time torch.compile too")
    compiled = parser.parse_args().compiled
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(OPDOCK_CACHE_DIR=cache, OPDOCK_REQUIRE_NATIVE="1")
        met = [cold_build(name) for name in TARGETS]
    for case in cases("quantize", CPU, 1):
        case.check()
    for shape in SHAPES:
        for dtype, bits, size, symmetric, stochastic in SETTINGS:
            words = ["symmetric" if symmetric else "asymmetric", *["stochastic"] * stochastic]
            print(f"{shape} {name_of(dtype)}, {bits} bits, groups of {size}, {', '.join(words)}")
            x = values(shape, dtype, CPU, 0)
            ours = partial(
                ops.quantize, x, bits, size, symmetric=symmetric, stochastic_rounding=stochastic
            )
            q = ours()
            torch.testing.assert_close(ops.dequantize(q), torch_dequantize(q), rtol=0, atol=0)
            eager = partial(torch_quantize, x, bits, symmetric, stochastic, size)
            torch.testing.assert_close(q.scales, eager()[1])
            met.append(compare("quantize", ours, eager, compiled))
            back = partial(ops.dequantize, q), partial(torch_dequantize, q)
            met.append(compare("dequantize", *back, compiled))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
