"""Adagrad, Lion and Lamb beside torch and plain streaming; AdamW with FSDP2 or changing gradients.

Name parts to run only those: adagrad lion lamb fsdp2 varying.
"""

import functools
import random
import time
from collections.abc import Callable

import torch
from torch.distributed.fsdp import fully_shard

import opdock.distributed
from _shared import against, chosen_parts, over_floor, show, streamer
from opdock.testing._cases import cases
from opdock.testing._timing import Timings, race

CPU = torch.device("cpu")
USUAL = 8 << 20


def optimizer(name: str, traffic: str) -> None:
    for elements in (USUAL, 10 * USUAL):
        case = next(cases(name, CPU, elements))
        case.check()
        ours, theirs, *_ = case.prepare()
        beside_torch = race({"opdock": ours, "torch": theirs}, rounds=3)
        timings = race({"opdock": ours, "streaming": streamer(traffic, elements)}, rounds=21)
        seconds = {each: timings.seconds(each) for each in ("opdock", "streaming")}
        verdict = over_floor(timings.ratio("opdock", to="streaming"), 0.15)
        verdict += f"; {beside_torch.ratio('torch', to='opdock'):.2f}x torch"
        show(f"{name}, {case.title}", seconds, verdict)
    *_, many = cases(name, CPU, 64 << 20)
    ours, theirs, *_ = many.prepare()
    timings = race({"opdock": ours, "torch": theirs}, rounds=21)
    seconds = {each: timings.seconds(each) for each in ("opdock", "torch")}
    show(f"{name}, {many.title}", seconds, against(timings.ratio("torch", to="opdock"), 2))


def fsdp2() -> None:
    """One rank's step, which involves no other rank unless it clips."""
    opdock.distributed.init()
    for layers, width in ((100, 64), (48, 1024)):
        steps = {}
        fused = functools.partial(torch.optim.AdamW, fused=True)
        for name, kind in (("opdock", opdock.optim.AdamW), ("torch", fused)):
            model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
            fully_shard(model)
            model(torch.ones(1, width)).square().sum().backward()
            for param in model.parameters():
                assert param.grad is not None
                param.grad.fill_(0.5)  # a deep, plain stack leaves slow subnormal numbers
            steps[name] = kind(model.parameters()).step
        timings = race(steps, rounds=21)
        seconds = {name: timings.seconds(name) for name in steps}
        verdict = against(timings.ratio("torch", to="opdock"), 1)
        show(f"AdamW under FSDP2, {layers} layers of width {width}", seconds, verdict)
    torch.distributed.destroy_process_group()


def varying() -> None:
    """Steps whose set of gradients changes, as in a mixture of experts, beside a steady step."""
    count, choose, threads = 500, random.Random(0), torch.get_num_threads()
    sizes = {"steady": count, "one absent": count - 1, "a random half": count // 2}
    torch.set_num_threads(1)
    for elements in (4096, 16):
        params = [torch.ones(elements) for _ in range(count)]
        grads = [torch.ones(elements) for _ in range(count)]
        optimizers = {name: opdock.optim.AdamW(params) for name in sizes}
        seconds: dict[str, list[float]] = {name: [] for name in sizes}
        for _ in range(201):
            for name in choose.sample(list(sizes), len(sizes)):
                optimizers[name].zero_grad()
                for index in choose.sample(range(count), sizes[name]):
                    params[index].grad = grads[index]
                began = time.process_time()  # not `race`, which would time the lines above
                optimizers[name].step()
                seconds[name].append(time.process_time() - began)
        timings = Timings(seconds)
        ratios = (f"{name}: {timings.ratio(name, to='steady'):.2f}x" for name in list(sizes)[1:])
        medians = {name: timings.seconds(name) for name in sizes}
        show(f"AdamW, {count} tensors of {elements}, one thread", medians, ", ".join(ratios))
    torch.set_num_threads(threads)


def main() -> None:
    traffic = {"adagrad": "one_state", "lion": "one_state", "lamb": "lamb"}
    parts: dict[str, Callable[[], None]]
    parts = {name: functools.partial(optimizer, name, each) for name, each in traffic.items()}
    parts |= {"fsdp2": fsdp2, "varying": varying}
    for name in chosen_parts(parts):
        parts[name]()


if __name__ == "__main__":
    main()
