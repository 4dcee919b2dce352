"""The manual's examples run. To cover another page, add it to PAGES.

A page's Python blocks run in order, as one script in an empty folder. A block of another language
whose first line is a comment with a file's name, such as `// swish.cpp`, is saved there first.
"""

import os
import re
import subprocess
import sys

import pytest
import torch

import opdock
from support.manual import BLOCK, code_blocks
from support.programs import ROOT
from support.stand_ins import in_packages, rocm_path

PAGES = [
    "docs/accelerator.md",
    "docs/building.md",
    pytest.param(
        "docs/distributed.md",
        marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 needs a GPU"),
    ),
    "docs/gpu.md",
    "docs/inference.md",
    "docs/optimize.md",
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
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":  # padded, so that a traceback gives the page's own line
            examples.append("\n" * text.count("\n", 0, block.start(2)) + code)
        elif name := re.match(r"(?://|#) ([\w-]+\.\w+)\n", code):
            (tmp_path / name[1]).write_text(code)
    assert examples
    names = {"__name__": "example", "__file__": str(tmp_path / "example.py")}
    for example in examples:
        exec(compile(example, ROOT / page, "exec"), names)


@pytest.mark.parametrize(
    ("start", "leaves"),
    [
        ("opdock cache info", None),
        ("opdock build adam grad_norm", "site/team_kernels/manifest.json"),
        pytest.param("opdock build  ", "dist/*.whl", marks=pytest.mark.soak),
    ],
)
@pytest.mark.slow
def test_the_commands_for_building_run(start, leaves, site, tmp_path):
    (commands,) = [each for each in code_blocks("building", "sh") if each.startswith(start)]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = site.environment(PATH=path, PIP_TARGET=site.folder, PIP_NO_INDEX=1)
    if "rocm" in commands:
        in_packages("nvidia/*/lib/libnvrtc.so.*")
        variables["ROCM_PATH"] = str(rocm_path())
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=variables, check=True)
    assert leaves is None or list(tmp_path.glob(leaves))


def test_the_accelerators_page_names_all_that_it_offers():
    offered = [name for name in dir(opdock.Accelerator) if not name.startswith("_")]
    settings = re.findall(r"OPDOCK_[A-Z_]+", (ROOT / "core/opdock/_settings.py").read_text())
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/accelerator.md").read_text()))
    assert {*offered, *settings, *opdock.hookspecs.CAPABILITIES} - named == set()
