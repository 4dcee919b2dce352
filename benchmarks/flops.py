"""Times counting distilgpt2's FLOPs, as a ratio to a plain forward pass in the same run.

Run `python benchmarks/flops.py`; it needs transformers and downloads nothing. It exits with
status 1 if opdock's count is wrong or its ratio is over the target.
"""

import argparse
import sys
from collections.abc import Callable

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import opdock.flops
from opdock.testing._timing import race

TARGET = 1.5


def closed_form(config: transformers.GPT2Config, tokens: int) -> int:
    width = config.n_embd
    layer = 12 * width**2 + 2 * tokens * width
    return int(tokens * (config.n_layer * layer + width * config.vocab_size))


def contenders(model: torch.nn.Module, ids: torch.Tensor) -> dict[str, Callable[[], int]]:
    """Each gives the MACs that it counted."""

    def plain() -> int:
        model(ids)
        return 0

    def torch_counter() -> int:
        with FlopCounterMode(display=False) as counter:
            model(ids)
        return int(counter.get_total_flops()) // 2

    return {
        "plain forward": plain,
        "opdock.flops.profile": lambda: opdock.flops.profile(model, (ids,)).macs,
        "torch FlopCounterMode": torch_counter,
    }


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    config = transformers.GPT2Config(n_layer=6)
    if not 1 <= arguments.tokens <= config.n_positions or arguments.rounds < 1:
        parser.error(f"--tokens must be 1 to {config.n_positions}, and --rounds at least 1")
    model = transformers.GPT2LMHeadModel(config).eval()
    runs = contenders(model, torch.randint(config.vocab_size, (1, arguments.tokens)))

    expected = closed_form(config, arguments.tokens)
    macs = {name: run() for name, run in runs.items()}
    if macs["opdock.flops.profile"] != expected:
        print(f"counted {macs['opdock.flops.profile']:,} MACs, not {expected:,}", file=sys.stderr)
        return 1

    timings = race(runs, arguments.rounds)
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads; {expected:,} MACs is right"
    )
    ratios = {}
    for name in runs:
        ratios[name] = timings.ratio(name, to="plain forward")
        counted = f"  {macs[name]:,} MACs" if macs[name] else ""
        print(f"{name:<22}{timings.seconds(name) * 1e3:8.1f} ms  {ratios[name]:.2f}x{counted}")
    if ratios["opdock.flops.profile"] > TARGET:
        print(f"over the target of {TARGET}x", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
