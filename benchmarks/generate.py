"""Times `generate` of SmolLM2-135M with packed weights, beside the bf16 model and llama.cpp.

Run `make rivals`, then `PYTHONPATH=.tools/peers python benchmarks/generate.py`. It downloads the
model. Each ratio is the median over rounds in which the rivals take turns. Our time is the whole of
`generate`; llama.cpp's is `llama-bench`'s, which has no prompt and chooses no token.

conda-forge's llama.cpp uses no AVX. `--llama` names the programs of a build for this processor.
"""

import argparse
import copy
import json
import math
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import opdock
from _gguf import write_gguf
from _shared import compare, verdict
from opdock.testing._timing import on_host

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The history of the printing press begins with"
TEXT = "\n".join(topics[name] for name in ("objects", "naming", "exceptions", "class", "function"))
KINDS = {8: "Q8_0", 4: "Q4_0"}
WORK = ("speed", "llama", "logits", "perplexity", "prompt")
CONTEXT, CHUNKS = 512, 4
NEVER_CHOSEN = "<empty_output>"  # as the end of text, so that every rival makes as many tokens


def seconds_a_token(model: Any, tokenizer: Any, count: int) -> float:
    prompt, end = tokenizer(PROMPT, return_tensors="pt"), tokenizer.vocab[NEVER_CHOSEN]

    def generate() -> None:
        tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False, eos_token_id=end)
        assert tokens.size(1) == prompt.input_ids.size(1) + count

    return on_host(generate) / count


def compare_own_times(
    title: str, rivals: dict[str, Callable[[], float]], rounds: int, goal: float
) -> None:
    """Each rival times itself. Ours comes first."""
    goals = dict.fromkeys(rivals, goal)
    compare(title, rivals, rounds, lambda rival: rival(), **goals)  # type: ignore[arg-type, return-value]


class Llama:
    """llama.cpp's programs, on one file."""

    def __init__(self, programs: Path, file: Path) -> None:
        self._programs, self._file = programs, file

    def _run(self, program: str, *words: object) -> subprocess.CompletedProcess[str]:
        command = [str(each) for each in (self._programs / program, "-m", self._file, *words)]
        return subprocess.run(command, check=True, capture_output=True, text=True)

    def seconds_a_token(self, count: int) -> float:
        words = "-t", torch.get_num_threads(), "-p", 0, "-n", count, "-r", 1, "-o", "json"
        (result,) = json.loads(self._run("llama-bench", *words).stdout)
        return float(result["avg_ns"]) / 1e9 / count

    def perplexity(self, tokens: Tensor) -> float:
        text = self._file.with_suffix(".txt")
        text.write_text(TEXT, encoding="utf-8")
        own = json.loads(self._run("llama-tokenize", "-f", text, "--ids", "--no-escape").stdout)
        assert own[: tokens.numel()] == tokens.flatten().tolist(), "llama.cpp has other tokens"
        words = "-t", torch.get_num_threads(), "-f", text, "-c", CONTEXT, "--chunks", CHUNKS
        report = self._run("llama-perplexity", *words, "--no-escape", "--no-warmup")
        return float(
            (report.stdout + report.stderr).partition("Final estimate: PPL =")[2].split()[0]
        )


def perplexity(model: Any, tokens: Tensor) -> float:
    """As llama.cpp has it: only the second half of each chunk predicts."""
    half, losses = CONTEXT // 2, []
    for chunk in tokens:
        logits = model(chunk[None], logits_to_keep=half).logits[0, :-1]
        losses.append(float(torch.nn.functional.cross_entropy(logits, chunk[half + 1 :])))
    return math.exp(sum(losses) / len(losses))


def logits_by_steps(model: Any, tokens: Tensor) -> Tensor:
    cache = transformers.DynamicCache(config=model.config)
    steps = (model(each.view(1, 1), cache=cache, use_cache=True) for each in tokens)
    return torch.cat([each.logits[0].float() for each in steps])


def logit_errors(exact: Any, ours: Any, narrow: Any, tokens: Tensor) -> None:
    wanted = exact(tokens[None]).logits[0]
    errors = [(logits_by_steps(each, tokens) - wanted).abs() for each in (ours, narrow)]
    print(f"distance of the logits from fp32's, over {len(tokens)} steps")
    for name, each in zip(("8 bits", "bf16"), errors, strict=True):
        print(f"    {name}: at most {each.max():.2f}, on average {each.mean():.3f}")
    print(f"    no further than bf16's: {verdict(errors[0].max() <= errors[1].max())}")


def packed(model: Any, bits: int, **options: Any) -> Any:
    return opdock.optimize(opdock.quantize_weights(copy.deepcopy(model), bits, **options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama", type=Path, default=Path(".tools/llama/bin"))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    work, count, rounds = arguments.work, arguments.tokens, arguments.rounds
    if {"llama", "perplexity"} & {*work} and not (arguments.llama / "llama-bench").exists():
        parser.error(f"there is no llama-bench in {arguments.llama}; run `make rivals`")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, MODEL)
    exact, narrow = load(dtype=torch.float32), load(dtype=torch.bfloat16)
    ours = {bits: packed(exact, bits) for bits in KINDS}
    tokens = torch.tensor(tokenizer(TEXT).input_ids[: CHUNKS * CONTEXT]).view(CHUNKS, CONTEXT)
    timed = partial(partial, seconds_a_token, tokenizer=tokenizer, count=count)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")

    if "speed" in work:
        compare_own_times(
            f"a token, of {count}", {"8 bits": timed(ours[8]), "bf16": timed(narrow)}, rounds, 3
        )
    if "logits" in work:
        logit_errors(exact, ours[8], narrow, tokens[0, :64])
    if "perplexity" in work:
        print(f"perplexity of {CHUNKS} x {CONTEXT} tokens: fp32 {perplexity(exact, tokens):.2f}")
    for bits, kind in KINDS.items() if {"llama", "perplexity"} & {*work} else ():
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(exact, tokenizer, kind, file := Path(folder, "model.gguf"))
            llama = Llama(arguments.llama, file)
            # llama.cpp's groups are of 32.
            models = {f"{bits} bits": ours[bits], "in 32s": packed(exact, bits, group_size=32)}
            if "perplexity" in work:
                found = (f"{name} {perplexity(each, tokens):.2f}" for name, each in models.items())
                print(f"perplexity: {', '.join(found)}, {kind} {llama.perplexity(tokens):.2f}")
            for name, model in models.items() if "llama" in work else ():
                rivals = {name: timed(model), kind: partial(llama.seconds_a_token, count)}
                compare_own_times(f"a token, of {count}, beside llama.cpp", dict(rivals), rounds, 1)
    if "prompt" in work:
        for bits, model in ours.items():
            prompts = {
                name: partial(on_host, partial(each.generate, tokens[:1], max_new_tokens=1))
                for name, each in ((f"{bits} bits", model), ("fp32", exact))
            }
            compare_own_times(f"a prompt of {CONTEXT} tokens", dict(prompts), rounds, 1)


if __name__ == "__main__":
    main()
