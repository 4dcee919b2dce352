"""Exit, fork, kill and limits, in real programs."""

import errno
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from opdock import io
from support.programs import finish
from support.tools import lacking, program

START = "import errno, os, time, torch, opdock, opdock.io as io\n"


def run(code, folder, prefix=()):
    command = [*prefix, sys.executable, "-c", START + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return finish(subprocess.Popen(command, cwd=folder, text=True, **pipes))


@pytest.mark.cpu_only
def test_exit_finishes_writes_even_from_children_and_exit_handlers(tmp_path):
    result = run(
        """
        import atexit, multiprocessing

        def slowly(*arguments, pwrite=os.pwrite):
            time.sleep(0.05)
            return pwrite(*arguments)

        def save(name):
            io.Engine(threads=2, block_size=4096).write_atomic(name, torch.ones(8192))

        os.pwrite = slowly
        child = multiprocessing.get_context("fork").Process(target=save, args=["child"])
        child.start()
        child.join()
        atexit.register(save, "handler")
        save("main")
        kept = io.read("absent", torch.ones(1))
        """,
        tmp_path,
    )
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes == {"child": 32768, "handler": 32768, "main": 32768}
    assert result.stderr.count("nothing asked for its result: cannot read") == 1


@pytest.mark.cpu_only
def test_a_fork_in_flight_harms_neither_side(tmp_path, direct_disk):
    result = run(
        """
        import threading

        engine = io.Engine(threads=2)
        engine.write("ready", torch.ones(4096)).result()
        writing, reading, forked = threading.Event(), threading.Event(), threading.Event()
        pwrite, preadv, order = os.pwrite, os.preadv, []

        def held_write(*arguments):
            writing.set()
            forked.wait()
            return pwrite(*arguments)

        def slow_read(descriptor, *arguments):
            reading.set()
            time.sleep(0.2)
            count = preadv(descriptor, *arguments)
            order.append("read")
            return count

        os.pwrite, os.preadv = held_write, slow_read
        write = engine.write_atomic("parent", torch.ones(9))
        read = engine.read("ready", torch.zeros(4096))
        writing.wait(), reading.wait()
        os.pwrite, os.preadv = pwrite, preadv
        if (child := os.fork()) == 0:
            assert order == ["read"]
            links = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
            assert not [link for link in links if link.startswith(os.getcwd())]
            try:
                write.result()
            except opdock.OpdockError as error:
                print(error)
            with engine:
                engine.write("child", torch.ones(2))
            assert io.read("child", torch.zeros(2)).result().sum() == 2
            raise SystemExit
        status, is_published = os.waitpid(child, 0)[1], os.path.exists("parent")
        forked.set()
        assert status == 0 and not is_published
        assert write.result() == 36 and read.result().sum() == 4096
        """,
        tmp_path,
    )
    assert "before a fork" in result.stdout


def in_a_fork(function):
    """Gives the exit status. It saves the seconds in which a new interpreter imports torch."""
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(240)
    return child.exitcode


forks = pytest.mark.filterwarnings("ignore:.*is multi-threaded:DeprecationWarning")


@forks
def test_a_kill_during_an_atomic_write_leaves_the_old_file_alone(path, direct_disk):
    path.write_bytes(b"old")
    tensor = torch.ones(1 << 22)

    def write_then_die(*arguments, pwrite=os.pwrite):
        pwrite(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    def child():
        os.pwrite = write_then_die
        io.write_atomic(path, tensor).result()

    assert in_a_fork(child) == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


@forks
def test_a_file_size_limit_is_an_error_and_not_a_short_write(path):
    path.write_bytes(b"old")
    tensors = (torch.ones(2501), torch.ones(4096), torch.ones(1 << 20))

    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_001, 10_001))
        for engine in (io.Engine(), io.Engine(direct=False)):
            for tensor in tensors:
                assert engine.write(path.parent / "plain", tensor).exception().errno == errno.EFBIG
                assert "ulimit -f" in engine.write_atomic(path, tensor).exception().fix

    assert in_a_fork(child) == 0
    assert path.read_bytes() == b"old"


@pytest.mark.cpu_only
def test_a_full_disk_and_a_file_system_without_direct_io(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "ram").mkdir()
    mount = 'mount -t tmpfs -o size=256k none small && mount -t ramfs none ram && exec "$@"'
    prefix = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], cwd=tmp_path, capture_output=True).returncode:
        lacking("the right to mount in a user namespace")
    code = """
        io.write("small/kept", torch.ones(4)).result()
        for tensor in (torch.zeros(100_000), torch.zeros(1 << 20)):
            print(io.write_atomic("small/kept", tensor).exception().errno == errno.ENOSPC)
            print(os.listdir("small") == ["kept"])
            print(io.read("small/kept", torch.zeros(4)).result().tolist() == [1] * 4)
            print(io.write("small/other", tensor).exception().errno == errno.ENOSPC)
            os.unlink("small/other")

        try:
            os.open("ram/probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
        except OSError as error:
            print(error.errno == errno.EINVAL)
        source = torch.randn(3_000_001)
        for write in (io.write, io.write_atomic):
            write("ram/a", source).result()
            print(torch.equal(io.read("ram/a", torch.zeros_like(source)).result(), source))
        """
    assert run(code, tmp_path, prefix=prefix).stdout.split() == ["True"] * 11
