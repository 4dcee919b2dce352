"""`make test-gpu`: runs every part whatever fails, and ends with one summary."""

import re
import subprocess
import sys
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
HAS_A_GPU = "import opdock, sys; sys.exit(opdock.get_accelerator().device_type != 'cuda')"


def parts():
    """Names, arguments for Python, and seconds. The limits keep a hang from hiding the rest."""
    # Other files may import what this machine lacks.
    tests = sorted(TESTS.rglob("test_*.py"))
    files = [each for each in tests if re.search(r"mark\.gpu|\b(GPUS|DEVICES)\b", each.read_text())]
    pytest = ["-m", "pytest", "-m", "gpu", "--continue-on-collection-errors", *files]
    return [
        ("report", ["-m", "opdock", "report"], 30),
        ("tests", pytest, 180),
        ("check", ["-m", "opdock", "check"], 70),
        ("bench", ["-m", "opdock", "bench"], 90),
        ("peers", [TESTS.parent / "benchmarks/peers.py"], 110),
    ]


def outcome(arguments, seconds):
    try:
        status = subprocess.run([sys.executable, *arguments], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"FAILED: still running after {seconds} s"
    return f"FAILED with status {status}" if status else "passed"


def run(parts):
    summary = []
    for name, arguments, seconds in parts:
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        verdict = outcome(arguments, seconds)
        summary.append(f"{name:8}{time.monotonic() - began:4.0f} s  {verdict}")
    print("\n== summary", *summary, sep="\n")
    return int(not all(line.endswith("passed") for line in summary))


if __name__ == "__main__":
    if outcome(["-c", HAS_A_GPU], 120) != "passed":
        run(parts()[:1])
        sys.exit("make test-gpu: opdock finds no GPU; the report above says why")
    sys.exit(run(parts()))
