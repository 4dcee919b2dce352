"""The examples of docs/remote.md. Its runner is installed and run in test_plugins.py."""

import shlex

from opdock import cli
from support.manual import code_blocks


def test_each_command_is_accepted_in_a_dry_run(project, capsys):
    for line in code_blocks("remote", "sh")[0].replace("\\\n", "").splitlines():
        assert cli.main([*shlex.split(line.partition(" > ")[0])[1:], "--dry-run"]) == 0
    assert capsys.readouterr().out.count("Nothing was sent or started.") == 3


def test_the_python_example_brings_its_file_back(project):
    exec(code_blocks("remote")[0], {})
    assert (project.folder / "results/version.txt").read_text().startswith("Python 3.")
