import pytest

from opdock import gpu
from support.programs import script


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
    monkeypatch.setattr("opdock.gpu._child._TOOL_SECONDS", 0.01)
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
