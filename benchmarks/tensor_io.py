"""Times opdock.io beside dd, and fio if it is installed, all with direct I/O on one file.

Run `python benchmarks/tensor_io.py --folder DIR`, with DIR on the disk to be measured. It exits
with status 1 if the data is wrong, or if an aligned tensor is copied or misses the target beside
the fastest peer.
"""

import argparse
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import opdock.io
from _shared import verdict

TARGET = 0.9
MIB = 1 << 20
ALIGNED, PLAIN = "opdock, aligned_empty", "opdock, torch.empty"


def run_peer(command: list[str]) -> "subprocess.CompletedProcess[str]":
    # Huge pages speed up direct I/O, and aligned_empty asks for them, so the peers get them too.
    environment = {**os.environ, "LC_ALL": "C", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment)


def dd(path: Path, size: int, writing: bool) -> float:
    """Seconds by dd's own clock, which leaves its start-up out."""
    ends = [f"if={path}", "of=/dev/null", "iflag=direct,count_bytes"]
    if writing:
        ends = ["if=/dev/zero", f"of={path}", "oflag=direct", "iflag=count_bytes", "conv=notrunc"]
    command = ["dd", *ends, "bs=16M", f"count={size}"]
    return float(re.findall(r"copied, (\S+) s", run_peer(command).stderr)[0])


def fio(path: Path, size: int, writing: bool) -> float:
    """Seconds by fio's own clock, with as many bytes in flight as opdock's defaults allow."""
    kind = "write" if writing else "read"
    command = ["fio", "--name=peer", f"--filename={path}", f"--size={size}", f"--rw={kind}"]
    command += ["--direct=1", "--ioengine=libaio", "--bs=4M", "--iodepth=8", "--output-format=json"]
    return size / float(json.loads(run_peer(command).stdout)["jobs"][0][kind]["bw_bytes"])


def ours(tensor: torch.Tensor, path: Path, size: int, writing: bool) -> float:
    start = time.perf_counter()
    (opdock.io.write if writing else opdock.io.read)(path, tensor).result()
    return time.perf_counter() - start


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(path: Path, size: int, rounds: int) -> bool:
    aligned = opdock.io.aligned_empty(size // 8, dtype=torch.int64)
    plain = torch.arange(size // 8)
    aligned.copy_(plain)
    before = peak_memory()
    opdock.io.write(path, aligned).result()
    opdock.io.read(path, aligned.zero_()).result()
    extra = peak_memory() - before
    if not torch.equal(aligned, plain):
        sys.exit("the tensor that was read is not the one that was written")
    print(f"\n{size // MIB} MiB; peak memory grew by {extra / MIB:.1f} MiB for the aligned tensor")

    peers = {name: peer for name, peer in (("dd", dd), ("fio", fio)) if shutil.which(name)}
    contenders: dict[str, Callable[[Path, int, bool], float]] = {
        **peers,
        ALIGNED: partial(ours, aligned),
        PLAIN: partial(ours, plain),
    }
    passed = extra < size / 10
    for task in ("read", "overwrite", "write a new file"):
        times: dict[str, list[float]] = {name: [] for name in contenders}
        names = list(contenders)
        for turn in range(rounds):  # in rotating order, so that drift falls on all alike
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                if task == "write a new file":
                    path.unlink()
                times[name].append(contenders[name](path, size, task != "read"))
        speeds = {name: size / statistics.median(seconds) for name, seconds in times.items()}
        best = max(speeds[name] for name in peers)
        for name, speed in speeds.items():
            print(f"  {task:<18}{name:<24}{speed / 1e9:6.2f} GB/s{speed / best:7.2f}x")
        passed &= speeds[ALIGNED] >= TARGET * best
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--mib", type=int, nargs="+", default=[64, 640], help="tensor sizes")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not (shutil.which("dd") or shutil.which("fio")):
        parser.error("there is no peer to compare with; install fio or GNU dd")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        paths = {mib: Path(folder, f"{mib}.bin") for mib in sorted(options.mib)}
        passed = [measure(path, mib * MIB, options.rounds) for mib, path in paths.items()]
    print(f"\ntarget of {TARGET:.0%} with no second copy: {verdict(all(passed))}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
