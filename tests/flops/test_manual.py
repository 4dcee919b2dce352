"""The examples of docs/flops.md."""

import shlex
import sys

import pytest

from opdock.cli import main
from support.manual import code_blocks


def test_the_python_examples_run_and_print_the_table_that_is_shown(capsys):
    names = {}
    exec("\n".join(code_blocks("flops")), names)
    assert capsys.readouterr().out.startswith(code_blocks("flops", "")[0])
    x = names["torch"].ones(2, 2)
    assert names["opdock"].flops.profile(names["gated"], (x, x)).flops == 2 * 8 + 4


@pytest.mark.slow
def test_the_commands_run(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # A folder with the repository's name is read in its place, so nothing is downloaded.
    config = transformers.GPT2Config(n_layer=6, architectures=["GPT2LMHeadModel"])
    config.save_pretrained("distilbert/distilgpt2")
    (tmp_path / "models.py").write_text(
        "import torch\nclass build(torch.nn.Module):\n    def forward(self, image): return image"
    )
    for line in code_blocks("flops", "sh")[0].splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert "10,527,277,056 MACs" in capsys.readouterr().out
