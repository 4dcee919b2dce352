"""The manual's examples run. To cover another page, add it to PAGES.

A page's Python blocks run in order, as one script in an empty folder. A block of another language
whose first line is a comment with a file's name, such as `// swish.cpp`, is saved there first.
"""

import re

import pytest

import opdock
from support.programs import ROOT

PAGES = [
    "docs/accelerator.md",
    "docs/building.md",
    "docs/distributed.md",
    "docs/gpu.md",
    "docs/optimizers.md",
    "README.md",
    "docs/writing-an-op.md",
]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    text = (ROOT / page).read_text()
    examples = []
    for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        language, code = block.groups()
        if language == "python":  # padded, so that a traceback gives the page's own line
            examples.append("\n" * text.count("\n", 0, block.start(2)) + code)
        elif name := re.match(r"(?://|#) ([\w-]+\.\w+)\n", code):
            (tmp_path / name[1]).write_text(code)
    assert examples
    names = {"__name__": "example", "__file__": str(tmp_path / "example.py")}
    for example in examples:
        exec(compile(example, ROOT / page, "exec"), names)


def test_the_accelerators_page_names_all_that_it_offers():
    offered = [name for name in dir(opdock.Accelerator) if not name.startswith("_")]
    settings = re.findall(r"OPDOCK_[A-Z_]+", (ROOT / "core/opdock/_settings.py").read_text())
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/accelerator.md").read_text()))
    assert {*offered, *settings, *opdock.hookspecs.CAPABILITIES} - named == set()
