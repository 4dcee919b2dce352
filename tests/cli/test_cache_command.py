import fcntl
import os
import time

import pytest

from opdock.cli import main
from support.building import obtain, write_kernel

DAY = 24 * 3600


@pytest.fixture
def artifacts(tmp_path, monkeypatch):
    """Three builds, last used 1, 10 and 100 days ago."""
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "cache"))
    paths = [obtain(write_kernel(tmp_path / "source", value)).path for value in range(3)]
    for path, days in zip(paths, (1, 10, 100), strict=True):
        os.utime(path, (time.time() - days * DAY, time.time() - 200 * DAY))
    return paths


def test_info_counts_builds_and_changes_nothing(artifacts, capsys):
    assert main(["cache", "info"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[1:3] == ["tiny", "3"]
    assert all(path.exists() for path in artifacts)


@pytest.mark.parametrize(
    ("options", "kept"),
    [([], 2), (["--days", "5"], 1), (["--days", "999", "--max-size", "20 KiB"], 1)],
)
def test_prune_removes_the_least_recently_used(artifacts, options, kept):
    assert main(["cache", "prune", *options]) == 0
    assert [path.exists() for path in artifacts] == [index < kept for index in range(3)]


def test_clear_removes_only_what_opdock_wrote(artifacts, tmp_path):
    cache, op = tmp_path / "cache", artifacts[0].parents[1]
    outside = tmp_path / "outside" / ("0" * 64 + ".so")
    outside.parent.mkdir()
    foreign = [cache / "notes.txt", op / "notes.txt", artifacts[0].with_name("notes.txt"), outside]
    for path in foreign:
        path.write_text("mine")
    (op / ("a" * 32)).symlink_to(outside.parent)
    dead = op / f"{artifacts[1].parent.name}.x1.build"
    dead.mkdir()
    os.utime(dead, (0, 0))
    assert main(["cache", "clear"]) == 0
    assert {path for path in cache.rglob("*") if path.is_file()} | {outside} == set(foreign)
    assert (outside.exists(), dead.exists()) == (True, False)


def test_clear_leaves_builds_that_are_running_here_or_on_another_node(artifacts, capsys):
    elsewhere = artifacts[1].parent.with_suffix(".x1.build")
    elsewhere.mkdir()
    with artifacts[0].parent.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert main(["cache", "clear"]) == 0
    assert [path.exists() for path in (*artifacts, elsewhere)] == [True, True, False, True]
    assert "left 2 being built" in capsys.readouterr().out


@pytest.mark.parametrize(
    "option", ["--days=-1", "--days=nan", "--max-size=lots", "--max-size=1,5G"]
)
def test_a_bad_limit_removes_nothing(option, capsys):
    with pytest.raises(SystemExit):
        main(["cache", "prune", option])
    assert "such as" in capsys.readouterr().err
