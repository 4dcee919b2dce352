import concurrent.futures
import gc
import os
import sys
import threading
import weakref

import pytest
import torch

import opdock.io
from support.programs import wait_for


def test_a_call_returns_before_the_work_and_can_be_cancelled(held, path):
    future = held.write(path, torch.ones(4))
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(timeout=0)
    assert future.cancel()
    held.release()
    held.wait()
    assert not path.exists()


@pytest.mark.parametrize("folder", [".", "missing"])
def test_dropped_memory_lives_until_the_transfer_ends_and_no_longer(held, tmp_path, folder):
    memory = torch.full((1 << 20,), 3, dtype=torch.uint8)
    storage = torch.multiprocessing.reductions.StorageWeakRef(memory.untyped_storage())
    future = held.write(tmp_path / folder / "a", memory)
    memory.data = torch.zeros(1, dtype=torch.uint8)
    del memory
    gc.collect()
    assert not storage.expired()
    held.release()
    if future.exception() is None:
        assert (tmp_path / "a").read_bytes() == b"\3" * (1 << 20)
    assert (future.exception() is None) == (folder == ".")
    wait_for(storage.expired)


def test_a_read_whose_tensor_and_future_are_dropped_ends_cleanly(held, path):
    path.write_bytes(bytes(4000))
    tensor = torch.ones(1000)
    alive = weakref.ref(tensor)
    held.read(path, tensor)
    del tensor
    assert alive() is not None
    held.release()
    held.wait()
    wait_for(lambda: alive() is None)


@pytest.mark.parametrize("verb", ["read", "write"])
def test_storage_freed_while_queued_is_never_touched(held, path, verb, calls):
    path.write_bytes(bytes(4000))
    tensor = torch.ones(1000)
    future = getattr(held, verb)(path, tensor)
    tensor.untyped_storage().resize_(0)
    held.release()
    assert "freed or moved" in str(future.exception())
    assert not calls.made


def test_another_slice_of_a_buffer_may_change_during_a_write(held, path):
    buffer = torch.zeros(8, dtype=torch.uint8)
    future = held.write(path, buffer[:4])
    buffer[4:] = 1
    held.release()
    assert future.result() == 4
    assert path.read_bytes() == bytes(4)


def test_autograd_refuses_values_saved_before_or_during_a_read(held, path):
    opdock.io.write(path, torch.full((4,), 5.0)).result()
    weight = torch.nn.Parameter(torch.ones(4))
    before = (weight * weight).sum()
    future = held.read(path, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        before.backward()
    during = (weight * weight).sum()
    assert during.item() == 4  # which waits, or on a GPU the read would race with it
    held.release()
    future.result()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        during.backward()
    loss = (weight * weight).sum()
    opdock.io.write(path, weight).result()
    loss.backward()
    assert weight.grad.tolist() == [10.0] * 4


def test_inference_mode_works_with_strided_tensors(path):
    with torch.inference_mode():
        source = torch.arange(6.0).view(2, 3).t()
        opdock.io.write(path, source).result()
        assert torch.equal(opdock.io.read(path, torch.zeros(2, 3).t()).result(), source)


def test_thousands_of_transfers_hold_few_descriptors_and_leak_none(tmp_path, calls):
    def open_files():
        links = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) for link in links)

    samples = []

    def sample(call):
        if len(calls.made) % 200 == 0:
            samples.append(len(os.listdir("/proc/self/fd")))

    calls.before = sample
    already = len(os.listdir("/proc/self/fd"))
    engine = opdock.io.Engine(threads=4, block_size=4096)
    engine.write(tmp_path / "a", torch.ones(2000)).result()
    futures = []
    for index in range(1000):
        futures.append(engine.write(tmp_path / "b", torch.ones(3), offset=12 * index))
        futures.append(engine.read(tmp_path / "a", torch.ones(2000), offset=index % 2))
    futures += [engine.write_atomic(tmp_path / "c", torch.ones(3)) for _ in range(10)]
    assert sum(future.exception() is not None for future in futures) == 500
    assert open_files() == 0
    assert max(samples) < already + 50


def test_many_threads_can_share_an_engine_and_its_threads_end_when_idle(engine, tmp_path):
    def round_trip(number):
        tensor = torch.full((20_000,), number)
        engine.write(tmp_path / str(number), tensor).result()
        return (
            engine.read(tmp_path / str(number), torch.zeros_like(tensor)).result().unique().item()
        )

    with concurrent.futures.ThreadPoolExecutor(6) as callers:
        assert list(callers.map(round_trip, range(30))) == list(range(30))
    wait_for(lambda: all(thread.name != "opdock.io" for thread in threading.enumerate()))


def test_the_caller_does_the_work_when_no_thread_can_start(path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    future = opdock.io.Engine(block_size=4096).write(path, torch.ones(5000))
    assert future.result(timeout=0) == path.stat().st_size == 20_000


def test_a_callback_that_exits_does_not_stop_the_queue(held, path, caplog):
    held.write(path, torch.ones(1)).add_done_callback(lambda future: sys.exit(3))
    later = held.write(path, torch.ones(2))
    held.release()
    assert later.result(timeout=60) == 8
    assert "SystemExit(3)" in caplog.text


def test_a_backlog_finishes_open_files_before_it_opens_more(path, calls):
    engine, released = opdock.io.Engine(threads=2, block_size=4096), threading.Event()
    counts, already = [], len(os.listdir("/proc/self/fd"))

    def count_once_all_are_queued(call):
        released.wait()
        counts.append(len(os.listdir("/proc/self/fd")))

    calls.before = count_once_all_are_queued
    try:
        for index in range(100):
            engine.write(path, torch.ones(2048), offset=index * 8192)
    finally:
        released.set()
    engine.wait()
    assert max(counts) < already + 20
