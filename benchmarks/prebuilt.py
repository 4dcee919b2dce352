"""A platform wheel's kernels: the first step beside torch's, and each op beside gcc's build.

`make bench` runs this. `start` runs only the first part, and ops' names only their kernels.
"""

import ctypes
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _shared import chosen_parts, show, verdict
from adam import in_new_process
from opdock import build, registry
from opdock.build import _platforms
from opdock.registry._op_names import BUILT_IN

_SETUP = "import torch; p = torch.ones(1 << 16); p.grad = torch.ones(1 << 16)"
_FIRST_STEP = {
    "opdock": "import opdock; opdock.optim.AdamW([p]).step()",
    "torch": "torch.optim.AdamW([p], fused=True).step()",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ELEMENTS = 1 << 24  # enough that the kernels, and not Python, take most of the time


def start() -> None:
    with tempfile.TemporaryDirectory() as folder:
        words = ["--platform", _platforms.current(), "--wheel", "--out", folder, *BUILT_IN]
        command = [sys.executable, "-m", "opdock", "build", *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        zipfile.ZipFile(next(Path(folder).glob("*.whl"))).extractall(folder)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        # With no cache and a compiler that cannot run, only the wheel can give a kernel.
        variables = {"PYTHONPATH": path, "CXX": "none", "OPDOCK_CACHE_DIR": f"{folder}/cache"}
        first_step("A new process, from torch's import", _SETUP, variables)
        # torch's optimizers import this, and ours do not. A program may have it already.
        first_step("With torch._dynamo imported", f"{_SETUP}; import torch._dynamo", variables)


def first_step(title: str, setup: str, variables: dict[str, str]) -> None:
    rounds = [
        {name: in_new_process(work, setup, **variables) for name, work in _FIRST_STEP.items()}
        for _ in range(5)
    ]
    seconds = {n: statistics.median(each[n]["seconds"] for each in rounds) for n in _FIRST_STEP}
    extra = seconds["opdock"] - seconds["torch"]
    result = f"{extra * 1e3:+.0f} ms (target +100 ms: {verdict(extra <= 0.1)})"
    show(f"{title}, to the end of its first AdamW step", seconds, result)


def kernels(name: str) -> list[float]:
    """For each of the op's cases, the prebuilt kernel's time over that of gcc's."""
    import torch

    import opdock
    from opdock.ops._libraries import HostLibrary
    from opdock.ops._loading import bound
    from opdock.testing._cases import cases
    from opdock.testing._timing import race

    cpu, loaded = registry.backend("cpu"), opdock.ops.load(name)
    sources, level = cpu.kernels[name], opdock.get_accelerator("cpu").devices[0].arch
    assert sources is not None
    targets = {"prebuilt": f"{_platforms.current()}/{level}", "gcc": level}
    paths = {n: build.Request(cpu, name, sources, t).obtain().path for n, t in targets.items()}
    rivals = {n: bound(loaded._op, HostLibrary(path), "cpu") for n, path in paths.items()}

    def run_with(kernel: Any, work: Callable[[], object]) -> None:
        loaded.kernel = kernel
        work()

    ratios = []
    for case in cases(name, torch.device("cpu"), _ELEMENTS):
        run_with(rivals["prebuilt"], case.check)
        work = case.prepare().ours
        timings = race({n: functools.partial(run_with, k, work) for n, k in rivals.items()}, 41)
        ratios.append(timings.ratio("prebuilt", to="gcc"))
        seconds = {n: timings.seconds(n) for n in rivals}
        show(f"{name}, {case.title}", seconds, _over_gcc(ratios[-1]))
    return ratios


def _over_gcc(ratio: float) -> str:
    return f"{ratio - 1:+.1%} (target +5%: {verdict(ratio <= 1.05)})"


def main() -> None:
    parts = chosen_parts(["start", *BUILT_IN])
    if "start" in parts:
        start()
    os.environ["CXX"] = "g++"
    # By default malloc gives results' pages back at random, and refaulting them hides the kernels.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    if ratios := [ratio for name in parts if name != "start" for ratio in kernels(name)]:
        mean = statistics.geometric_mean(ratios)
        print(
            f"{len(ratios)} cases: geometric mean {mean - 1:+.1%}; worst {_over_gcc(max(ratios))}"
        )


if __name__ == "__main__":
    main()
