"""Times a whole Llama step and the blocks beside eager torch, torch.compile and Liger Kernel.

It runs on the current accelerator, in bf16, and downloads nothing. Liger needs a GPU. A peer that
is missing or that fails is named, and left out.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

import opdock
from _shared import compare
from opdock._text import describe_exception
from opdock.ops._definition import definition
from opdock.ops._examples import Form
from opdock.testing._cases import Call
from opdock.testing._timing import stopwatch

DTYPE = torch.bfloat16
BLOCKS = (
    "rms_norm",
    "swiglu",
    "layer_norm",
    "rotary_embedding",
    "bias_gelu",
    "scaled_masked_softmax",
)
# Each takes Liger's functional module, and then the arguments of the op's first form.
LIGER: dict[str, Callable[..., Any]] = {
    "rms_norm": lambda liger, x, weight: liger.liger_rms_norm(x, weight, 1e-6, in_place=False),
    "layer_norm": lambda liger, x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-5),
    "swiglu": lambda liger, gate, up: liger.liger_swiglu(gate, up),
}

Run = Callable[[], object]


def compare_with_peers(
    title: str, ours: Run, peers: dict[str, Callable[[], Run]], rounds: int
) -> None:
    rivals, notes = {"opdock": ours}, []
    for name, prepare in peers.items():
        try:
            run = prepare()
            run()
            rivals[name] = run
        except Exception as error:
            notes.append(f"{name} did not run: {describe_exception(error).splitlines()[0]}")
    compare(title, rivals, rounds, stopwatch(opdock.get_accelerator()))
    for note in notes:
        print(f"    {note}")


def block(op: str, rows: int, width: int, device: torch.device, rounds: int) -> None:
    form = definition(op).examples[0]
    assert isinstance(form, Form)
    call = Call(form, rows, width, DTYPE, device)

    def liger() -> Run:
        functions = import_module("liger_kernel.transformers.functional")
        # On inputs of its own, since it writes some gradients over them.
        return partial(Call(form, rows, width, DTYPE, device).both, partial(LIGER[op], functions))

    peers: dict[str, Callable[[], Run]] = {
        "torch": lambda: partial(call.both, form.torch),
        "compiled": lambda: partial(call.both, torch.compile(form.torch, dynamic=False)),
        **({"liger": liger} if op in LIGER else {}),
    }
    compare_with_peers(
        f"{op}, {rows} x {width}, both passes", partial(call.both, form.ours), peers, rounds
    )


def whole_step(tokens: int, width: int, device: torch.device, rounds: int) -> None:
    try:
        import transformers
    except ImportError:
        print("The whole step needs transformers, which is not installed.")
        return
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "vocab_size": 16 * width}
    settings: dict[str, Any] = sizes | {"num_hidden_layers": 2, "num_attention_heads": width // 128}
    with device:
        config = transformers.LlamaConfig(**settings)
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).train()
        batch = torch.randint(config.vocab_size, (4, tokens // 4))

    def step(model: Any) -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        model.zero_grad()

    def liger() -> Run:
        model = copy.deepcopy(plain)
        import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
        return partial(step, model)

    ours = partial(step, opdock.optimize(copy.deepcopy(plain)))
    title = f"a Llama of 2 layers of {width}, {tokens} tokens, both passes"
    peers: dict[str, Callable[[], Run]] = {
        "torch": lambda: partial(step, plain),
        "compiled": lambda: partial(step, torch.compile(plain, dynamic=False)),
    }
    compare_with_peers(title, ours, peers, rounds)
    # Last, since it also patches the model's module.
    compare_with_peers(title, ours, {"liger": liger}, rounds)


def main() -> None:
    accelerator = opdock.get_accelerator()
    device = accelerator.torch_device()
    rows, width = (512, 512) if device.type == "cpu" else (8192, 4096)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=rows, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=width, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    arguments = parser.parse_args()
    print(f"{accelerator}, torch {torch.__version__}")
    sizes = arguments.rows, arguments.width, device, arguments.rounds
    whole_step(*sizes)
    for op in BLOCKS:
        block(op, *sizes)


if __name__ == "__main__":
    main()
