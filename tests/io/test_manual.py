import re

from support.programs import ROOT


def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/io.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {})
    assert (tmp_path / "shards.bin").read_bytes() == (tmp_path / "state.bin").read_bytes()
