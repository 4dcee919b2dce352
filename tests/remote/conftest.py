import pytest

from remote.harness import Project, Sleeper


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    project = Project(folder)
    yield project
    project.close()


@pytest.fixture
def sleeper(tmp_path):
    return Sleeper(tmp_path / "alive.lock")


@pytest.fixture
def site(project, tmp_path):
    """A folder of packages that the command can import."""
    folder = tmp_path / "site"
    folder.mkdir()
    project.env["PYTHONPATH"] = str(folder)
    return folder
