"""Times opdock's builds and loads beside torch.utils.cpp_extension.load, each in a new process.

Run `python benchmarks/extensions.py [cold] [warm] [edit]`. A time starts once torch is imported,
includes importing the builder, and ends when the op has given a right answer. It exits with status
1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from _shared import verdict
from opdock.cli import main as opdock_command

TWIN = """#include <torch/extension.h>
torch::Tensor axpy(torch::Tensor x, torch::Tensor y, double alpha) {
  auto out = torch::empty_like(x);
  const float *from = x.data_ptr<float>(), *plus = y.data_ptr<float>();
  float* to = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) to[i] = float(alpha) * from[i] + plus[i];
  return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("axpy", &axpy); }
"""
MEASURED = """
import time, torch
x, y = torch.ones(2, 100)
expected = 3 * x + y
began = time.perf_counter()
{imports}
imported = time.perf_counter()
result = ({call})(x, y, 3.0)
ended = time.perf_counter()
assert torch.equal(result, expected)
print(ended - began, ended - imported)
"""
TORCH, OURS, OP = "cpp_extension.load", "load_extension", "opdock.Op"
PROGRAMS = {
    TORCH: ("from torch.utils.cpp_extension import load", "load('twin', 'twin.cpp').axpy"),
    OURS: ("from opdock import load_extension", "load_extension('twin', 'twin.cpp').axpy"),
    OP: ("from axpy import op", "op"),
}


def run(folder: Path, rival: str, cache: str) -> tuple[float, float]:
    """Seconds with the builder's import, and without."""
    imports, call = PROGRAMS[rival]
    variables = {
        "OPDOCK_CACHE_DIR": str(folder / cache),
        "TORCH_EXTENSIONS_DIR": str(folder / cache),
        "OPDOCK_REQUIRE_NATIVE": "1",
        "CCACHE_DISABLE": "1",
        "PYTHONPATH": str(folder / "axpy"),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),  # ninja
    }
    command = [sys.executable, "-c", MEASURED.format(imports=imports, call=call)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    whole, call_alone = map(float, done.stdout.split()[-2:])
    return whole, call_alone


def judge(what: str, peer: list[float], ours: list[float], target: float | None) -> bool:
    ratio = statistics.median(first / second for first, second in zip(peer, ours, strict=True))
    is_met = target is None or ratio >= target
    times = " against ".join(f"{statistics.median(each) * 1e3:,.1f} ms" for each in (ours, peer))
    aim = f" (target {target:g}x: {verdict(is_met)})" if target else ""
    print(f"{what}: {times}, {ratio:.2f}x{aim}", flush=True)
    return is_met


def cold(folder: Path) -> bool:
    seconds: dict[str, list[float]] = {rival: [] for rival in PROGRAMS}
    for order in ([TORCH, OP, OURS], [OURS, OP, TORCH]):
        for rival in order:
            shutil.rmtree(folder / rival, ignore_errors=True)
            seconds[rival].append(run(folder, rival, rival)[0])
    small = judge("Cold, opdock.Op against its twin", seconds[TORCH], seconds[OP], 20)
    return judge("Cold, the same extension", seconds[TORCH], seconds[OURS], 1) and small


def padded(folder: Path, entries: int) -> str:
    """A copy of the cache, in which this very extension has so many recorded builds."""
    cache = folder / f"{entries} entries"
    shutil.rmtree(cache, ignore_errors=True)
    shutil.copytree(folder / OURS, cache, ignore=shutil.ignore_patterns("*.gch"))
    for place in cache.glob("*/*/twin"):
        for number in range(1, entries):
            (place / f"{number:032x}").mkdir()
            (place / f"{number:032x}" / f"{number:064x}.so").write_text("another build")
    return cache.name


def warm(folder: Path, rounds: int = 9) -> bool:
    for rival in (TORCH, OURS):
        run(folder, rival, rival)
    rivals = [(TORCH, TORCH), (OURS, padded(folder, 10)), (OURS, padded(folder, 1000))]
    results: dict[tuple[str, str], list[tuple[float, float]]] = {each: [] for each in rivals}
    for number in range(rounds):
        for each in rivals[number % 3 :] + rivals[: number % 3]:
            results[each].append(run(folder, *each))
    theirs, few, many = ([whole for whole, _ in results[each]] for each in rivals)
    calls = ([call for _, call in results[each]] for each in rivals)
    is_fast = judge("Warm", theirs, few, 10)
    judge("Warm, leaving out the builder's import", next(calls), next(calls), None)
    # Equal times differ by a few percent from one process to the next.
    return judge("Warm, 1000 entries against 10", few, many, 0.95) and is_fast


def edit(folder: Path) -> bool:
    """The first edit makes the precompiled header, and the second gains by it."""
    run(folder, OURS, OURS)
    seconds = []
    for number in (1, 2):
        (folder / "twin.cpp").write_text(f"{TWIN}int edit = {number};\n")
        seconds.append(run(folder, OURS, OURS)[0])
    theirs = run(folder, TORCH, "edited")[0]
    judge("After the first edit", [theirs], seconds[:1], None)
    return judge("After a later edit", [theirs], seconds[1:], None)


def main() -> int:
    parts = {"cold": cold, "warm": warm, "edit": edit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="cold, warm or edit; default: all")
    parser.add_argument("--folder", type=Path, help="keep the builds here, for a later part")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.folder or scratch).resolve()
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        if not (folder / "axpy").exists():
            opdock_command(["new", "op", "axpy"])
        twin = folder / "twin.cpp"
        if not twin.exists() or twin.read_text() != TWIN:  # ninja would see a newer file
            twin.write_text(TWIN)
        outcomes = [parts[name](folder) for name in arguments.parts or parts]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
