import pytest

from opdock.build import _prune
from opdock.build._build_lock import try_lock
from support.programs import wait_for

KEY = "0" * 32


def is_free(lock):
    with try_lock(lock) as is_ours:
        return is_ours


def test_a_lock_keeps_others_and_pruning_out_until_its_holder_is_killed(site):
    entry, bundle = site.cache / "v1/plugin/op" / KEY, site.cache.with_name("bundle")
    entry.mkdir(parents=True)
    bundle.mkdir()
    (entry / f"{KEY * 2}.dll").write_bytes(b"code")
    locks = [entry.with_suffix(".lock"), bundle]
    code = f"""
        import pathlib, time
        from opdock.build._build_lock import try_lock
        first, second = (try_lock(pathlib.Path(each)) for each in {list(map(str, locks))!r})
        with first as one, second as other:
            print(one, other, flush=True)
            time.sleep(600)
    """
    with site.start(code) as holder:
        try:
            assert holder.stdout.readline() == "True True\n"
            assert not any(map(is_free, locks))
            assert list(map(_prune.remove, _prune.entries(site.cache))) == [False]
        finally:
            holder.kill()
    wait_for(lambda: all(map(is_free, locks)))
    assert list(map(_prune.remove, _prune.entries(site.cache))) == [True]
    assert [*(site.cache / "v1").iterdir(), *bundle.iterdir()] == []


@pytest.mark.skipif("sys.platform != 'win32'", reason="others remove an open file")
def test_pruning_passes_over_a_library_that_is_in_use(site):
    library = site.cache / "v1/plugin/op" / KEY / f"{KEY * 2}.dll"
    library.parent.mkdir(parents=True)
    with open(library, "wb"):
        assert list(map(_prune.remove, _prune.entries(site.cache))) == [False]
    assert list(map(_prune.remove, _prune.entries(site.cache))) == [True]
    assert not library.exists()
