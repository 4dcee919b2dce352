import re
from pathlib import Path

import pytest

from remote.harness import install

HOOK = "import opdock, opdock.remote\n@opdock.hookimpl\ndef opdock_runner():\n    "


def add_runner(site, source, distribution="theirs", name="theirs"):
    points = f"[opdock.runners]\n{name} = {distribution}\n"
    install(site, distribution, points, {distribution: source})


def test_the_runner_in_the_manual_works(project, site):
    manual = (Path(__file__).parents[2] / "docs/remote.md").read_text()
    source = next(s for s in re.findall(r"```python\n(.*?)```", manual, re.S) if "hookimpl" in s)
    add_runner(site, source, name="nice")
    project.on = "nice"
    done = project.run("--run", "nice | tee level; exit 3", "--fetch", "level")
    assert (done.returncode, done.stdout) == (3, "19\n")
    assert (project.out / "level").read_text() == "19\n"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_sdk", "No module named 'absent_sdk'"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def opdock_runner(): pass", "no opdock_runner marked with @opdock.hookimpl"),
        (HOOK + "return 5", "returned 5, not an opdock.remote.Runner"),
        (HOOK + "return opdock.remote.Runner()", "abstract"),
    ],
)
def test_a_broken_runner_is_named_with_its_cause(project, site, source, cause):
    add_runner(site, source)
    project.on = "theirs"
    done = project.run("--run", "true")
    assert done.returncode == 1
    assert "the runner theirs is broken" in done.stderr
    assert cause in done.stderr


def test_a_runner_that_crashes_on_import_costs_no_other(project, site):
    add_runner(site, "import os; os._exit(99)")
    assert project.run("--run", "echo fine").stdout == "fine\n"


def test_a_runner_that_fails_to_start_gives_no_traceback(project, site):
    start = "class Mine(opdock.remote.Runner):\n    def start(self, job, program): 1 / 0\n"
    add_runner(site, f"{HOOK}return Mine()\n{start}")
    project.on = "theirs"
    done = project.run("--run", "true")
    assert done.returncode == 1
    assert "Mine failed.\n  found:  ZeroDivisionError" in done.stderr


def test_an_unknown_runner_lists_the_known(project):
    project.on = "slurm"
    done = project.run("--run", "true")
    assert done.returncode == 1
    assert "local, modal, ray" in done.stderr


def test_two_runners_of_one_name_are_refused(project, site):
    add_runner(site, "", name="local")
    done = project.run("--run", "echo ran")
    assert (done.returncode, done.stdout) == (1, "")
    assert "2 plugins provide a runner named local" in done.stderr


@pytest.mark.parametrize("name", ["ray", "modal"])
def test_a_missing_sdk_names_its_package_and_a_dry_run_needs_none(project, site, name):
    (site / f"{name}.py").write_text("raise ModuleNotFoundError('not installed')")
    project.on = name
    done = project.run("--run", "true")
    assert done.returncode == 1
    assert re.search(f'pip install "?{name}', done.stderr)
    assert project.run("--run", "true", "--dry-run").returncode == 0
