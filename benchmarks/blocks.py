"""The transformer blocks beside eager torch and `torch.compile`, as ratios in one run.

Name ops to run only those. `--rows 2048 20480` are the usual size and ten times that.
"""

import argparse
import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from _shared import verdict
from opdock.ops._definition import definition
from opdock.ops._examples import DTYPES, Form, name_of
from opdock.testing._cases import Call, check_form
from opdock.testing._timing import race

OPS = ("rms_norm", "layer_norm", "bias_gelu", "swiglu", "scaled_masked_softmax", "rotary_embedding")
CPU = torch.device("cpu")


def target(op: str, form: Form, dtype: torch.dtype, is_forward: bool) -> float:
    """Against eager torch. Only a plain layer norm is a single op there."""
    if (op, form.title, dtype, is_forward) == ("rms_norm", "", torch.float32, True):
        return 2.0
    return 1.0 if (op, form.title) == ("layer_norm", "") else 1.5


def backward_of(call: Call, function: Callable[..., Any]) -> Callable[[], object]:
    results = call.recorded(function)
    return partial(torch.autograd.grad, results, call.varied, call.grads, retain_graph=True)


def measure(op: str, form: Form, dtype: torch.dtype, rows: int, given: argparse.Namespace) -> None:
    call = Call(form, rows, given.width, dtype, CPU)
    functions = {"opdock": form.ours, "eager": form.torch}
    if given.compile:
        torch.compiler.reset()
        functions["compiled"] = torch.compile(form.torch, fullgraph=True, dynamic=False)
    rounds = max(7, min(501, given.elements // (rows * given.width)))
    for is_forward in (True, False):
        rivals = {
            name: partial(call.forward, each) if is_forward else backward_of(call, each)
            for name, each in functions.items()
        }
        timings = race(rivals, rounds)
        ratio, wanted = timings.ratio("eager", to="opdock"), target(op, form, dtype, is_forward)
        compiled = f"{timings.ratio('compiled', to='opdock'):5.2f}x" if given.compile else "     -"
        print(
            f"{op:21} {form.title:11} {name_of(dtype):8} {rows:5} "
            f"{'forward' if is_forward else 'backward':8} {timings.seconds('opdock') * 1e3:8.3f} ms"
            f"  eager {ratio:5.2f}x  compiled {compiled}"
            f"  target {wanted:g}x: {verdict(ratio >= wanted)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=OPS, metavar="OP")
    parser.add_argument("--rows", nargs="+", type=int, default=[2048, 20480], help="multiples of 8")
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 128")
    parser.add_argument("--dtypes", nargs="+", choices=[name_of(each) for each in DTYPES])
    parser.add_argument("--elements", type=int, default=300 << 20, help="the work of each race")
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    given = parser.parse_args()
    if unknown := set(given.ops) - set(OPS):
        parser.error(f"unknown op {unknown.pop()!r}; choose from {', '.join(OPS)}")
    os.environ["OPDOCK_REQUIRE_NATIVE"] = "1"
    # A compiled backward pass may otherwise overwrite what it saved, and so run only once.
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, rows of {given.width}")
    for op in given.ops:
        for form in definition(op).examples:
            for dtype in (getattr(torch, name) for name in given.dtypes or ("float32", "bfloat16")):
                check_form(op, form, dtype, CPU)
                for rows in given.rows:
                    measure(op, form, dtype, rows, given)


if __name__ == "__main__":
    main()
