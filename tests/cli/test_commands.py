import argparse
import json

import pytest

import opdock
from opdock.cli import _check, main
from opdock.registry._op_names import BUILT_IN
from support.programs import good_plugin, script


def test_the_report_shows_devices_toolchains_and_ops_and_builds_nothing(site):
    report = site.report(HF_TOKEN="secret")
    cpu = report["backends"]["cpu"]
    assert report["accelerator"] == "cpu"
    assert set(cpu["devices"][0]["capabilities"]) == set(opdock.hookspecs.CAPABILITIES)
    assert cpu["toolchains"][0]["version"]
    assert {op["name"]: op["status"] for op in cpu["ops"]}["adam"] == "not built"
    assert "secret" not in json.dumps(report)
    assert not site.cache.exists()


def test_the_report_works_with_a_crashing_torch_a_bad_name_and_no_compiler(site):
    (site.folder / "torch.py").write_text("import os; os.abort()")
    site.hide("ziglang")
    text = site.opdock("report", PATH="", OPDOCK_ACCELERATOR="tpu").stdout
    for part in (
        "no backend named 'tpu'",
        "torch is not installed",
        "no C++ compiler",
        "cpu: ready",
    ):
        assert part in text


def test_the_report_says_why_a_compiler_is_rejected_in_any_locale(site, tmp_path):
    compiler = script(tmp_path / "cc", r"printf 'Fehler \374\033[2J\n' >&2; exit 1")
    text = site.opdock("report", CXX=compiler, PYTHONIOENCODING="ascii").stdout
    assert "rejected: it cannot compile C++17: it exited with status 1: Fehler" in text
    assert "\x1b" not in text
    assert "every compiler is rejected" in text


@pytest.mark.parametrize("host", ["pass", "del os.fork"])
def test_the_report_outlives_a_published_op_whose_import_crashes(site, host):
    info = site.install("bad", "import os; os.abort()")
    (info / "entry_points.txt").write_text("[opdock.ops]\nbad = test_bad:op\n")
    code = f"import os, opdock.cli._report_data as data; {host}; problems = []"
    done = site.run(f"{code}; data._published_sources(problems); print(*problems)")
    assert done.stdout == "the op bad of test-bad 1.0 is broken: loading it was killed by SIGABRT\n"


def test_bench_checks_and_times_the_ops(capsys):
    assert (
        main(["bench", "adam", "grad_norm", "--json", "--elements", "70000", "--rounds", "1"]) == 0
    )
    results = json.loads(capsys.readouterr().out)["results"]
    assert {each["op"] for each in results} == {"adam", "grad_norm"}
    for each in results:
        assert each["origin"] in ("built", "cached")
        assert each["speedup"] == pytest.approx(each["torch_seconds"] / each["seconds"])


def test_bench_refuses_to_time_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(opdock.ops.load("adam"), "kernel", lambda *arguments: None)
    assert main(["bench", "adam", "--elements", "100"]) == 1
    assert "adam gives wrong results" in capsys.readouterr().err


def test_bench_names_an_unknown_op(capsys):
    assert main(["bench", "sgd"]) == 1
    assert f"choose from {', '.join(BUILT_IN)}" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["report", "--js"], ["cache", "prune", "--day", "1"]])
def test_flags_cannot_be_abbreviated(words, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert "unrecognized arguments" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["auto", "cpu:0"])
def test_check_takes_what_get_accelerator_takes(monkeypatch, value):
    def runner(name, *_):
        raise LookupError(name)

    monkeypatch.setenv("OPDOCK_ACCELERATOR", value)
    monkeypatch.setattr(_check, "CheckRunner", runner)
    with pytest.raises(LookupError, match=r"^cpu$"):
        _check.run(argparse.Namespace(op=None, backend=None, no_device=False, timeout=1))


def test_the_report_names_each_bad_setting_and_still_gives_the_choice(site):
    bad = {"MAX_JOBS": 0, "OPDOCK_BUILD_TIMEOUT": "10m", "OPDOCK_VERIFY": "maybe"}
    bad["OPDOCK_MATMUL"] = "mkl"
    report = site.report(**bad)
    assert report["accelerator"] == "cpu"
    assert {problem.split()[0] for problem in report["problems"]} == set(bad)
    assert report["environment"].keys() >= bad.keys()


def test_a_plugin_that_is_pinned_to_another_opdock_is_a_problem(site):
    info = site.install("old", good_plugin(0))
    with (info / "METADATA").open("a") as metadata:
        metadata.write(f"Requires-Dist: opdock=={opdock.__version__.removesuffix('.0')}\n")
        metadata.write("Requires-Dist: opdock==0.1.0\n")
    (problem,) = site.report()["problems"]
    assert f"test-old 1.0 is for opdock 0.1.0, and this is {opdock.__version__}" in problem


def test_the_report_says_when_ops_go_to_another_backend_than_the_chosen_one(site):
    kernels = "@opdock.hookimpl\ndef opdock_kernels(): return {'grad_norm': len}"
    site.install("npu", good_plugin(100), kernels)
    assert site.report()["choice"][-1].startswith("ops on cpu tensors go to cpu,")
    assert "ops on" not in str(site.report(OPDOCK_DISABLE="cpu")["choice"])


def test_the_report_shows_what_a_driver_said_before_it_crashed_and_where(site):
    site.install("npu", "import os\nprint('firmware fault', flush=True)\nos.abort()")
    shown = site.opdock("report").stdout
    assert "firmware fault" in shown
    assert "Fatal Python error: Aborted" in shown
    assert 'test_npu.py", line 3' in shown
