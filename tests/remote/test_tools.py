"""Profilers and libraries. Stand-ins for nsys and ncu show how each is called."""

import ctypes.util
import json
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from opdock import OpdockError, remote
from remote.harness import finish
from support.tools import program

STAND_IN = """#!/bin/sh
words=
until [ "$1" = {option} ]; do words="$words$1 "; shift; done
report=$2; shift 2
"$@"; status=$?
echo $words >"$report.{suffix}"
exit $status
"""


@pytest.mark.parametrize(
    ("name", "option", "words"),
    [("nsys", "--output", "profile"), ("ncu", "--export", "--target-processes all")],
)
def test_nsight_wraps_the_whole_run_and_its_report_survives_a_failure(
    project, tmp_path, name, option, words
):
    (tool := tmp_path / name).write_text(STAND_IN.format(option=option, suffix=f"{name}-rep"))
    tool.chmod(0o755)
    project.env["PATH"] = f"{tmp_path}:{project.env['PATH']}"
    done = project.run("--profile", name, "--run", "cd / && echo 'a  b' && exit 5")
    assert (done.returncode, done.stdout) == (5, "a  b\n")
    assert (project.out / f"profile.{name}-rep").read_text() == f"{words}\n"


def test_a_missing_profiler_is_refused_before_the_compile(project, tmp_path):
    absent = [name for name in ("nsys", "ncu") if not Path("/usr/local/cuda/bin", name).exists()]
    if not absent:
        pytest.skip("this machine's CUDA toolkit has both profilers")
    hidden = ["--env", f"PATH={tmp_path}", "--env", "CUDA_HOME="]
    done = project.run("--profile", absent[0], "--compile", "echo ran", "--run", "true", *hidden)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"--profile {absent[0]} needs Nsight" in done.stderr


@pytest.mark.slow
def test_torch_profiles_an_unchanged_script_that_is_interrupted(project, sleeper):
    work = (
        "import importlib.util; importlib.util.find_spec('torch'); "
        "import torch; torch.ones(3, 5) @ torch.ones(5, 7)"
    )
    process = project.start("--profile", "torch", "--run", sleeper.command(work))
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert finish(process).returncode == 130
    [trace], [summary] = project.out.glob("torch-*.json"), project.out.glob("torch-*.txt")
    events = json.loads(trace.read_text())["traceEvents"]
    shapes = [each["args"]["Input Dims"] for each in events if each.get("name") == "aten::mm"]
    assert shapes == [[[3, 5], [5, 7]]]
    assert "aten::mm" in summary.read_text()


def test_a_program_without_torch_keeps_its_sitecustomize_and_gets_no_report(project):
    project.write({"mine/sitecustomize.py": "print('mine')"})
    line = "python -c 'import sys; print(\"torch\" in sys.modules)'"
    done = project.run("--profile", "torch", "--run", line, "--env", "PYTHONPATH=mine")
    assert (done.returncode, done.stdout) == (0, "mine\nFalse\n")
    assert "the torch profiler wrote no report" in done.stderr


def test_a_library_is_put_on_the_compiler_s_and_the_loader_s_paths(project, tmp_path):
    toolkit = tmp_path / "cuda"
    for folder in ("lib64", "include"):
        (toolkit / folder).mkdir(parents=True)
    (toolkit / "include/mine.h").write_text("int answer(void);")
    shared = [program("cc"), "-shared", "-xc", "-", "-o", toolkit / "lib64/libnccl.so"]
    subprocess.run(shared, input=b"int answer(void) { return 42; }", check=True)
    project.write({"a.c": "#include <mine.h>\nint main() { return answer(); }"})
    project.env.update(CUDA_HOME=str(toolkit), LD_LIBRARY_PATH="")
    done = project.run("--library", "nccl", "--compile", "cc a.c -lnccl", "--run", "./a.out")
    assert done.returncode == 42, done.stderr


@pytest.mark.parametrize("name", ["cudnn", "torch"])
def test_a_missing_library_is_refused_before_the_compile(project, tmp_path, monkeypatch, name):
    if ctypes.util.find_library(name) or any(Path("/usr/local/cuda/lib64").glob(f"lib{name}.so*")):
        pytest.skip(f"{name} is installed for the whole machine")
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare/bin/python"))
    for variable in ("LD_LIBRARY_PATH", "CUDA_HOME"):
        monkeypatch.delenv(variable, raising=False)
    job = remote.Job(compile=f"touch {tmp_path}/ran", run="true", libraries=[name])
    with pytest.raises(OpdockError, match=f"the job needs {name}"):
        remote.run(job, on="local")
    assert not (tmp_path / "ran").exists()
