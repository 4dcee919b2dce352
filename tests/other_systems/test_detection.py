import json
import os
import platform
import sys

import psutil
import pytest

from support.programs import good_plugin, is_running, wait_for

ON_WINDOWS = sys.platform == "win32"
# Not ctypes.string_at(0), which only raises on Windows.
CRASH = "import faulthandler; faulthandler._read_null()"
CRASHED = "an access violation (0xC0000005)" if ON_WINDOWS else "was killed by SIGSEGV"
HANG = """
    import os, pathlib, subprocess, sys, time
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")
    time.sleep(600)
"""


def hung_processes(site):
    file = site.folder / "pids"
    return list(map(int, wait_for(lambda: file.exists() and file.read_text()).split()))


def test_the_cpu_is_found_beside_plugins_that_crash_and_exit(site):
    site.install("crashes", "print('last words')", CRASH)
    site.install("exits", "import os; os._exit(7)")
    done = site.run("""
        import dataclasses, json, sys, opdock
        chosen = opdock.get_accelerator()
        faults = {each.name: [each.reason, each.output] for each in opdock.backends()}
        print(json.dumps([chosen.name, dataclasses.asdict(chosen.devices[0]), faults]))
        assert not {"torch", "opdock_cpu", "test_crashes"} & set(sys.modules)
    """)
    name, device, faults = json.loads(done.stdout)
    assert CRASHED in faults["crashes"][0]
    assert "last words" in faults["crashes"][1]
    assert "exited with status 7" in faults["exits"][0]
    assert name == "cpu"
    assert 1 << 28 < device["total_memory"] <= psutil.virtual_memory().total
    assert 1 <= device["cores"] <= os.cpu_count()
    assert ("neon" if platform.machine() in ("aarch64", "arm64") else "avx2") in device["targets"]


def test_a_probe_that_hangs_is_ended_with_all_that_it_started(site):
    site.install("hangs", HANG)
    code = "import opdock.registry, time; print(opdock.registry.backend('hangs').reason); "
    with site.start(
        code + "time.sleep(600)", OPDOCK_PROBE_TIMEOUT=8, PYTHONUNBUFFERED=1
    ) as program:
        try:
            assert "gave no answer within 8 s" in program.stdout.readline()
            wait_for(lambda: not any(map(is_running, hung_processes(site))))
        finally:
            program.kill()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS cannot tie a child to its parent")
def test_a_killed_program_leaves_no_probe_running(site):
    site.install("hangs", HANG)
    with site.start("import opdock.registry; opdock.registry.backend('hangs')") as program:
        try:
            pids = hung_processes(site)
            assert all(map(is_running, pids))
        finally:
            program.kill()
    wait_for(lambda: not any(map(is_running, pids)), seconds=30)


def test_a_hook_that_would_crash_the_program_crashes_its_rehearsal(site):
    hook = f"@opdock.hookimpl\ndef opdock_gpu_driver():\n    {CRASH}"
    site.install("npu", good_plugin(), hook)
    done = site.run("""
        from opdock import BackendUnavailableError, registry
        try:
            registry.ask("npu", "opdock_gpu_driver", isolated=False)
        except BackendUnavailableError as error:
            print(error.found)
    """)
    assert "in a rehearsal" in done.stdout
    assert CRASHED in done.stdout
