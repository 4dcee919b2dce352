"""Fine-tune distilgpt2 twice from the same weights: with opdock, and with torch alone.

    pip install transformers
    python examples/finetune.py [--steps 20] [--length 256] [--text FILE]

The default text is the Python language reference, which comes with the interpreter.
"""

import argparse
import copy
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opdock

MODEL = "distilbert/distilgpt2"
MAX_GRAD_NORM = 1.0
TOLERANCE = 1e-3


class Run:
    """One model and optimizer, and the times of their steps."""

    def __init__(self, model: torch.nn.Module, with_opdock: bool) -> None:
        self.model = opdock.optimize(model) if with_opdock else model
        self.with_opdock = with_opdock
        self.optimizer = (
            opdock.optim.AdamW(model.parameters(), lr=5e-5, max_grad_norm=MAX_GRAD_NORM)
            if with_opdock
            else torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        )
        self.optimizer_seconds: list[float] = []
        self.step_seconds: list[float] = []

    def step(self, batch: torch.Tensor, seed: int) -> float:
        accelerator = opdock.get_accelerator()
        accelerator.manual_seed(seed)  # the same dropout in both runs
        with accelerator.timer() as whole:
            loss = self.model(batch, labels=batch).loss
            loss.backward()
            with accelerator.timer() as update:
                if not self.with_opdock:
                    torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
                self.optimizer.step()
            self.optimizer.zero_grad()
        self.optimizer_seconds.append(update.seconds)
        self.step_seconds.append(whole.seconds)
        return float(loss.detach())


def batches(text: str, steps: int, length: int, rows: int = 2) -> torch.Tensor:
    needed = steps * rows * length
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=needed)
    if len(tokens.input_ids) < needed:
        sys.exit(f"{steps} steps need {needed} tokens, but the text has {len(tokens.input_ids)}")
    return torch.tensor(tokens.input_ids).view(steps, rows, length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="tokens in each of 2 rows")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file to train on")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first step is not timed")
    if not 2 <= arguments.length <= 1024:
        parser.error("--length must be from 2 to 1024, which is the most that the model takes")
    try:
        text = (
            arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(topics.values())
        )
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--text must be a UTF-8 text file: {error}")

    accelerator = opdock.get_accelerator()
    device = accelerator.set_device()
    print(f"{accelerator}, {accelerator.load_op('adam')}")
    # opdock's attention would drop other weights than torch's, and so give other losses.
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0).to(device).train()
    ours, theirs = Run(copy.deepcopy(model), with_opdock=True), Run(model, with_opdock=False)

    print("step  opdock loss  torch loss")
    gaps = []
    for step, batch in enumerate(batches(text, arguments.steps, arguments.length).to(device), 1):
        our_loss, their_loss = ours.step(batch, step), theirs.step(batch, step)
        gaps.append(abs(our_loss - their_loss))
        print(f"{step:4}  {our_loss:11.5f}  {their_loss:10.5f}")

    print(f"largest difference in loss: {max(gaps):.1e}")
    for title, times in (("clip and update", "optimizer_seconds"), ("whole step", "step_seconds")):
        # The first step also allocates the state and may build kernels.
        a, b = (statistics.median(getattr(run, times)[1:]) * 1e3 for run in (ours, theirs))
        print(f"{title}: opdock {a:.0f} ms, torch {b:.0f} ms ({b / a:.2f}x)")
    if not all(gap < TOLERANCE for gap in gaps):
        sys.exit(f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
