import ctypes
import fcntl
import os
import threading
from types import SimpleNamespace

import pytest

import opdock.io
from support.tools import lacking


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensor.bin"


@pytest.fixture(params=[True, False], ids=["direct", "cached"])
def engine(request):
    """With blocks so small that modest tensors span many."""
    with opdock.io.Engine(threads=3, block_size=16384, direct=request.param) as engine:
        yield engine


@pytest.fixture
def held(tmp_path):
    """An engine whose one thread is busy until `held.release()`."""
    engine = opdock.io.Engine(threads=1)
    released = threading.Event()
    engine._pool.submit(released.wait)
    engine.release = released.set
    yield engine
    released.set()


@pytest.fixture
def direct_disk(tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        lacking("a temporary folder that takes direct I/O")
    os.unlink(tmp_path / "probe")


@pytest.fixture
def calls(monkeypatch):
    """Records each read and write. `calls.before` may raise, or return a shorter length."""
    log = SimpleNamespace(made=[], before=lambda call: None)

    def watch(real, descriptor, view, position):
        call = SimpleNamespace(
            direct=bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0)),
            address=ctypes.addressof(ctypes.c_char.from_buffer(view)),
            position=position,
        )
        call.count = real(descriptor, [view[: log.before(call)]], position)
        log.made.append(call)
        return call.count

    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: watch(preadv, fd, views[0], at))
    monkeypatch.setattr(os, "pwrite", lambda fd, view, at: watch(os.pwritev, fd, view, at))
    return log
