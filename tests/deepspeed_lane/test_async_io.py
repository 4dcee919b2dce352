"""DeepSpeed's I/O handle after `install`."""

import os

import pytest
import torch

import opdock

SIZE = 1 << 20


@pytest.fixture
def aio(deepspeed):
    builder = deepspeed.ops.op_builder.AsyncIOBuilder()
    assert builder.is_compatible()
    return builder.load(verbose=False)


@pytest.fixture
def handle(aio):
    return aio.aio_handle(block_size=1 << 18, queue_depth=8, intra_op_parallelism=2)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "a file.swp")


def on_disk(path):
    with open(path, "rb") as file:
        return torch.frombuffer(bytearray(file.read()), dtype=torch.float32)


def test_settings_are_reported(handle):
    names = ("block_size", "queue_depth", "single_submit", "intra_op_parallelism", "alignment")
    assert [getattr(handle, f"get_{name}")() for name in names] == [1 << 18, 8, False, 2, 1024]


def test_calls_return_deepspeeds_counts(handle, path):
    data, back = torch.randn(2, SIZE), torch.empty(2, SIZE)
    assert handle.async_pwrite(data[0], path) == 0
    assert handle.sync_pwrite(data[1], path, file_offset=data[0].nbytes) == 2
    assert torch.equal(on_disk(path), data.view(-1))
    assert handle.async_pread(back[0], path, 0) == 0
    assert handle.pread(back[1], path, False, file_offset=data[0].nbytes, **{"async": True}) == 0
    assert handle.wait() == 2
    assert torch.equal(back, data)
    assert handle.sync_pread(back[1], path) == 1
    assert torch.equal(back[1], data[0])


def test_whole_file_calls_with_validation(aio, handle, path):
    data, back = torch.randn(SIZE), torch.empty(SIZE)
    assert handle.write(data, path, True) == aio.aio_read(back, path, 4096, 8, 0, 0, True) == 0
    assert torch.equal(back, data)
    assert aio.aio_write(-data, path, 4096, 8, 0, 0, True) == handle.read(back, path, True) == 0
    assert torch.equal(back, -data)


def test_an_unpinned_buffer_may_change_as_soon_as_its_write_is_queued(handle, path):
    data = torch.zeros(SIZE)
    for index in range(8):
        handle.async_pwrite(data.fill_(index), path, index * data.nbytes)
    assert handle.wait() == 8
    assert torch.equal(on_disk(path), torch.arange(8.0).repeat_interleave(SIZE))


def test_transfers_take_effect_in_order(handle, path):
    first, second = (handle.new_cpu_locked_tensor(4 * SIZE, torch.empty(0)) for _ in range(2))
    handle.sync_pwrite(first.zero_(), path)
    first.normal_()
    handle.async_pwrite(first, path)
    handle.async_pread(second, path)  # the same file
    handle.async_pwrite(second, path + "2")  # the same memory
    assert handle.wait() == 3
    assert torch.equal(on_disk(path + "2"), first)


def test_a_write_to_a_descriptor(handle, path):
    data = torch.randn(SIZE)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    assert handle.async_pwrite(data, descriptor, 4096) == 0
    assert handle.wait() == 1
    os.close(descriptor)
    assert torch.equal(on_disk(path)[1024:], data)


def test_locked_tensors(handle):
    locked = handle.new_cpu_locked_tensor(4096, torch.empty(0, dtype=torch.bfloat16))
    assert (locked.dtype, locked.shape, locked.data_ptr() % 4096) == (torch.bfloat16, (4096,), 0)
    assert handle.is_pinned(locked[5:9])
    assert not handle.is_pinned(locked.clone())
    assert not handle.free_cpu_locked_tensor(torch.empty(4))
    assert handle.free_cpu_locked_tensor(locked)
    assert not handle.is_pinned(locked)


def test_a_failure_raises_and_the_handle_goes_on(handle, path):
    handle.async_pread(torch.empty(4), path)
    with pytest.raises(opdock.io.TransferError, match=r"cannot read .*a file\.swp"):
        handle.wait()
    assert handle.sync_pwrite(torch.ones(3), path) == 1
    with pytest.raises(opdock.io.TransferError, match="the file has 12 bytes"):
        handle.sync_pread(torch.empty(4), path)
    with pytest.raises(TypeError, match="buffer must be a tensor"):
        handle.async_pwrite(path, torch.ones(3))
    with open(path) as file, pytest.raises(ValueError, match="read-only"):
        handle.async_pwrite(torch.zeros(3), file.fileno())
    assert handle.wait() == 0
    assert torch.equal(on_disk(path), torch.ones(3))


def test_validation_notices_a_difference(handle, path):
    handle.pwrite(torch.ones(8), path, True, True)
    handle.async_pwrite(torch.zeros(8), path)
    with pytest.raises(opdock.OpdockError, match="differs from the buffer"):
        handle.wait()
