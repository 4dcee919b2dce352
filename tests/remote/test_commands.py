import contextlib
import io
import json
import os
import pty
import shlex
import sys

import pytest

from opdock import remote
from remote.harness import finish
from support.programs import script
from support.tools import program


def test_compiles_then_runs_in_a_copy_and_passes_on_the_status(project):
    project.write({"a.c": '#include <stdio.h>\nint main() { puts("out"); return 7; }'})
    done = project.run("--compile", f"{program('cc')} a.c", "--run", "./a.out")
    assert (done.returncode, done.stdout) == (7, "out\n")
    assert "--run failed with status 7" in done.stderr
    assert os.listdir(project.folder) == ["a.c"]


def test_a_failed_compile_skips_the_run_and_still_returns_files(project):
    done = project.run("--compile", "echo bad >log; exit 4", "--run", "echo ran", "--fetch", "log")
    assert (done.returncode, done.stdout) == (4, "")
    assert "--compile failed with status 4; --run was not started" in done.stderr
    assert (project.out / "log").read_text() == "bad\n"


def test_commands_are_shell_lines_as_typed(project):
    line = """X='a  "b"'; printf '%s|' "$X" '$HOME' $((6*7)) | tr a A && echo é"""
    assert project.run("--run", line).stdout == 'A  "b"|$HOME|42|é\n'


def test_output_keeps_its_bytes_and_its_stream(project, capfdbinary):
    content = bytes(range(256)) * 4000 + b'\n@opdock {"kind": "ended", "status": 9}\n'
    (project.folder / "data").write_bytes(content)
    result = remote.run(remote.Job(run="cat data; printf 'oh %s' no >&2"), on="local")
    captured = capfdbinary.readouterr()
    assert result == remote.Result(status=0, stage="run", timed_out=False, files=())
    assert captured.out == content
    assert b"oh no" in captured.err


def test_a_notebook_gets_whole_characters_wherever_the_chunks_end(project):
    (project.folder / "data").write_text("€" * 100_000, encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as notebook:
        remote.run(remote.Job(run="cat data"), on="local")
    assert set(notebook.getvalue()) == {"€"}


def test_output_arrives_while_the_job_runs(project, tmp_path):
    go = tmp_path / "go"
    project.write({"a.py": f"import os\nprint(1)\nwhile not os.path.exists({str(go)!r}): pass"})
    process = project.start("--run", "python a.py", "--timeout", "60")
    assert process.stdout.readline() == "1\n"
    go.touch()
    assert finish(process).returncode == 0


def test_the_job_has_a_terminal_only_when_the_user_has(project):
    line = "test -t 1 && echo terminal || echo pipe"
    assert project.run("--run", line).stdout == "pipe\n"
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as device:
        finish(project.start("--run", line, stdout=device))
        assert screen.readline() == b"terminal\r\n"


def test_death_by_a_signal_is_128_plus_its_number(project):
    assert project.run("--run", "kill -KILL $$").returncode == 137


def test_a_command_that_reads_its_input_does_not_wait(project):
    assert project.run("--run", "cat; echo end", "--timeout", "60").stdout == "end\n"


def test_only_named_variables_are_sent_and_values_stay_text(project):
    awkward = "$(echo no) 'a' \"b\"\n=c"
    project.env.update(UNNAMED="secret", NAMED=awkward)
    dump = shlex.join(["python", "-c", "import json, os; print(json.dumps(dict(os.environ)))"])
    done = project.run("--run", dump, "--env", "NAMED", "--env", "GIVEN=x=y", "--env", "EMPTY=")
    seen = json.loads(done.stdout)
    assert (seen["NAMED"], seen["GIVEN"], seen["EMPTY"]) == (awkward, "x=y", "")
    assert "UNNAMED" not in seen


def test_python_is_the_interpreter_whose_libraries_were_checked(project, tmp_path):
    script(tmp_path / "python", "echo another")
    own = os.path.dirname(sys.executable)
    project.env["PATH"] = f"{tmp_path}:{own}:{project.env['PATH']}"
    assert project.run("--run", "command -v python").stdout == f"{own}/python\n"


def test_nothing_is_left_in_the_temporary_folder(project, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    project.env["TMPDIR"] = str(scratch)
    done = project.run("--run", "mkdir a; touch a/b; chmod 500 a; pwd; exit 1")
    assert done.stdout.startswith(str(scratch))
    assert os.listdir(scratch) == []


def test_a_dry_run_shows_the_job_and_starts_nothing(project, tmp_path):
    project.write({"kernel.cu": "x" * 1500, "odd\x1b[2Jname": ""})
    marker = tmp_path / "ran"
    done = project.run("--run", f"touch {marker}", "--env", "TOKEN=hunter2", "--dry-run")
    assert done.returncode == 0
    for shown in (f"touch {marker}", "TOKEN", "2 files", "1.5 kB  kernel.cu", "odd\\x1b[2Jname"):
        assert shown in done.stdout
    assert "hunter2" not in done.stdout + done.stderr
    assert not marker.exists()


@pytest.mark.slow
def test_opdock_bench_builds_a_kernel_from_the_copy_that_was_sent(project):
    bench = "opdock bench grad_norm --elements 1024 --rounds 1 --json"
    where = "python -c 'import opdock_cpu; print(opdock_cpu.__file__)' >where"
    settings = ["--env", "OPDOCK_CACHE_DIR", "--env", "OPDOCK_REQUIRE_NATIVE=1"]
    done = project.run("--run", f"{where} && {bench}", "--fetch", "where", *settings)
    assert done.returncode == 0, done.stderr
    assert "grad_norm" in json.dumps(json.loads(done.stdout))
    assert "opdock-job-" in (project.out / "where").read_text()
