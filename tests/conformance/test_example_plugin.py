"""examples/backend_plugin, installed by pip as its users would."""

import subprocess
import sys

import pytest

from support.programs import ROOT

EXAMPLE = ROOT / "examples/backend_plugin"


@pytest.mark.slow
def test_it_installs_and_passes_the_suite_with_its_compiled_op(site):
    options = ["--no-index", "--no-build-isolation", "--target", site.folder]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, EXAMPLE], check=True)
    words = ["-v", "-p", "no:cacheprovider", "-c", str(EXAMPLE / "pyproject.toml"), str(EXAMPLE)]
    done = site.run(f"import pytest; raise SystemExit(pytest.main({words!r}))", cwd=site.folder)
    assert "[op:snake] PASSED" in done.stdout
    assert "skipped" not in done.stdout
    (artifact,) = site.cache.rglob("*.so")
    assert b"snake" in artifact.read_bytes()
    assert site.run("import opdock; print(opdock.get_accelerator().name)").stdout == "cpu\n"
