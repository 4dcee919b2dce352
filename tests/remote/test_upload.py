import os

import pytest

from opdock import OpdockError, remote


@pytest.fixture
def arrived(project, capfdbinary):
    def list_files(folder="."):
        remote.run(remote.Job(run="find . ! -type d -print0", folder=folder), on="local")
        names = capfdbinary.readouterr().out.split(b"\0")[:-1]
        return sorted(os.fsdecode(name).removeprefix("./") for name in names)

    return list_files


@pytest.mark.parametrize("repository", [True, False])
def test_what_git_ignores_stays_here(project, arrived, repository):
    project.write({".gitignore": "*.log\n!keep.log\nbuild/\n", "sub/.gitignore": "/.env\n"})
    project.write(dict.fromkeys(["a.log", "keep.log", "build/x", "sub/.env", "sub/b.cu"], ""))
    if repository:
        project.git("init")
    assert arrived() == [".gitignore", "keep.log", "sub/.gitignore", "sub/b.cu"]
    assert (project.folder / ".git").exists() == repository


def test_tracked_files_go_as_they_are_now(project, arrived):
    project.write({".gitignore": "*.bin\n", "forced.bin": "", "deleted": ""})
    project.git("init")
    project.git("add", "--force", ".")
    (project.folder / "deleted").unlink()
    assert arrived() == [".gitignore", "forced.bin"]


def test_a_subfolder_obeys_the_rules_above_it(project, arrived):
    project.write({".gitignore": "secret\n", "sub/secret": "", "sub/a": "", "beside": ""})
    project.git("init")
    assert arrived("sub") == ["a"]


@pytest.mark.parametrize("submodule", [True, False])
def test_an_inner_repository_goes_by_its_own_rules(project, arrived, submodule):
    project.write({"lib/.gitignore": "*.o\n", "lib/a.h": "", "lib/a.o": ""})
    project.git("init")
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        project.git(*words, within="lib")
    if submodule:
        project.git("add", "lib")
    assert arrived() == ["lib/.gitignore", "lib/a.h"]


def test_awkward_names_survive(project, arrived):
    names = ["-rf", "a b", "line\nbreak", "$(x)", "ünï", os.fsdecode(b"\xff")]
    project.write(dict.fromkeys(names, ""))
    assert arrived() == sorted(names)


def test_modes_times_and_links_survive(project):
    project.write({"go.sh": "#!/bin/sh\ndate -r go.sh +%s"})
    (project.folder / "go.sh").chmod(0o755)
    os.utime(project.folder / "go.sh", (1_000_000, 1_000_000))
    (project.folder / "link").symlink_to("go.sh")
    assert project.run("--run", "./link; readlink link").stdout == "1000000\ngo.sh\n"


def test_a_link_to_the_outside_is_sent_without_what_it_names(project, tmp_path):
    (tmp_path / "private").write_text("secret")
    (project.folder / "link").symlink_to("../private")
    done = project.run("--run", "readlink link; cat link")
    assert (done.returncode, done.stdout) == (1, "../private\n")
    assert "link links to something outside the folder" in done.stderr


def test_a_large_upload_is_refused_with_what_makes_it_large(project):
    project.write({"data/a": "", "small": "x"})
    os.truncate(project.folder / "data/a", 101_000_000)
    done = project.run("--run", "echo ran")
    assert (done.returncode, done.stdout) == (1, "")
    for said in ("over the limit of 100.0 MB", "101.0 MB in data/", "--max-upload"):
        assert said in done.stderr
    assert project.run("--run", "true", "--max-upload", "0.2GB", "--dry-run").returncode == 0


def test_a_damaged_repository_is_refused_and_not_sent_whole(project):
    project.git("init")
    project.write({".git/index": "garbage"})
    with pytest.raises(OpdockError, match="git cannot list the files"):
        remote.run(remote.Job(run="true"), on="local")


def test_a_missing_folder_or_git_is_named(project, monkeypatch):
    with pytest.raises(OpdockError, match="absent is not a folder"):
        remote.run(remote.Job(run="true", folder="absent"), on="local")
    monkeypatch.setenv("PATH", str(project.folder))
    with pytest.raises(OpdockError, match="install git"):
        remote.run(remote.Job(run="true"), on="local")
