"""Processes and threads detect, build, load, step and prune together, with kills, a disk that
fills, and faulty plugins. Nothing may hang, leak, give a wrong result or be left running.

unshare --map-root-user --mount .venv/bin/python tests/soak/everything.py [SECONDS]
"""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from opdock.registry._op_names import BUILT_IN
from support.building import write_kernel
from support.programs import Site, finish, wait_for

PROCESSES, VERSIONS = 4, 6
FAULTS = {
    "crashes": "import os; os.abort()",
    "exits": "raise SystemExit(0)",
    "hangs": "import time; time.sleep(3600)",
    "strays": "import subprocess; subprocess.Popen(['sleep', '3600']); 1 / 0",
}
WORKER = """
import os, sys, threading
from concurrent.futures import ThreadPoolExecutor
sys.path.append({tests!r})
import torch, opdock
from opdock.testing._cases import cases
from support.building import obtain, value_of

def work(version):
    assert opdock.get_accelerator().name == "cpu"
    artifact = obtain({sources!r} + f"/{{version}}/kernel.cpp")
    try:
        assert value_of(artifact) == version
    except OSError:  # loading an op asks again in this case, and only in this one
        assert not artifact.path.exists()
    param = torch.ones(100_000)
    param.grad = torch.ones(100_000)
    opdock.optim.Lion([param], lr=0.25).step()
    assert param.eq(0.75).all()
    return artifact.origin

def one_op():
    for case in cases({op!r}, torch.device("cpu"), 1):
        case.check()
    return {op!r}

def round_of_work():
    with ThreadPoolExecutor(3) as pool:
        origins = pool.map(work, {versions})
        print(one_op(), *origins)
    return len(os.listdir("/proc/self/fd")), threading.active_count()

assert round_of_work() == round_of_work(), "descriptors or threads leak"
"""


def running_with(marker):
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [environment.parent.name] * (marker.encode() in environment.read_bytes())
    return found


def run_workers(site, sources, seed, stop_at):
    chance, seen = random.Random(seed), Counter()
    ops = itertools.cycle(BUILT_IN[seed::PROCESSES])
    while time.monotonic() < stop_at:
        versions = chance.choices(range(VERSIONS), k=4)
        code = WORKER.format(
            tests=sys.path[0], sources=str(sources), versions=versions, op=next(ops)
        )
        worker = site.start(code, OPDOCK_DISABLE="" if chance.random() < 0.1 else "hangs")
        if chance.random() < 0.3:
            time.sleep(chance.uniform(1, 20))
            worker.kill()
        if worker.wait(timeout=240) == -signal.SIGKILL:
            worker.communicate(timeout=60)
            seen["killed"] += 1
        else:
            seen.update(finish(worker).stdout.split())
    return seen


def disturb(site, stop_at):
    chance, seen, filler = random.Random(-1), Counter(), site.cache / "filler"
    while time.monotonic() < stop_at:
        action = chance.choice(["clear", "prune", "fill"])
        if action == "fill":
            with contextlib.suppress(OSError):
                filler.write_bytes(bytes(32 << 20))
        else:
            site.opdock("cache", action, *["--max-size=40K"] * (action == "prune"))
        time.sleep(chance.uniform(0, 4))
        filler.unlink(missing_ok=True)
        seen[action] += 1
    return seen


def soak(folder, seconds):
    site, marker = Site(folder), uuid.uuid4().hex
    for name, source in FAULTS.items():
        site.install(name, source)
    for version in range(VERSIONS):
        write_kernel(folder / "sources" / str(version), version)
    (folder / "temp").mkdir()
    site.variables |= {"SOAK": marker, "TMPDIR": folder / "temp", "OPDOCK_PROBE_TIMEOUT": 15}
    site.variables["OPDOCK_REQUIRE_NATIVE"] = 1
    site.cache.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", site.cache], check=True)
    stop_at = time.monotonic() + seconds
    try:
        with ThreadPoolExecutor(PROCESSES + 1) as pool:
            jobs = [
                pool.submit(run_workers, site, folder / "sources", n, stop_at)
                for n in range(PROCESSES)
            ]
            jobs.append(pool.submit(disturb, site, stop_at))
            seen = sum((job.result() for job in jobs), Counter())
        wait_for(lambda: not running_with(marker))
    finally:
        subprocess.run(["umount", "--lazy", site.cache], check=True)
    assert seen["built"], "nothing was built, so nothing was shown"
    assert seen.keys() >= set(BUILT_IN), "it ended before each op had been checked"
    left = [name for name in os.listdir(folder / "temp") if name.startswith("opdock")]
    assert seen["killed"] or not left, "only a killed process may leave a private folder"
    return seen


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(dict(soak(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 420)))
