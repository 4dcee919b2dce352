import time

import pytest

from opdock import gpu
from support.programs import is_running, script, wait_for


def test_a_tool_is_asked_in_english_and_may_answer_in_any_locales_bytes(tmp_path, monkeypatch):
    speak = r"""
        [ "$LC_ALL" = C ] && word=error || word=Fehler
        printf 'a note\n%s: gr\374n\n' $word; exit 1
    """
    monkeypatch.setenv("LC_ALL", "de_DE.ISO-8859-1")
    with pytest.raises(gpu.ChildFailed, match=r"status 1: error: gr\\xfcn"):
        gpu.output_of([str(script(tmp_path / "tool", speak))])


def test_a_tool_that_hangs_or_cannot_start_raises_the_same_error(tmp_path, monkeypatch):
    with pytest.raises(gpu.ChildFailed, match="cannot be started: No such file"):
        gpu.output_of([str(tmp_path / "absent")])
    monkeypatch.setattr("opdock.gpu._queries._TOOL_SECONDS", 0.01)
    with pytest.raises(gpu.ChildFailed, match="gave no answer"):
        gpu.output_of(["sleep", "60"])


def test_the_first_library_that_answers_gives_the_version_even_if_sigchld_is_ignored(site):
    site.run("""
        import signal, sys
        from opdock import gpu
        for action in (signal.SIG_DFL, signal.SIG_IGN):
            signal.signal(signal.SIGCHLD, action)
            read = lambda path: "1.2" if path == "b" else sys.exit()
            assert gpu.library_version(["a", "b"], read) == "1.2"
    """)


def test_a_tool_leaves_nothing_running_and_is_not_held_up_by_its_children(tmp_path):
    stray = gpu.output_of([str(script(tmp_path / "tool", "sleep 600 & echo $!"))])
    wait_for(lambda: not is_running(int(stray)))


def test_all_of_a_long_output_is_kept():
    assert gpu.output_of(["seq", "500000"]).split() == [str(n + 1) for n in range(500000)]


def test_a_library_that_hangs_is_passed_over(monkeypatch):
    monkeypatch.setenv("OPDOCK_PROBE_TIMEOUT", "4")
    assert (
        gpu.library_version(["a", "b"], lambda p: "1.2" if p == "b" else time.sleep(600)) == "1.2"
    )


def test_on_macos_a_library_is_asked_in_an_interpreter_and_never_in_a_fork(site):
    (site.folder / "reader.py").write_text(
        "import os\ndef read(path): return '1.2' if path == 'b' else os.abort()"
    )
    done = site.run("""
        import os, subprocess, sys, reader
        from opdock import gpu
        sys.platform, os.fork = "darwin", None
        print(gpu.library_version(["a", "b"], reader.read))
        try:
            gpu._queries.in_child(lambda: 1)
        except gpu.ChildFailed as error:
            print(error)
    """)
    assert done.stdout.startswith("1.2\n")
    assert "must be defined at the top of a module" in done.stdout
