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
