import pytest

from opdock import cli, remote


@pytest.mark.parametrize(
    ("fields", "error", "text"),
    [
        ({"run": " "}, ValueError, "run must not be blank"),
        ({"run": ["ls"]}, TypeError, "run must be a string"),
        ({"compile": "a\0b"}, ValueError, "NUL"),
        ({"folder": None}, TypeError, "folder must be a path"),
        ({"fetch": "out.txt"}, TypeError, "fetch must be a list"),
        ({"fetch": ["../x"]}, ValueError, "leaves the working folder"),
        ({"fetch": ["/x"]}, ValueError, "leaves the working folder"),
        ({"libraries": ["cudn"]}, ValueError, "no known library; use cublas, cudnn"),
        ({"profile": "perf"}, ValueError, "nsys, ncu, torch"),
        ({"gpu_count": -1}, ValueError, "gpu_count"),
        ({"gpu_count": 1.5}, TypeError, "gpu_count"),
        ({"gpu_memory": "80"}, TypeError, "gpu_memory"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"max_upload": 0}, ValueError, "max_upload"),
        ({"env": ["A"]}, TypeError, "env must map"),
        ({"env": {"A B": ""}}, ValueError, "no variable name"),
        ({"env": {"A": 1}}, TypeError, "value of A"),
    ],
)
def test_a_malformed_job_is_refused(fields, error, text):
    with pytest.raises(error, match=text):
        remote.Job(**{"run": "true", **fields})


@pytest.mark.parametrize(
    ("fields", "libraries"),
    [
        ({"run": "opdock bench --json"}, ("opdock", "torch")),
        ({"run": "cd a && X=1 opdock report"}, ("opdock", "torch")),
        ({"run": "for op in a b; do time opdock bench $op; done"}, ("opdock", "torch")),
        ({"run": "python -m opdock report"}, ("opdock", "torch")),
        ({"run": "ls", "compile": "opdock build"}, ("opdock", "torch")),
        ({"run": "grep opdock notes; ./opdock-demo"}, ()),
        ({"run": "ls", "profile": "torch", "libraries": ["cuDNN"]}, ("cudnn", "torch")),
    ],
)
def test_commands_and_profilers_imply_libraries(fields, libraries):
    assert remote.Job(**fields).libraries == libraries


def test_a_job_does_not_show_its_secrets():
    assert "hunter2" not in repr(remote.Job(run="true", env={"TOKEN": "hunter2"}))


@pytest.mark.parametrize(
    "words", ["--timeout 0", "--timeout 5d", "--gpu-count 0", "--gpu-memory x", "--max-upload 1TB"]
)
def test_a_malformed_amount_is_a_usage_error(project, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--on", "local", "--run", "true", *words.split()])
    assert f"{words.split()[0]}: expected" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "text"),
    [("--env NEVER_SET", "'NEVER_SET', which is not set"), ("--fetch ../x", "cannot fetch '../x'")],
)
def test_bad_flags_give_an_error_and_no_traceback(project, capsys, words, text):
    assert cli.main(["run", "--on", "local", "--run", "true", *words.split()]) == 1
    assert text in capsys.readouterr().err
