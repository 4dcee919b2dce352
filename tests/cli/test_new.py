"""`opdock new op`, and the life of the package that it writes."""

import json
import re
import subprocess

import pytest

from opdock.cli import main
from support.programs import Site
from support.stand_ins import in_packages, rocm_path


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["new", "op", "my_axpy"]) == 0
    site = Site(folder)
    site.pip_install(folder / "my_axpy")
    return site


@pytest.mark.slow
def test_it_passes_its_own_test(site):
    assert "1 passed" in site.pytest(site.folder.with_name("my_axpy")).stdout


@pytest.mark.slow
def test_it_is_in_report_check_and_bench(site):
    code = """
        import sys
        from opdock.cli import _check, main
        every = _check.check_names  # tests/conformance makes the backend's own checks
        _check.check_names = lambda ops: [each for each in every(ops) if each.startswith("op:")]
        sys.exit(main(["check", "--op", "my_axpy"]))
    """
    assert re.match(r"ok +op:my_axpy", site.run(code, OPDOCK_REQUIRE_NATIVE=1).stdout)
    results = json.loads(site.opdock("bench", "my_axpy", "--json", "--rounds", 1).stdout)["results"]
    assert [each["origin"] for each in results] == ["cached"] * 2
    ops = site.report(OPDOCK_DISABLE="cuda,rocm")["backends"]["cpu"]["ops"]
    assert {op["name"]: op["status"] for op in ops}["my_axpy::my_axpy"] == "cached"


@pytest.mark.slow
def test_one_wheel_holds_it_for_all_three_backends_and_is_found_once_installed(site, tmp_path):
    in_packages("nvidia/*/lib/libnvrtc.so.*")
    words = [
        "build",
        "my_axpy",
        "--backend",
        "cpu,cuda",
        "--backend",
        "rocm",
        "--wheel",
        "--name",
        "my-kernels",
    ]
    words += ["--arch", "cuda=9.0", "--arch", "rocm=gfx942", "--wheel-version", "2.1+cu13"]
    for folder in ("a", "b"):
        cache = tmp_path / f"cache {folder}"
        site.opdock(
            *words, "--out", tmp_path / folder, ROCM_PATH=rocm_path(), OPDOCK_CACHE_DIR=cache
        )
    first, second = sorted(tmp_path.glob("*/my_kernels-2.1+cu13-*.whl"))
    assert first.read_bytes() == second.read_bytes()

    user = Site(tmp_path)
    user.pip_install(first)
    manifest = json.loads((user.folder / "my_kernels/manifest.json").read_text())
    assert {item["backend"] for item in manifest["artifacts"]} == {"cpu", "cuda", "rocm"}
    code = """
        import opdock, torch
        op = opdock.get_accelerator().load_op("my_axpy")
        print(op.origin, op(torch.ones(1), torch.ones(1), 2).item())
    """
    assert (
        user.run(code, PATH="", PYTHONPATH=f"{user.folder}:{site.folder}").stdout
        == "prebuilt 3.0\n"
    )


@pytest.mark.slow
def test_bench_catches_a_wrong_kernel(site, tmp_path):
    copy = Site(tmp_path)
    subprocess.run(["cp", "-r", *site.folder.glob("my_axpy*"), copy.folder], check=True)
    kernel = copy.folder / "my_axpy/kernel.cpp"
    kernel.write_text(kernel.read_text().replace("+ a.y", "- a.y"))
    done = copy.opdock("bench", "my_axpy", status=1)
    assert "my_axpy::my_axpy differs from its reference" in done.stderr


@pytest.mark.slow
def test_a_package_that_crashes_on_import_does_not_end_the_report(tmp_path):
    site = Site(tmp_path)
    info = site.install("bad", "import os; print('hello', flush=True); os.abort()")
    (info / "entry_points.txt").write_text("[opdock.ops]\nbad = test_bad:op\n")
    report = site.report(OPDOCK_DISABLE="cuda,rocm")
    assert report["accelerator"] == "cpu"
    assert "SIGABRT" in report["problems"][0]


@pytest.mark.parametrize(
    "name", ["My-Op", "9lives", "class", "../up", "json", "torch", "adam", "name", "here"]
)
def test_a_bad_or_taken_name_writes_nothing(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert main(["new", "op", name]) == 1
    assert "fix:" in capsys.readouterr().err
    assert [each.name for each in tmp_path.rglob("*")] == ["here"]


def test_the_name_of_another_packages_op_is_taken(tmp_path):
    site = Site(tmp_path)
    (site.install("ops", "") / "entry_points.txt").write_text("[opdock.ops]\nsnake = test_ops:op\n")
    assert "taken by an op" in site.opdock("new", "op", "snake", status=1, cwd=tmp_path).stderr


def test_a_target_list_must_say_which_of_several_backends_it_is_for(capsys):
    assert main(["build", "--backend", "cuda,rocm", "--arch", "9.0"]) == 1
    assert "--arch BACKEND=LIST" in capsys.readouterr().err
