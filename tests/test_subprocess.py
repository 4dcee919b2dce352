"""A child leaves the program's state alone, and nothing of it stays behind."""

import os
import sys
import time

import pytest

from opdock import _subprocess
from support.programs import finish, good_plugin, is_running, script, wait_for


def start_interpreter():
    child = _subprocess.python("time")
    child.call(time.sleep, 600)
    return child


@pytest.mark.parametrize(
    "start",
    [
        lambda: _subprocess.fork(time.sleep, 600),
        lambda: _subprocess.tool(["sleep", "600"], os.environ),
        start_interpreter,
    ],
    ids=["fork", "tool", "interpreter"],
)
def test_one_that_hangs_leaves_no_process_zombie_or_descriptor(start):
    def state():
        with open(f"/proc/self/task/{os.getpid()}/children") as children:
            return children.read(), os.listdir("/proc/self/fd")

    before = state()
    with start() as child:
        assert not child.wait(0.2)
        assert state()[0] != before[0]
    assert child.failure(0.2) == "gave no answer within 0.2 s"
    assert state() == before


def test_a_failed_start_leaks_no_descriptor():
    before = os.listdir("/proc/self/fd")
    with pytest.raises(FileNotFoundError):
        _subprocess.tool(["/nonexistent"], {})
    assert os.listdir("/proc/self/fd") == before


def test_killing_the_program_ends_its_children_and_all_that_they_started(site, tmp_path):
    note = tmp_path / "pid"
    tool = script(tmp_path / "tool", f"sleep 600 & echo $! > '{note}'; wait")
    program = site.start(f"""
        from opdock import _subprocess
        def run_tool():
            child = _subprocess.tool([{str(tool)!r}], {{}})
            open({str(tmp_path / "started")!r}, "w").close()
            child.wait(600)
        _subprocess.fork(run_tool).wait(600)
    """)
    stray = int(wait_for(lambda: note.exists() and note.read_text()))
    wait_for((tmp_path / "started").exists)
    program.kill()
    finish(program, -9)
    wait_for(lambda: not is_running(stray))


def test_what_a_fork_started_ends_even_if_the_program_is_killed_after_its_answer(site):
    program = site.start("""
        import os, subprocess
        from opdock import _subprocess
        child = _subprocess.fork(lambda: subprocess.Popen(["sleep", "600"]).pid)
        while child.status is None:
            child.wait(60)
        print(child.result, flush=True)
        os.kill(os.getpid(), 9)
    """)
    stray = int(finish(program, -9).stdout)
    wait_for(lambda: not is_running(stray), 20)


def test_two_threads_forks_do_not_keep_each_other_alive(site):
    program = site.start("""
        import os, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from opdock import _subprocess
        both_have_pipes, real_fork = threading.Barrier(2), os.fork
        os.fork = lambda: (both_have_pipes.wait(), real_fork())[1]
        def hang():
            _subprocess.report(os.getpid())
            time.sleep(600)
        with ThreadPoolExecutor(2) as pool:
            children = list(pool.map(_subprocess.fork, [hang, hang]))
        for child in children:
            while not child.reports:
                child.wait(0.05)
            print(*child.reports, flush=True)
        os.kill(os.getpid(), 9)
    """)
    first, second = map(int, finish(program, -9).stdout.split())
    wait_for(lambda: not (is_running(first) or is_running(second)), 20)


def test_a_fork_runs_none_of_the_programs_handlers_and_repeats_none_of_its_output(site, tmp_path):
    done = site.run(
        """
        import atexit, gc, logging, os, select, signal
        from opdock import _subprocess
        class Garbage:
            def __del__(self):
                open("finalized", "w").close()
        gc.disable()
        cycle = Garbage(); cycle.itself = cycle; del cycle
        logging.basicConfig(filename="log")
        atexit.register(print, "exit")
        signal.signal(signal.SIGTERM, lambda *_: open("handled", "w").close())
        wakeups, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker)
        print("unflushed")

        def misbehave():
            print("from the child")
            logging.error("from the child")
            gc.collect()
            signal.signal(signal.SIGUSR1, lambda *_: None)
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)

        with _subprocess.fork(misbehave) as child:
            child.wait(60)
        assert (child.output(), child.failure(60)) == ("from the child", "was killed by SIGTERM")
        assert not select.select([wakeups], [], [], 0)[0]
        assert not {"finalized", "handled"} & set(os.listdir()) and not os.path.getsize("log")
        """,
        cwd=tmp_path,
        PYTHONUNBUFFERED=None,
    )
    assert done.stdout == "unflushed\nexit\n"


def test_a_handler_that_raises_just_as_the_fork_is_made_leaves_no_child(site):
    site.run("""
        import os, signal, sys, time
        from opdock import _subprocess
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))
        try:
            _subprocess.fork(time.sleep, 600)
            sys.exit("the handler's exit was lost")
        finally:
            with open(f"/proc/self/task/{os.getpid()}/children") as children:
                assert children.read() == ""
    """)


# What Python does itself from 3.12 on.
WARN_OF_FORKS = """
import os, warnings
def fork(real=os.fork):
    pid = real()
    if pid and len(os.listdir("/proc/self/task")) > 1:
        warnings.warn("This process is multi-threaded", DeprecationWarning, stacklevel=2)
    return pid
os.fork = fork
"""


@pytest.mark.parametrize(
    ("fork", "status"),
    [
        ("opdock.gpu.library_version(['x'], str)", "passed"),
        ("os.fork() or os._exit(0)", "failed"),
    ],
)
def test_only_a_plugins_own_fork_beside_a_drivers_thread_breaks_silence(site, fork, status):
    hooks = f"""
        import os, threading, time
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()  # as cuInit does
        @opdock.hookimpl
        def opdock_libraries():
            {fork}
    """
    site.install("card", WARN_OF_FORKS * (sys.version_info < (3, 12)), good_plugin(), hooks)
    done = site.run("""
        from opdock.testing._conformance.check_runner import CheckRunner
        print(CheckRunner("card", False, 60).run("silence").status)
    """)
    assert done.stdout == f"{status}\n"


def test_a_tools_standard_output_can_be_kept_apart_as_bytes():
    command = ["sh", "-c", r"printf 'a\0\377'; echo complaint >&2; exit 3"]
    with _subprocess.tool(command, os.environ, stdout_apart=True) as tool:
        assert tool.wait(60)
    assert (tool.stdout, tool.output(), tool.status) == (b"a\0\xff", "complaint", 3)
