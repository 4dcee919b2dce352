"""Bundles and wheels for other systems. Their libraries are read here, and not run."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import opdock
from opdock import build, registry
from opdock.build import _bundle, _platforms, _prebuild, _wheel
from opdock.cli import main
from opdock.ops._arguments import _records
from opdock_cpu._platforms import PLATFORMS
from support.building import LOOK
from support.programs import ROOT
from support.tools import package, program

pytestmark = pytest.mark.skipif(_platforms.current() != "linux-x86_64", reason="builds from there")

#: grad_norm, at the baseline of each platform.
SAMPLE = ROOT / "tests/stored/built-in-platforms"
FORMATS = {
    "linux-x86_64": "elf64-x86-64",
    "linux-aarch64": "elf64-littleaarch64",
    "macos-arm64": "mach-o arm64",
    "windows-x86_64": "coff-x86-64",
}


def objdump(*words):
    return subprocess.check_output([program("llvm-objdump"), *words], text=True)


def format_of(library):
    return re.search(r"file format (.*)", objdump("-h", library))[1]


def kernels_in(bundle):
    return [(item, bundle / item.file) for item in _bundle.read_manifest(bundle)]


def only(platform, folder):
    kept = [each for each in kernels_in(SAMPLE) if _platforms.of_library(each[1]) == platform]
    _bundle.write(folder, kept)
    return folder


@pytest.fixture(autouse=True, scope="module")
def _ziglang():
    package("ziglang")


def test_the_plugin_builds_for_every_platform_that_has_a_tag():
    assert list(PLATFORMS) == list(_platforms.WHEEL_TAGS) == list(FORMATS)


def test_one_bundle_holds_every_platform_and_this_one_is_taken(site, tmp_path):
    for platforms in (["macos-arm64,linux-aarch64"], ["windows-x86_64", "Linux-x86_64"], ["all"]):
        words = [word for each in platforms for word in ("--platform", each)]
        assert main(["build", "grad_norm", "--arch=baseline", *words, f"--out={tmp_path}/b"]) == 0
    found = [
        (_platforms.of_library(path), format_of(path)) for _, path in kernels_in(tmp_path / "b")
    ]
    assert sorted(found) == sorted(FORMATS.items())
    for bundle in (tmp_path / "b", SAMPLE):
        code = """
            import opdock, torch
            print(opdock.ops.load("grad_norm").origin, opdock.ops.grad_norm([torch.ones(9)]).item())
        """
        done = site.run(code, OPDOCK_PREBUILT_PATH=bundle, CXX="none")
        assert (done.stdout, "opdock" in done.stderr) == ("prebuilt 3.0\n", False)


def test_a_damaged_kernel_is_replaced_and_the_other_platforms_stay(tmp_path):
    bundle = shutil.copytree(SAMPLE, tmp_path / "bundle")
    next(bundle.glob("*.dll")).write_text("cut")
    words = ["--platform", "windows-x86_64", "--arch", "baseline", "--out", str(bundle)]
    assert main(["build", "grad_norm", *words]) == 0
    assert sorted(format_of(path) for _, path in kernels_in(bundle)) == sorted(FORMATS.values())


@pytest.mark.parametrize("platform", list(FORMATS)[1:])
def test_a_bundle_for_another_system_is_passed_over_with_the_reason(site, tmp_path, platform):
    bundle = only(platform, tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["artifacts"][0]["target"] = "x86_64"  # the file itself is believed
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    done = site.run(LOOK, OPDOCK_PREBUILT_PATH=bundle)
    assert done.stdout == "None\n"
    assert f"{bundle} is for {platform}, and this machine is linux-x86_64" in done.stderr


def test_a_bundle_of_the_first_release_is_for_linux_alone(monkeypatch, caplog):
    monkeypatch.setenv("OPDOCK_PREBUILT_PATH", str(ROOT / "tests/stored/built-in-0.1"))
    device = opdock.Device(index=0, name="a PC", arch="avx2", targets=["avx2", "x86_64"])
    assert _bundle.find("cpu", "adam", "revision 1", [], device)
    monkeypatch.setattr(_platforms, "current", lambda: "windows-x86_64")
    assert not _bundle.find("cpu", "adam", "revision 1", [], device)
    assert "is for linux-x86_64, and this machine is windows-x86_64" in caplog.text


def test_a_level_that_the_processor_lacks_is_passed_over(tmp_path, monkeypatch, caplog):
    item, path = kernels_in(only("linux-x86_64", tmp_path / "one"))[0]
    _bundle.write(tmp_path / "new", [(item._replace(target="avx512"), path)])
    monkeypatch.setenv("OPDOCK_PREBUILT_PATH", str(tmp_path / "new"))
    device = opdock.Device(index=0, name="a PC", arch="avx2", targets=["avx2", "x86_64"])
    assert not _bundle.find("cpu", "grad_norm", "revision 1", [], device)
    assert "holds avx512, and a PC runs avx2, x86_64" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--platform", "win_amd64"], f"(?s)'win_amd64'.*choose from {', '.join(FORMATS)}"),
        (["--platform", ""], "no platform named ''"),
        (["--platform", "macos-arm64", "--arch", "avx2"], "(?s)level of aarch64.*neon"),
        (["--into", "absent-1-py3-none-any.whl"], "it cannot be read"),
        (["--into", __file__], "it cannot be read"),
    ],
)
def test_a_wrong_request_says_what_would_work(capsys, words, message):
    assert main(["build", "grad_norm", *words]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_another_platform_needs_the_compiler_extra(site):
    site.hide("ziglang")
    said = site.opdock("build", "adam", "--platform", "macos-arm64", status=1).stderr
    assert re.search(r"(?s)ziglang, which is not installed.*pip install .ziglang", said)


def test_a_library_for_this_machine_is_never_shipped_for_another():
    cpu, faults = registry.backend("cpu"), []
    request = build.Request(cpu, "grad_norm", cpu.kernels["grad_norm"], "x86_64")
    assert not list(_prebuild.build_all([request], lambda *a: faults.append(a), ["macos-arm64"]))
    assert "built a library for linux-x86_64" in str(faults[0][1])


@pytest.mark.slow
def test_every_macos_library_has_the_format_and_symbols_that_macos_needs():
    cpu = registry.backend("cpu")
    requests = _prebuild.plan("cpu", [], "neon", {}, pytest.fail, ["macos-arm64"])
    built = list(_prebuild.build_all(requests, lambda op, error: pytest.fail(str(error))))
    assert [request.op for request, _ in built] == list(cpu.kernels)
    for request, artifact in built:
        headers = objdump("--macho", "--private-headers", artifact.path)
        assert re.search(r"ARM64 +ALL +0x00 +DYLIB .*NOUNDEFS.*TWOLEVEL", headers)
        assert re.search(
            r"platform macos\n.*\n? *minos 11\.0\n", headers
        )  # as the wheel's tag says
        assert "LC_CODE_SIGNATURE" in headers  # Apple's processors load nothing unsigned
        needed = re.findall(r"LC_LOAD_\w*DYLIB\n.*\n +name (\S+)", headers)
        assert needed == ["/usr/lib/libSystem.B.dylib"]

        linux = build.Request(cpu, request.op, cpu.kernels[request.op], "avx2").obtain().path
        expected = re.findall(r"\.text.* (opdock_\w+)$", objdump("-T", linux), re.MULTILINE)
        exports = re.findall(r" _(opdock_\w+)", objdump("--macho", "--exports-trie", artifact.path))
        assert {name for name in exports if "_signature_" not in name} == set(expected) != set()
        assert set(_records(artifact.path.read_bytes())) == set(_records(linux.read_bytes()))


# Wheels


def pure_wheel(folder, name="my_lib-1.0-py2.py3-none-any.whl", **files):
    info = "my_lib-1.0.dist-info"
    files = {
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: my-lib\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n\n",
        f"{info}/entry_points.txt": "[console_scripts]\nmine = my_lib:main",
        f"{info}/RECORD": "",
        **files,
    }
    with zipfile.ZipFile(folder / name, "w") as archive:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (0o100755 if path.endswith(".sh") else 0o100644) << 16
            archive.writestr(entry, text)
    return folder / name


def add_kernels(wheel, platform):
    words = ["grad_norm", "--arch", "baseline", "--platform", platform, "--into", str(wheel)]
    return main(["build", *words])


def test_a_library_gets_a_wheel_for_each_platform_and_keeps_its_pure_one(tmp_path):
    pure = pure_wheel(tmp_path, **{"my_lib/__init__.py": "", "my_lib/a,b.sh": "true"})
    before = pure.read_bytes()
    assert add_kernels(pure, "all") == 0
    assert pure.read_bytes() == before
    for platform, tag in _platforms.WHEEL_TAGS.items():
        with zipfile.ZipFile(tmp_path / f"my_lib-1.0-py2.py3-none-{tag}.whl") as archive:
            archive.extractall(tmp_path / platform)
            assert archive.getinfo("my_lib/a,b.sh").external_attr >> 16 == 0o100755
            names = archive.namelist()
        ((_, library),) = kernels_in(tmp_path / platform / "my_lib/prebuilt_kernels")
        assert format_of(library) == FORMATS[platform]
        info = tmp_path / platform / "my_lib-1.0.dist-info"
        tags = {f"{python}-none-{each}" for python in ("py2", "py3") for each in tag.split(".")}
        assert set(re.findall("Tag: (.*)", (info / "WHEEL").read_text())) == tags
        assert [row[0] for row in csv.reader((info / "RECORD").read_text().splitlines())] == names
        assert "mine = my_lib:main\n" in (info / "entry_points.txt").read_text()


def test_a_wheel_whose_sources_are_not_the_installed_ones_is_refused(tmp_path, capsys):
    source = Path(registry.backend("cpu").kernels["grad_norm"].files[0])
    name = f"{source.parent.name}/{source.name}"
    assert add_kernels(pure_wheel(tmp_path, **{name: "// edited"}), "linux-x86_64") == 1
    assert "--force-reinstall" in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 1
    assert add_kernels(pure_wheel(tmp_path, **{name: source.read_text()}), "linux-x86_64") == 0


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_auditwheel_agrees_with_a_linux_wheels_tag(tmp_path, machine):
    package("auditwheel")
    words = ["--platform", f"linux-{machine}", "--arch", "baseline", "--wheel", f"--out={tmp_path}"]
    assert main(["build", "swiglu", *words]) == 0
    (wheel,) = tmp_path.glob(f"*.manylinux_2_17_{machine}.whl")
    said = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    said = " ".join(said.split())
    assert f'consistent with the following platform tag: "manylinux_2_17_{machine}"' in said


@pytest.mark.parametrize("module", ["my_lib/__init__.py", "other/__init__.py", "my_lib.py"])
def test_pip_takes_this_platforms_wheel_and_its_kernels_are_found(site, tmp_path, module):
    pure = pure_wheel(tmp_path, **{module: "raise SystemExit('it was imported')"})
    assert add_kernels(pure, "all") == 0
    options = ["--no-index", "--no-compile", "--find-links", tmp_path, "--target", site.folder]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, "my-lib"], check=True)
    assert site.run(LOOK).stdout == "prebuilt\n"


def test_a_wheel_built_for_this_machine_alone_promises_no_more(tmp_path):
    assert main(["build", "grad_norm", "--arch=cpu=baseline", "--wheel", f"--out={tmp_path}"]) == 0
    assert [name.rpartition("-")[2] for name in os.listdir(tmp_path)] == ["linux_x86_64.whl"]


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("my_lib-1.0-py3-none-win_amd64.whl", [], "for one platform already"),
        ("my_lib-1.0-py3-none-any.whl", ["other-1.dist-info/WHEEL"], "it is not a wheel"),
        ("my_lib-1.0-py3-none-any.whl", ["my_lib/prebuilt_kernels.py"], "prebuilt_kernels already"),
    ],
)
def test_a_wheel_that_cannot_take_kernels_is_refused(tmp_path, name, files, cause):
    wheel = pure_wheel(tmp_path, name, **dict.fromkeys(["my_lib/__init__.py", *files], ""))
    with pytest.raises(opdock.BuildError, match=cause):
        _wheel.read_package(wheel)


def test_the_wheel_that_is_read_is_never_replaced(tmp_path):
    """Device code alone leaves a wheel pure, and so under its old name."""
    pure = pure_wheel(tmp_path, **{"my_lib/__init__.py": ""})
    with pytest.raises(opdock.BuildError, match="would be replaced"):
        _wheel.write(
            _wheel.read_package(pure), ROOT / "tests/stored/built-in-0.1-cuda", tmp_path, True
        )
