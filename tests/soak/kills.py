"""Kill builds at random points, and show that the next run neither hangs nor loads a bad kernel.

.venv/bin/python tests/soak/kills.py [KILLS]
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.building import program, write_kernel
from support.programs import Site


def soak(folder, kills):
    """Return how the runs after the kills got their kernels."""
    site, chance, origins = Site(folder), random.Random(0), Counter()
    code = textwrap.dedent(program(write_kernel(folder / "source", 0)))
    for value in (-2, -1):  # the second shows how long a whole run takes
        write_kernel(folder / "source", value)
        began = time.monotonic()
        site.run(code)
        whole = time.monotonic() - began
    for value in range(kills):
        write_kernel(folder / "source", value)
        command = [sys.executable, "-c", code]
        options = {
            "env": site.environment(),
            "stdout": subprocess.DEVNULL,
            "start_new_session": True,
        }
        with subprocess.Popen(command, **options) as victim:
            time.sleep(whole * chance.uniform(0.4, 1.05))  # starting up takes the first part
            # Half of the time its compiler lives on, beside the next run's.
            with contextlib.suppress(ProcessLookupError):
                chance.choice([os.kill, os.killpg])(victim.pid, signal.SIGKILL)
        if chance.random() < 0.2:
            site.opdock("cache", "clear")
        origin, loaded = site.run(code).stdout.split()
        assert int(loaded) == value
        origins[origin] += 1
    return origins


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        print(dict(soak(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100)))
