"""The examples of docs/flops.md."""

import re
import shlex
import sys

import pytest

from opdock.cli import main
from support.programs import ROOT


def blocks(language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/flops.md").read_text(), re.S | re.M)
    return [text for kind, text in found if kind == language]


def test_the_python_examples_run_and_print_the_table_that_is_shown(capsys):
    names = {}
    exec("\n".join(blocks("python")), names)
    assert capsys.readouterr().out.startswith(blocks("")[0])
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
    for line in blocks("sh")[0].splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert "10,527,277,056 MACs" in capsys.readouterr().out
