"""AdamW with 8-bit state, beside our fp32 step and bitsandbytes: speed, size, accuracy, training.

Name parts to run only those: speed accuracy tuning. The first two need bitsandbytes, which
`make rivals` puts in .tools/peers.
"""

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch

import opdock
from _shared import chosen_parts, show, verdict
from opdock.ops._examples import name_of, parameters
from opdock.testing._timing import race

CPU = torch.device("cpu")
ELEMENTS = 16 << 20

Maker = Callable[..., torch.optim.Optimizer]
OURS: dict[str, Maker] = {
    "fp32": partial(opdock.optim.AdamW, state_bits=32),
    "8 bits": partial(opdock.optim.AdamW, state_bits=8),
}


def rivals() -> dict[str, Maker]:
    import bitsandbytes

    return OURS | {"bitsandbytes": bitsandbytes.optim.AdamW8bit}


def at_most(figure: float, target: float, unit: str) -> str:
    result = verdict(figure <= target)
    return f"{figure:.2f}{unit} (target at most {target:g}: {result})"


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    held = (each for state in optimizer.state.values() for each in state.values())
    return sum(each.nbytes for each in held if isinstance(each, torch.Tensor))


def speed() -> None:
    for dtype, makers in ((torch.float32, rivals()), (torch.bfloat16, OURS)):
        made = {name: make(parameters([ELEMENTS], dtype, CPU)) for name, make in makers.items()}
        timings = race({name: made[name].step for name in OURS}, rounds=21)
        seconds = {name: timings.seconds(name) for name in OURS}
        for name in made.keys() - OURS.keys():
            seconds[name] = race({name: made[name].step}, rounds=3).seconds(name)
        result = at_most(timings.ratio("8 bits", to="fp32"), 1.5, " times the fp32 step")
        result += "; " + at_most(state_bytes(made["8 bits"]) / ELEMENTS, 2.2, " bytes an element")
        show(f"AdamW, {ELEMENTS:,} {name_of(dtype)}", seconds, result)


def accuracy() -> None:
    """Each element's gradients are normal, with a size of its own that is log-uniform."""
    elements = 1 << 16
    for spread, steps in ((1, 200), (1000, 200), (1000, 2000)):
        generator = torch.Generator().manual_seed(0)
        sizes = spread ** -torch.rand(elements, generator=generator)
        weights = {name: torch.nn.Parameter(torch.zeros(elements)) for name in rivals()}
        made = [make([weights[name]], lr=1e-3, weight_decay=0) for name, make in rivals().items()]
        for _ in range(steps):
            grad = sizes * torch.randn(elements, generator=generator)
            for weight, optimizer in zip(weights.values(), made, strict=True):
                weight.grad = grad.clone()
                optimizer.step()
        exact = weights.pop("fp32").detach()
        away = {name: (x.detach() - exact).norm() / exact.norm() for name, x in weights.items()}
        result = verdict(away["8 bits"] < away["bitsandbytes"])
        print(f"Distance from fp32's weights after {steps} steps, gradients {spread}x apart")
        print("    " + ", ".join(f"{name} {each:.1%}" for name, each in away.items()))
        print(f"    (target nearer than bitsandbytes: {result})", flush=True)


def tuning() -> None:
    """distilgpt2 on Python's language reference, with the same batches and the same dropout."""
    import transformers

    source, steps, batch, length = "distilbert/distilgpt2", 100, 2, 48
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(source).encode(text))
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, batches = rows[-16:], rows[: steps * batch].split(batch)

    @torch.no_grad()
    def held_out_loss(model: torch.nn.Module) -> float:
        return float(model.eval()(held_out, labels=held_out).loss)

    print(f"distilgpt2, {steps} steps of {batch} x {length} tokens")
    for name, make in OURS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        optimizer = make(model.parameters(), lr=5e-5, max_grad_norm=1.0)
        before, losses = held_out_loss(model), []
        torch.manual_seed(0)
        model.train()
        for inputs in batches:
            optimizer.zero_grad()
            loss = model(inputs, labels=inputs).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(
            f"    {name}: last loss {losses[-1]:.5f}, held-out loss {before:.5f} to "
            f"{held_out_loss(model):.5f}, state {state_bytes(optimizer) / 2**20:.0f} MiB",
            flush=True,
        )


def main() -> None:
    parts = {"speed": speed, "accuracy": accuracy, "tuning": tuning}
    for name in chosen_parts(parts):
        parts[name]()


if __name__ == "__main__":
    main()
