import inspect
import re

from opdock.hookspecs import CAPABILITIES, Hooks
from opdock.registry._plugin import HOOK_NAMES
from support.programs import ROOT

MANUAL = (ROOT / "docs/plugins.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def test_the_examples_in_the_manual_run():
    names = {"__name__": __name__}
    exec("\n".join(EXAMPLES), names)
    assert {each.check: each.status for each in names["outcomes"]}["op:grad_norm"] == "passed"
    suite = names["TestAbacus"]
    suite.setup_class()
    try:
        suite().test_conforms("op:grad_norm")
    finally:
        suite.teardown_class()


def test_the_manual_has_every_hook_and_capability():
    for hook in HOOK_NAMES:
        _, *arguments = inspect.signature(getattr(Hooks, hook)).parameters
        assert f"`{hook}({', '.join(arguments)})`" in MANUAL
    assert all(f"`{name}`" in MANUAL for name in CAPABILITIES)
