import errno
import fcntl
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

import opdock
from opdock import build, registry
from opdock.build import _build_lock, _ninja
from support import building
from support.building import obtain, value_of, write_kernel
from support.programs import script
from support.tools import lacking, program


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    return write_kernel(tmp_path / "source")


def test_a_warm_load_starts_no_process_and_writes_nothing(source, cache, monkeypatch):
    def listing():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*")}

    first = obtain(source)
    before = listing()
    monkeypatch.setattr("subprocess.Popen", lambda *a, **k: pytest.fail("it started a process"))
    second = obtain(source)
    assert (first.origin, second.origin, second.path) == ("built", "cached", first.path)
    assert listing() == before


def test_the_address_is_the_content_not_the_place(source, tmp_path):
    obtain(source)
    assert obtain(write_kernel(tmp_path / "elsewhere")).origin == "cached"
    assert value_of(obtain(write_kernel(source.parent, value=2))) == 2
    assert obtain(write_kernel(source.parent, value=1)).origin == "cached"


def test_a_header_named_by_a_macro_counts(source):
    source.write_text(
        source.read_text().replace('#include "value.h"', '#define H "value.h"\n#include H')
    )
    obtain(source)
    (source.parent / "value.h").write_text("#define VALUE 5")
    assert value_of(obtain(source)) == 5


def test_flags_target_and_compiler_count(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(script(tmp_path / "cc", 'exec g++ "$@"')))
    best = opdock.get_accelerator("cpu").devices[0].arch
    paths = [obtain(source), obtain(source, flags=["-DX"]), obtain(source, best)]
    script(tmp_path / "cc", '# upgraded\nexec g++ "$@"')
    paths.append(obtain(source))
    assert len({each.path.parent for each in paths}) == (3 if best == os.uname().machine else 4)


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: b"", bytes.swapcase])
def test_a_damaged_artifact_is_rebuilt(source, damage):
    path = obtain(source).path
    path.write_bytes(damage(path.read_bytes()))
    again = obtain(source)
    assert (again.origin, value_of(again), obtain(source).origin) == ("built", 1, "cached")


def test_an_edit_during_the_build_is_not_filed_under_the_old_content(source, tmp_path, monkeypatch):
    edit = f"[ -e {tmp_path}/once ] || echo '#define VALUE 9' >{source.parent}/value.h"
    monkeypatch.setenv(
        "CXX", str(script(tmp_path / "cc", f'{edit}\n: >{tmp_path}/once\nexec g++ "$@"'))
    )
    assert value_of(obtain(source)) == 9
    assert value_of(obtain(write_kernel(source.parent, value=1))) == 1


def test_no_path_or_flag_is_read_as_syntax(tmp_path, monkeypatch):
    odd = tmp_path / "a b'\"$(touch hit)`touch hit`;$x:#|é\\\n=%"
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(odd / "cache"))
    source = write_kernel(odd, value="sizeof TEXT")
    monkeypatch.setenv("CXX", str(script(odd / "c c", 'exec g++ "$@"')))
    assert value_of(obtain(source, flags=['-DTEXT="$a; `b`"'], include_dirs=[odd])) == 8
    assert not list(tmp_path.rglob("hit"))


@pytest.mark.parametrize("compiler", ["ccache g++", "clang++"])
def test_other_compilers_build_with_no_ninja_on_path(source, tmp_path, monkeypatch, compiler):
    (tmp_path / "bin").mkdir()
    for name in (*compiler.split(), "as", "ld"):
        (tmp_path / "bin" / name).symlink_to(program(name))
    for name, value in {"CXX": compiler, "PATH": tmp_path / "bin", "CCACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    artifact = obtain(source)
    assert value_of(artifact) == 1
    assert compiler in artifact.toolchain


def test_the_next_compiler_serves_when_the_first_on_path_fails(source, tmp_path, monkeypatch):
    script(tmp_path / "c++", "exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert [obtain(source).origin, obtain(source).origin] == ["built", "cached"]


def test_a_compile_error_shows_the_first_error_the_command_and_the_log(source, monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    source.write_text("".join(f"int a{i} = missing{i};\n" for i in range(50)))
    with pytest.raises(opdock.BuildError) as caught:
        obtain(source)
    found = caught.value.found
    assert "missing0" in found
    assert "missing49" not in found
    assert f"-c {source}" in found
    with open(found.rpartition("log: ")[2]) as log:
        assert "missing49" in log.read()


def test_the_first_error_is_found_in_any_locale(source, tmp_path, monkeypatch):
    speak = r"""
        [ "$LC_ALL" = C ] && word=error || word=Fehler
        seq 30; printf 'k.cpp: %s: gr\374n\n' $word; exit 1
    """
    monkeypatch.setenv("CXX", str(script(tmp_path / "cc", speak)))
    monkeypatch.setenv("LC_ALL", "de_DE.ISO-8859-1")
    with pytest.raises(opdock.BuildError, match=r"k\.cpp: error: gr\\xfcn"):
        obtain(source)


def test_a_missing_source_or_compiler_is_named(source, monkeypatch):
    with pytest.raises(opdock.BuildError, match=r"absent\.cpp"):
        obtain(source.with_name("absent.cpp"))
    monkeypatch.setenv("CXX", "g++-99 -m64")
    with pytest.raises(opdock.BuildError, match=r"CXX='g\+\+-99 -m64' names no program"):
        obtain(source)


def test_a_cache_that_cannot_be_written_costs_only_the_keeping(source, cache):
    cache.write_text("a file is in the way")
    artifact = obtain(source)
    assert (artifact.origin, value_of(artifact)) == ("built", 1)


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_it_builds_where_there_are_no_locks(source, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    assert [obtain(source).origin, obtain(source).origin] == ["built", "cached"]


@pytest.mark.parametrize("rename", [failing(errno.ENOSPC), lambda old, new: os.unlink(old)])
def test_it_loads_its_own_copy_if_the_rename_does_not_show(source, cache, monkeypatch, rename):
    monkeypatch.setattr(os, "replace", rename)
    artifact = obtain(source)
    assert value_of(artifact) == 1
    assert cache not in artifact.path.parents


def test_a_stuck_holder_of_the_lock_is_not_waited_for_for_ever(source, monkeypatch):
    entry = obtain(source).path.parent
    shutil.rmtree(entry)
    monkeypatch.setattr(_build_lock, "MAX_WAIT_SECONDS", 0.2)
    with entry.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert obtain(source).origin == "built"


def test_a_default_cache_that_others_can_write_is_not_used(source, tmp_path, monkeypatch):
    monkeypatch.delenv("OPDOCK_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    obtain(source)
    assert obtain(source).origin == "cached"
    (tmp_path / "opdock").chmod(0o777)
    assert (build.cache_folder(), obtain(source).origin) == (None, "built")
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "opdock"))
    assert obtain(source).origin == "cached"


def test_jobs_are_bounded_by_memory_unless_max_jobs_is_set(monkeypatch):
    monkeypatch.setattr(opdock.host, "usable_cores", lambda: 96)
    monkeypatch.setattr(opdock.host, "available_memory", lambda: 9 << 30)
    assert _ninja.job_count() == 4
    monkeypatch.setenv("MAX_JOBS", "50")
    assert _ninja.job_count() == 50


def test_ninja_is_found_while_another_thread_first_asks_for_pythons_settings(site):
    site.run("""
        import sysconfig, threading, time
        from opdock.build import _ninja
        sysconfig._init_posix = lambda settings: time.sleep(5)
        threading.Thread(target=sysconfig.get_config_vars, daemon=True).start()
        time.sleep(0.1)
        assert _ninja._find_ninja()
    """)


def test_max_jobs_reaches_ninja(source, tmp_path, monkeypatch):
    alone = f"mkdir {tmp_path}/busy || exit 1; sleep 0.1; rmdir {tmp_path}/busy"
    monkeypatch.setenv("CXX", str(script(tmp_path / "cc", f'{alone}\nexec g++ "$@"')))
    monkeypatch.setenv("MAX_JOBS", "1")
    (tmp_path / "second.cpp").touch()
    sources = opdock.Sources(files=[source, tmp_path / "second.cpp"])
    request = build.Request(registry.backend("cpu"), "tiny", sources, "baseline")
    assert value_of(request.obtain()) == 1


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_long_build_shows_progress_on_a_terminal_only(source, tmp_path, monkeypatch, on_terminal):
    monkeypatch.setattr("opdock.build._progress.QUIET_FOR", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("CXX", str(script(tmp_path / "cc", 'sleep 0.4; exec g++ "$@"')))
    reader, writer = os.openpty() if on_terminal else os.pipe()
    with open(writer, "w") as stderr, open(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", stderr)
        obtain(source)
        print("end", end="", file=stderr, flush=True)
        shown = b""
        while not shown.endswith(b"end"):
            shown += screen.read(4096)
    if on_terminal:
        assert b"building tiny for cpu (baseline), 0 of 2 steps done" in shown
        assert shown.endswith(b"\r\x1b[Kend")
    else:
        assert shown == b"end"


@pytest.mark.slow
def test_a_full_disk_costs_only_the_keeping_and_a_read_only_cache_still_loads(source, cache):
    """In a mount namespace of the test's own."""
    namespace = [program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        lacking("mount namespaces")
    cache.mkdir(exist_ok=True)
    steps = """
        set -e
        mount -t tmpfs -o size=1m none "$1"
        head -c 1010k /dev/zero >"$1/ballast"; "$2" -c "$3"
        rm "$1/ballast"; "$2" -c "$3"
        mount -o remount,ro "$1"; "$2" -c "$3"
        echo '#define VALUE 2' >"$4"; "$2" -c "$3"
    """
    arguments = [
        cache,
        sys.executable,
        textwrap.dedent(building.program(source)),
        source.with_name("value.h"),
    ]
    done = subprocess.run(
        [*namespace, "sh", "-c", steps, "sh", *arguments], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["built 1", "built 1", "cached 1", "built 2"], done.stderr


def test_with_no_home_it_builds_in_a_private_folder(source, monkeypatch):
    for name in ("OPDOCK_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])  # a container's made-up user
    assert (build.cache_folder(), value_of(obtain(source))) == (None, 1)
