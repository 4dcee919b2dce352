"""Times whole models' forward and backward passes: optimized, unchanged and under torch.compile.

Run `python benchmarks/models.py`. It needs transformers, and downloads three models. Each ratio is
the median over rounds in which the rivals take turns. Peak memory is measured in new processes.
"""

import argparse
import copy
import multiprocessing
import resource
import time
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import opdock
from _shared import compare, verdict
from opdock.ops import _products
from opdock.testing._timing import race

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "bert": "google-bert/bert-base-uncased",
}
KERNELS = (
    "rms_norm",
    "layer_norm",
    "swiglu",
    "bias_gelu",
    "rotary_embedding",
    "attention",
    "linear_cross_entropy",
)
WORK = ("speed", "compiled", "memory", "bf16", "inference", "loss")


def load(name: str, dtype: torch.dtype = torch.float32) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = "MaskedLM" if name == "bert" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(MODELS[name], dtype=dtype)
    return model.train()


def step(model: Any, name: str, length: int) -> Tensor:
    """BERT has a label at 15% of its positions, as in its pre-training."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1000, 20000, (2, length), generator=generator)
    is_labelled = torch.rand(tokens.shape, generator=generator) < (0.15 if name == "bert" else 1)
    loss: Tensor = model(tokens, labels=tokens.masked_fill(~is_labelled, -100)).loss
    loss.backward()
    model.zero_grad()
    return loss.detach()


def optimized(model: Any, name: str) -> Any:
    """A copy. Its set-up is `optimize` itself, and what its first step takes beyond its second."""
    ours, seconds = copy.deepcopy(model), []
    for each in (partial(opdock.optimize, ours), *[partial(step, ours, name, 64)] * 2):
        start = time.perf_counter()
        each()
        seconds.append(time.perf_counter() - start)
    print(f"{name}: set-up {seconds[0] + seconds[1] - seconds[2]:.1f} s (target under 5)")
    return ours


def onednns_lead() -> float:
    x, weight = torch.randn(1024, 576), torch.randn(1536, 576)
    rivals = {each.name: partial(each, x, weight.t()) for each in _products.usable(torch.float32)}
    return race(rivals, 15).ratio("torch", "onednn") if "onednn" in rivals else 1.0


def training(name: str, work: list[str], rounds: int) -> None:
    theirs = load(name)
    models = {"opdock": optimized(theirs, name), "unchanged": theirs}
    found, wanted = (step(each.eval(), name, 32) for each in models.values())
    torch.testing.assert_close(found, wanted)
    for each in models.values():
        each.train()
    if "compiled" in work:
        models["compiled"] = torch.compile(theirs, dynamic=False)
    goal = max(1.05, 0.8 * onednns_lead())
    for length in (256, 512):
        rivals = {title: partial(step, each, name, length) for title, each in models.items()}
        compare(f"{name}, 2 x {length}, float32", dict(rivals), rounds, unchanged=goal)


def in_bf16(name: str, rounds: int) -> None:
    theirs = load(name, torch.bfloat16)
    models = {"opdock": opdock.optimize(copy.deepcopy(theirs)), "unchanged": theirs}
    # With no bf16 instructions, the unchanged model takes minutes over a step.
    is_emulated = _products.choose(torch.bfloat16, _products.LAYOUTS["forward"]).widens
    for length in (32,) if is_emulated else (32, 256):
        rivals = {title: partial(step, each, name, length) for title, each in models.items()}
        compare(f"{name}, 2 x {length}, bfloat16", dict(rivals), 1 if is_emulated else 2 * rounds)


def inference(name: str, rounds: int) -> None:
    theirs = load(name).eval()
    models = {"opdock": opdock.optimize(copy.deepcopy(theirs)), "unchanged": theirs}
    for length in (1, 512):
        tokens = torch.randint(1000, 20000, (1, length))
        rivals = {title: partial(torch.no_grad()(each), tokens) for title, each in models.items()}
        compare(
            f"{name}, 1 x {length}, evaluation", dict(rivals), rounds * (20 if length == 1 else 1)
        )


def peak_mebibytes(name: str, is_optimized: bool) -> int:
    model = opdock.optimize(load(name)) if is_optimized else load(name)
    for _ in range(3):
        step(model, name, 512)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def memory(name: str) -> None:
    # A child inherits its parent's peak, so these come from a server that has loaded nothing.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        ours, theirs = (pool.apply(peak_mebibytes, (name, each)) for each in (True, False))
    saved = 1 - ours / theirs
    print(f"{name}, 2 x 512, peak memory\n    opdock {ours:,} MiB, unchanged {theirs:,} MiB")
    print(f"    {saved:.0%} less (target 20%: {verdict(saved >= 0.2)})", flush=True)


def loss(rounds: int) -> None:
    hidden, weight = (torch.randn(rows, 576, requires_grad=True) for rows in (1024, 49152))
    labels = torch.randint(49152, (1024,))

    def unfused(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(hidden @ weight.t(), labels)

    forms: dict[str, Any] = {"opdock": opdock.ops.linear_cross_entropy, "unfused": unfused}
    forms["compiled"] = torch.compile(unfused)
    if hasattr(functional, "linear_cross_entropy"):
        for rows in (None, 384):
            chunks = {"batch_chunk_size": rows, "chunking_method": None} if rows else {}
            options = torch.nn.LinearCrossEntropyOptions(**chunks)  # type: ignore[arg-type]
            title = f"torch's, {rows or 'default'} rows"
            forms[title] = partial(functional.linear_cross_entropy, options=options)

    def both_passes(form: Any) -> object:
        return torch.autograd.grad(form(hidden / 24, weight, labels), (hidden, weight))

    for form in forms.values():
        torch.testing.assert_close(both_passes(form), both_passes(unfused))
    rivals = {title: partial(both_passes, form) for title, form in forms.items()}
    compare("linear_cross_entropy, 1,024 x 576 x 49,152", dict(rivals), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    work, rounds = arguments.work, arguments.rounds
    print(f"torch {torch.__version__}; oneDNN's product is {onednns_lead():.2f}x torch's here")
    for name in KERNELS:
        opdock.ops.load(name)
    for name in arguments.models:
        if "speed" in work or "compiled" in work:
            training(name, work, rounds)
        if "memory" in work:
            memory(name)
        if "bf16" in work:
            in_bf16(name, rounds)
        if "inference" in work:
            inference(name, rounds)
    if "loss" in work:
        loss(rounds)


if __name__ == "__main__":
    main()
