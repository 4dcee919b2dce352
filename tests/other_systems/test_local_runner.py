import shutil
import sys
import textwrap

import pytest

import opdock
from opdock import remote
from opdock.remote import _upload
from support.programs import is_running


@pytest.fixture
def run(tmp_path, monkeypatch):
    folder = tmp_path / "a project"
    folder.mkdir()
    if not shutil.which("git"):  # Wine has none
        monkeypatch.setattr(_upload, "_not_ignored", lambda folder: {"main.py"})

    def run(code, line="python main.py", **fields):
        (folder / "main.py").write_text(textwrap.dedent(code))
        line = line.replace("python", f'"{sys.executable}"')
        job = remote.Job(run=line, folder=folder, **fields)
        return remote.run(job, on="local", out=tmp_path / "out")

    return run


def test_a_job_gives_its_output_status_and_files(run, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("PRIVATE", "kept here")
    code = """
        import os, sys
        os.mkdir("logs")
        with open("logs/all.bin", "wb") as file:
            file.write(bytes(range(256)))
        print(sys.argv[1:], os.environ["SENT"], os.environ.get("PRIVATE"))
        sys.exit(3)
    """
    line = 'echo first && python main.py "a & b"'
    result = run(code, line, fetch=["logs/*.bin"], env={"SENT": "yes"})
    assert (result.status, result.files) == (3, (tmp_path / "out/logs/all.bin",))
    assert result.files[0].read_bytes() == bytes(range(256))
    lines = [line.strip() for line in capfd.readouterr().out.splitlines()]
    assert lines == ["first", "['a & b'] yes None"]


def test_the_time_limit_ends_even_an_orphan_and_the_files_come_back(run):
    code = """
        import subprocess, sys, time
        if sys.argv[1:]:
            orphan = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
            with open("pid", "w") as file:
                file.write(str(orphan.pid))
        else:
            time.sleep(600)
    """
    result = run(code, "python -S main.py leave && python -S main.py", timeout=5, fetch=["pid"])
    assert (result.status, result.timed_out) == (124, True)
    assert not is_running(int(result.files[0].read_text()))


@pytest.mark.skipif("sys.platform != 'win32'", reason="only cmd.exe stops after a line")
def test_a_command_of_several_lines_is_refused(run):
    with pytest.raises(opdock.OpdockError, match="several lines"):
        run("", "echo one\necho two")


def test_a_job_can_call_opdock(run, capfd):
    assert run("", "opdock --version").status == 0
    assert opdock.__version__ in capfd.readouterr().out
