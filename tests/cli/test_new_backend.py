"""`opdock new backend`, and the life of the package that it writes."""

from pathlib import Path

import pytest

from opdock.cli import main
from support.programs import Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["new", "backend", "my_npu"]) == 0
    site = Site(folder)
    site.pip_install(folder / "my_npu")
    return site


@pytest.mark.slow
def test_it_passes_opdock_check_as_it_stands_with_no_pytest_and_no_compiler(site, tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError('pytest is not installed')")
    text = site.opdock("check", "my_npu", PATH="", PYTHONPATH=f"{tmp_path}:{site.folder}").stdout
    assert "grad_norm on cpu (plugin)" in text
    assert "adam on cpu (reference)" in text


@pytest.mark.slow
def test_it_passes_its_own_tests(site):
    words = [str(site.folder.with_name("my_npu")), "-k", "silence or opdock_detect"]
    done = site.run(f"import pytest; raise SystemExit(pytest.main({words!r}))", cwd=site.folder)
    assert "2 passed" in done.stdout


@pytest.mark.slow
def test_it_is_chosen_only_by_name(site):
    code = """
        from opdock import get_accelerator, registry
        print(get_accelerator().name, registry.backend_for("cpu").name)
    """
    assert site.run(code).stdout == "cpu cpu\n"
    assert site.run(code, OPDOCK_ACCELERATOR="my_npu").stdout == "my_npu cpu\n"
    assert site.run(code, OPDOCK_DISABLE="cpu").stdout.startswith("generic ")


@pytest.mark.slow
def test_its_name_is_then_taken_and_no_other_package_can_take_it(site, tmp_path):
    refusal = site.opdock("new", "backend", "my_npu", status=1, cwd=tmp_path).stderr
    assert "taken by the backend of opdock-my-npu 0.1.0" in refusal
    rival = Site(tmp_path)
    rival.install("my_npu", "", distribution="a-rival")
    code = "from opdock import registry; print(registry.backend('my_npu').provider)"
    done = rival.run(code, PYTHONPATH=f"{rival.folder}:{site.folder}")
    assert done.stdout == "opdock-my-npu 0.1.0\n"


@pytest.mark.parametrize(
    "name", ["My-Npu", "9lives", "class", "../up", "a b", "", "npu\n", "cuda", "xpu", "generic"]
)
def test_a_bad_or_taken_name_writes_nothing(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "backend", name]) == 1
    assert "fix:" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("place", ["mine", "mine/pyproject.toml"])
def test_it_never_overwrites(tmp_path, monkeypatch, capsys, place):
    monkeypatch.chdir(tmp_path)
    Path(place).parent.mkdir(exist_ok=True)
    Path(place).write_text("precious")
    assert main(["new", "backend", "mine"]) == 1
    assert "File exists" in capsys.readouterr().err
    assert [each.read_text() for each in tmp_path.rglob("*") if each.is_file()] == ["precious"]


def test_a_failure_half_way_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "backend", "n" * 250]) == 1  # fits a folder's name, but not with opdock_
    assert "File name too long" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
