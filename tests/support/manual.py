"""The manual's examples, for the tests that run them."""

import re

from support.programs import ROOT

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def code_blocks(page, language="python"):
    """The text of each block of this language in docs/PAGE.md. There is at least one."""
    blocks = BLOCK.findall((ROOT / f"docs/{page}.md").read_text())
    found = [text for kind, text in blocks if kind == language]
    assert found, f"docs/{page}.md has no {language} block"
    return found
