"""examples/backend_plugin, installed by pip as its users would."""

import pytest

from support.programs import ROOT

EXAMPLE = ROOT / "examples/backend_plugin"


@pytest.mark.slow
def test_it_installs_and_passes_the_suite_with_its_compiled_op(site):
    site.pip_install(EXAMPLE)
    done = site.pytest(EXAMPLE)
    assert "[op:snake] PASSED" in done.stdout
    assert "skipped" not in done.stdout
    (artifact,) = site.cache.rglob("*.so")
    assert b"snake" in artifact.read_bytes()
    assert site.run("import opdock; print(opdock.get_accelerator().name)").stdout == "cpu\n"
