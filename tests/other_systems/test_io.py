import errno
import os

import pytest
import torch

import opdock.io


def every_byte(size):
    """With the line ends and the Ctrl-Z that a file in text mode would change."""
    return torch.randint(256, (size,), dtype=torch.uint8)


@pytest.mark.parametrize("size", [0, 1, 4097, 300_001])
def test_every_byte_arrives_from_many_threads(tmp_path, size):
    path, data, back = tmp_path / "ünï code.bin", every_byte(size), every_byte(size)
    with opdock.io.Engine(threads=4, block_size=4096) as engine:
        assert engine.write(path, data, offset=13).result() == size
        engine.read(path, back, offset=13)
    assert torch.equal(back, data)
    assert path.read_bytes()[13:] == bytes(data.tolist())


def test_offsets_have_64_bits(tmp_path):
    path, data = tmp_path / "sparse", every_byte(100)
    opdock.io.write(path, data, offset=2**32 + 5).result()
    assert path.stat().st_size == 2**32 + 105
    assert torch.equal(opdock.io.read(path, every_byte(100), offset=2**32 + 5).result(), data)
    path.unlink()


def test_a_file_is_replaced_whole(tmp_path):
    path, parts = tmp_path / "state", [every_byte(5000), every_byte(3)]
    path.write_bytes(bytes(10_000))
    assert opdock.io.write_atomic(path, parts).result() == 5003
    assert path.read_bytes() == bytes(torch.cat(parts).tolist())
    assert os.listdir(tmp_path) == ["state"]


@pytest.mark.skipif("sys.platform != 'win32'", reason="others replace an open file")
def test_a_file_that_is_open_is_left_as_it_was_and_the_error_says_why(tmp_path):
    path = tmp_path / "state"
    path.write_bytes(b"old")
    with open(path, "rb"), pytest.raises(opdock.io.TransferError, match="file that is open"):
        opdock.io.write_atomic(path, every_byte(9)).result()
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["state"])


@pytest.mark.parametrize("call", ["read", "write", "write_atomic"])
@pytest.mark.parametrize(("name", "code"), [(".", errno.EISDIR), ("no/file", errno.ENOENT)])
def test_a_bad_path_gives_the_same_error_as_anywhere(tmp_path, call, name, code):
    error = getattr(opdock.io, call)(tmp_path / name, every_byte(9)).exception()
    assert (type(error), error.errno) == (opdock.io.TransferError, code)
