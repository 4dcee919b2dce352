"""A broken backend is skipped, with its cause, and never takes the others down."""

import json
import os
import signal
import sys

import pytest

from support.programs import Site, finish, good_plugin, is_running, wait_for

MISDEEDS = {
    "raises": ("raise RuntimeError('no licence')", "raised RuntimeError: no licence"),
    "exits": ("import sys; sys.exit(3)", "called exit(3)"),
    "hard_exits": ("import os; os._exit(0)", "exited with status 0"),
    "segfaults": ("import ctypes; ctypes.string_at(0)", "was killed by SIGSEGV"),
    "aborts": ("import os; os.abort()", "was killed by SIGABRT"),
    "hangs": ("import time; time.sleep(600)", "gave no answer within 5 s"),
}
HOOKS = ("detect", "capabilities", "kernels", "toolchains", "libraries")


def hook(name, body):
    return f"import opdock\n@opdock.hookimpl\ndef opdock_{name}():\n    {body}\n"


def detecting(result):
    return hook("detect", f"return {result}")


DEVICE = "opdock.Device(index=0, name='x')"
CASES = {
    **{
        f"import_{name}": ([code], f"importing test_import_{name} {cause}")
        for name, (code, cause) in MISDEEDS.items()
    },
    **{
        f"{where}_{name}": ([good_plugin(99), hook(where, code)], f"opdock_{where} {cause}")
        for where in HOOKS
        for name, (code, cause) in MISDEEDS.items()
        if name in ("raises", "segfaults") or where == "detect"
    },
    "prints": (["print('hello')", good_plugin(99)], "printed 'hello'"),
    "misspells": ([good_plugin(99), hook("capabilites", "pass")], "opdock_capabilites is not a"),
    "unmarked": (["def opdock_detect(): pass"], "not marked with @opdock.hookimpl"),
    "hookless": (["x = 1"], "no opdock_detect hook"),
    "bad_argument": ([hook("detect", "pass").replace("()", "(colour)")], "colour"),
    "syntax": (["def"], "SyntaxError"),
    "says_nothing": ([detecting("None")], "must be Detection or Unavailable or Broken, not None"),
    "says_yes": ([detecting("True")], "not True"),
    "no_devices": ([detecting("opdock.Detection(device_type='x', devices=[])")], "needs a device"),
    "bad_field": (
        [detecting(f"opdock.Detection(device_type='x', devices=[{DEVICE}], priority='high')")],
        "priority must be int, not 'high'",
    ),
    "bad_indices": (
        [detecting(f"opdock.Detection(device_type='x', devices=[{DEVICE}] * 2)")],
        "count from 0",
    ),
    "bad_claim": (
        [good_plugin(99), hook("capabilities", "return {'bf16': True}")],
        "['bf16'] must be Capability",
    ),
    "admits": ([detecting("opdock.Broken(reason='bad driver', fix='reboot')")], "bad driver"),
    "reenters": (["import opdock; opdock.get_accelerator()"], "from inside a probe"),
    "closes_files": (["import os; os.closerange(0, 1000)", good_plugin(99)], "exited with status"),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("faulty"))
    for name, (source, _) in CASES.items():
        site.install(name, *source)
    site.install("sound", good_plugin(100))
    return site.report(OPDOCK_PROBE_TIMEOUT=5)


@pytest.mark.parametrize("name", CASES)
def test_is_broken_with_its_cause(report, name):
    backend = report["backends"][name]
    assert backend["state"] == "broken"
    assert CASES[name][1] in backend["reason"]
    assert backend["fix"]


def test_the_rest_work(report):
    assert report["accelerator"] == "sound"
    assert report["backends"]["cpu"]["state"] == "ready"


def test_the_report_warns_of_a_backend_that_fails_only_after_detection(report):
    assert any("toolchains_raises passes detection" in each for each in report["problems"])


def test_a_crash_is_placed_in_the_plugin_source(report):
    assert "test_detect_segfaults.py" in report["backends"]["detect_segfaults"]["output"]


def test_a_fault_is_logged_once_and_absence_never(site):
    site.install("bad", "raise OSError('libvendor.so is missing')")
    site.install("absent", detecting("opdock.Unavailable(reason='no card')"))
    done = site.run("""
        import sys, opdock
        print(opdock.get_accelerator().name, len(opdock.backends()) > 3)
        print([name for name in sys.modules if name.startswith(("test_", "torch", "opdock_"))])
    """)
    assert done.stdout == "cpu True\n[]\n"
    assert done.stderr.count("libvendor.so is missing") == 1
    assert "no card" not in done.stderr


def test_noise_from_a_native_library_is_kept_out_of_the_way(site):
    noise = "import os\nfor _ in range(200): os.write(1, b'\\xff\\x1b[2J banner' * 1000)"
    site.install("noisy", noise, good_plugin(99))
    done = site.run("import opdock; print(opdock.get_accelerator().name)")
    assert (done.stdout, done.stderr) == ("noisy\n", "")
    text = site.opdock("report").stdout
    assert "banner" in text
    assert "\x1b" not in text


def test_a_plugin_that_kills_the_helper_costs_only_itself(site):
    site.install("killer", "import os, signal; os.killpg(0, signal.SIGKILL)")
    site.install("slow", "import time; time.sleep(0.3)", good_plugin(99))
    report = site.report()
    assert report["accelerator"] == "slow"
    assert "took down" in report["backends"]["killer"]["reason"]


def test_a_child_that_a_plugin_leaves_behind_neither_blocks_nor_survives(site, tmp_path):
    leave = f"""
        import os, time
        if pid := os.fork():
            open({str(tmp_path / "pid")!r}, "w").write(str(pid))
        else:
            time.sleep(600)
    """
    site.install("forks", leave, good_plugin(99))
    assert site.run("import opdock; print(opdock.get_accelerator().name)").stdout == "forks\n"
    wait_for(lambda: not is_running((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_probe_ends_with_the_program(site, tmp_path, how):
    note = tmp_path / "pid"
    site.install(
        "hangs",
        f"import os; print(os.getpid(), file=open({str(note)!r}, 'w'), flush=True)",
        MISDEEDS["hangs"][0],
    )
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    program = site.start(f"{restore}; import opdock; opdock.backends()")
    probe = int(wait_for(lambda: note.exists() and note.read_text()))
    os.kill(program.pid, how)
    finish(program, -how)
    wait_for(lambda: not is_running(probe))


def test_a_long_wait_says_what_it_waits_for(site):
    site.install("sleepy", "import time; time.sleep(3)", good_plugin(99))
    done = site.run("""
        import opdock.registry._isolation as isolation, opdock
        isolation._SAY_WAITING_AFTER = 1.5
        assert opdock.get_accelerator().name == "sleepy"
    """)
    assert "still waiting for the probe of" in done.stderr
    assert "sleepy" in done.stderr


HOSTS = {
    "ignores SIGCHLD": "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "has closed its streams": "import os; os.close(0); os.close(2)",
    "has no fork": "import os; del os.fork",
    "has lost its folder": "import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "has a socket timeout": "import socket; socket.setdefaulttimeout(0)",
}


@pytest.mark.parametrize("host", HOSTS)
def test_isolation_holds_in_a_program_that(site, tmp_path, host):
    if host == "has lost its folder" and sys.version_info[:3] == (3, 13, 0):
        pytest.skip("that release of Python cannot import socket there")
    site.install("crashes", MISDEEDS["segfaults"][0])
    show = "print(json.dumps({b.name: [b.state, b.reason] for b in opdock.backends()}))"
    done = site.run(f"import json, opdock; {HOSTS[host]}; {show}", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert found["cpu"][0] == "ready"
    assert "SIGSEGV" in found["crashes"][1]


@pytest.mark.parametrize("executable", ["", "/nonexistent/python", "/bin/false"])
def test_where_nothing_can_be_spawned_it_probes_in_process(site, executable):
    site.install("exits", MISDEEDS["exits"][0])
    done = site.run(f"""
        import sys, opdock
        sys.executable = {executable!r}
        print(opdock.get_accelerator().name, "opdock_cpu" in sys.modules)
    """)
    assert done.stdout == "cpu True\n"
    assert "called exit(3)" in done.stderr


def test_the_working_folder_cannot_shadow_the_helpers_imports(site, tmp_path):
    (tmp_path / "resource.py").write_text("raise SystemExit('shadowed')")
    code = "import sys, opdock; print(opdock.get_accelerator().name, 'opdock_cpu' in sys.modules)"
    assert site.run(code, cwd=tmp_path).stdout == "cpu False\n"
