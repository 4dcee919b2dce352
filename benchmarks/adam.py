"""opdock's start-up, build, load and AdamW step, as ratios to DeepSpeed and torch in one run.

`make bench` installs the peers and runs this. Name parts to run only those:
start plugins build step.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from _shared import against, chosen_parts, over_floor, show, streamer

# Each program prints its result as JSON on its last line.
_MEASURED = """\
import json, sys, time
{setup}
began = time.perf_counter()
{work}
seconds = time.perf_counter() - began
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(json.dumps(dict(seconds=seconds, megabytes=int(peak) / 1024, torch="torch" in sys.modules)))
"""
_START = {
    "opdock": "import opdock; opdock.get_accelerator()",
    "deepspeed": "from deepspeed.accelerator import get_accelerator; get_accelerator()",
}
_OPS = {"opdock": "import opdock.ops", "deepspeed": "import deepspeed.ops.adam"}
_LOAD = {
    "opdock": "assert opdock.get_accelerator().load_op('adam').native",
    "deepspeed": "get_accelerator().create_op_builder('CPUAdamBuilder').load(verbose=False)",
}


def in_new_process(work: str, setup: str = "", **variables: str) -> dict[str, Any]:
    # DeepSpeed finds ninja only on PATH.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED.format(setup=setup, work=work)],
        env={**os.environ, "PATH": path, **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def start() -> None:
    from opdock.testing._timing import race

    programs = {name: functools.partial(in_new_process, work) for name, work in _START.items()}
    timings = race(programs, rounds=7)
    ours, theirs = programs["opdock"](), programs["deepspeed"]()
    show(
        "New process to get_accelerator()",
        {name: timings.seconds(name) for name in programs},
        f"{against(timings.ratio('deepspeed', to='opdock'), 10)}; {ours['megabytes']:.0f} MB "
        f"against {theirs['megabytes']:.0f} MB; imports torch: {ours['torch']}",
    )


def plugins() -> None:
    """Start-up with more plugins installed, each of which finds a device."""
    from opdock.testing._timing import race

    with tempfile.TemporaryDirectory() as folder:
        programs = {}
        for count in (0, 10, 30):
            site = Path(folder, str(count))
            for name in (f"extra{index}" for index in range(count)):
                info = site / f"{name}-1.dist-info"
                info.mkdir(parents=True)
                (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
                (info / "entry_points.txt").write_text(f"[opdock]\n{name} = opdock_cpu\n")
            start = functools.partial(in_new_process, _START["opdock"], PYTHONPATH=str(site))
            programs[f"{count} more"] = start
        timings = race(programs, rounds=15)
    seconds = {name: timings.seconds(name) for name in programs}
    none, ten, thirty = seconds.values()
    each = f"{(ten - none) * 100:.1f} ms for each of the first 10, and {(thirty - ten) * 50:.1f}"
    show("Start-up with more plugins", seconds, f"{each} for each of the next 20")


def build() -> None:
    def load(name: str, cache: str, imports: str = "") -> float:
        setup = f"import torch; {_START[name]}; {imports}"
        result = in_new_process(
            _LOAD[name], setup, OPDOCK_CACHE_DIR=cache, TORCH_EXTENSIONS_DIR=cache
        )
        return float(result["seconds"])

    with tempfile.TemporaryDirectory() as cache:
        cold = {name: load(name, cache) for name in _LOAD}
        # A build of one second feels the machine's noise, which one of forty averages out.
        again = [load("opdock", f"{cache}/again/{index}") for index in range(4)]
        cold["opdock"] = statistics.median([cold["opdock"], *again])
        show("Cold build of Adam", cold, against(cold["deepspeed"] / cold["opdock"], 20))
        for backend, target in (("cuda", "9.0"), ("rocm", "gfx942")):
            words = ["build", "adam", "--backend", backend, "--arch", target]
            work = f"import opdock.cli; assert opdock.cli.main({words}) == 0"
            seconds = in_new_process(work, OPDOCK_CACHE_DIR=cache)["seconds"]
            times = {"opdock": seconds, "deepspeed's CPU build": cold["deepspeed"]}
            show(f"opdock {' '.join(words)}", times, against(cold["deepspeed"] / seconds, 10))
        for title, imports in (("Warm load, ops imported", _OPS), ("Warm load and import", {})):
            rounds = [
                {name: load(name, cache, imports.get(name, "")) for name in _LOAD} for _ in range(5)
            ]
            warm = {name: statistics.median(each[name] for each in rounds) for name in _LOAD}
            show(title, warm, against(warm["deepspeed"] / warm["opdock"], 100))


def step() -> None:
    import torch

    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    from opdock.ops._examples import parameters
    from opdock.testing._cases import cases
    from opdock.testing._timing import race

    cpu, large = torch.device("cpu"), 64 << 20
    fp32, bf16, _, many, clipped = cases("adam", cpu, large)
    for case, target, sizes in (
        (fp32, 1.05, [large]),
        (many, 2.5, [4096] * 1000),
        (bf16, 1.4, None),
        (clipped, 1.5, None),
    ):
        case.check()
        ours, fused, *_ = case.prepare()
        peers = {"torch": fused}
        if sizes:
            params = parameters(sizes, torch.float32, cpu)
            peers["deepspeed"] = DeepSpeedCPUAdam(params, weight_decay=0.01).step
        floor = {"streaming": streamer("adam", large)} if case is fp32 else {}
        rivals = {"opdock": ours, **peers, **floor}
        timings = race(rivals, rounds=41)
        verdict = against(min(timings.ratio(peer, to="opdock") for peer in peers), target)
        if floor:
            verdict += f"; {over_floor(timings.ratio('opdock', to='streaming'), 0.08)}"
        show(f"Step, {case.title}", {name: timings.seconds(name) for name in rivals}, verdict)


def main() -> None:
    parts = {"start": start, "plugins": plugins, "build": build, "step": step}
    os.environ["CCACHE_DISABLE"] = "1"  # torch's builder uses ccache unasked, so nothing is cold
    for name in chosen_parts(parts):
        parts[name]()


if __name__ == "__main__":
    main()
