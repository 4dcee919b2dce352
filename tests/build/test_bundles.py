import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import opdock
import opdock_cpu
from opdock.build import _bundle, _prebuild
from opdock.cli import main
from opdock_cpu._levels import LEVELS
from support.building import LOOK
from support.programs import ROOT, Site, script
from support.tools import lacking, program


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("builder"))
    (site.folder / "torch.py").write_text("raise SystemExit('building imported torch')")
    site.opdock("build", "grad_norm", "--backend", "cpu", "--out", site.folder / "out")
    return site.folder / "out"


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved here")


def edit(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def edit_items(**fields):
    return lambda bundle: edit(bundle, lambda m: [item.update(fields) for item in m["artifacts"]])


def test_a_moved_bundle_runs_with_no_compiler_and_no_cache(site, bundle):
    code = """
        import opdock, torch
        print(opdock.ops.load("grad_norm").origin, opdock.ops.grad_norm([torch.ones(9)]).item())
    """
    assert site.run(code, OPDOCK_PREBUILT_PATH=bundle, PATH="").stdout == "prebuilt 3.0\n"
    assert not site.cache.exists()


def test_a_package_may_carry_its_bundle_and_is_not_imported_for_it(site, bundle):
    info = site.install("mylib", "")
    (info / "entry_points.txt").write_text("[opdock.bundles]\nmylib = mylib.prebuilt\n")
    shutil.copytree(bundle, site.folder / "mylib/prebuilt")
    (site.folder / "mylib/__init__.py").write_text("raise SystemExit('it was imported')")
    assert site.run(LOOK).stdout == "prebuilt\n"


@pytest.mark.parametrize("target", ["stubbed.prebuilt", "absent.prebuilt", "os:path"])
def test_another_packages_bad_entry_point_costs_only_its_own_bundle(site, bundle, target):
    entries = f"[opdock.bundles]\nbad = {target}\ngood = mylib.prebuilt\n"
    (site.install("mylib", "") / "entry_points.txt").write_text(entries)
    shutil.copytree(bundle, site.folder / "mylib/prebuilt")
    done = site.run("import sys; sys.modules['stubbed'] = type(sys)('stubbed')" + LOOK)
    assert done.stdout == "prebuilt\n"
    assert "the bundle bad of test-mylib 1.0 is passed over" in done.stderr


PUBLISHED = """
import opdock
sources = {{"cpu": opdock.Sources(files=[{!r}])}}
op = opdock.Op("theirs::op(Tensor x) -> Tensor", reference=abs, native=abs, sources=sources)
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('no vendor library')", "no vendor library"),
        ("import os; os.abort()", "SIGABRT"),
        (PUBLISHED.format("/absent.cpp"), "a source file cannot be read"),
        (PUBLISHED.format(__file__), "failed to build"),
    ],
    ids=["raises", "crashes", "has no source", "does not compile"],
)
def test_another_packages_faulty_op_costs_only_itself(site, tmp_path, source, cause):
    entries = "[opdock.ops]\nfaulty = test_theirs:op\n"
    (site.install("theirs", source) / "entry_points.txt").write_text(entries)
    words = "faulty", "grad_norm", "--arch", "cpu=baseline", "--out", tmp_path / "out"
    said = site.opdock("build", *words, status=1).stderr
    assert (cause in said, "could not be built" in said) == (True, True)
    assert [item.op for item in _bundle.read_manifest(tmp_path / "out")] == ["grad_norm"]


def test_building_again_elsewhere_gives_the_same_bytes(site, original, tmp_path):
    for levels in ("baseline", ""):  # the second run extends the first one's bundle
        site.opdock(
            "build", "grad_norm", "--backend", "cpu", "--arch", levels, "--out", tmp_path / "b"
        )
    contents = [
        {f.name: f.read_bytes() for f in each.iterdir()} for each in (original, tmp_path / "b")
    ]
    assert contents[0] == contents[1]


def test_a_bundle_holds_every_level_and_states_its_glibc(original):
    items = json.loads((original / "manifest.json").read_text())["artifacts"]
    assert {item["target"] for item in items} == set(LEVELS[os.uname().machine])
    for item in items:
        table = subprocess.check_output(["objdump", "-T", original / item["file"]], text=True)
        named = [[int(a), int(b)] for a, b in re.findall(r"GLIBC_(\d+)\.(\d+)", table)]
        assert item["needs_runtime"] == max(named, default=[])


DAMAGE = {
    "cannot be read": lambda bundle: (bundle / "manifest.json").write_text("[" * 100_000),
    "larger than 4 MiB": lambda bundle: (bundle / "manifest.json").write_text(" " * (5 << 20)),
    "not an opdock bundle's": lambda bundle: edit(bundle, lambda m: m.pop("kind")),
    "upgrade opdock": lambda bundle: edit(bundle, lambda m: m.update(format=2)),
    "no valid format": lambda bundle: edit(bundle, lambda m: m.update(format=0)),
    "outside the folder": edit_items(file="../" + "0" * 64),
    "is malformed": edit_items(needs_runtime=["13"]),
    "needs runtime version 99.1": edit_items(needs_runtime=[99, 1]),
    "other sources": edit_items(sources="0" * 64),
    "'needs_runtime' of artifact 0": edit_items(needs_runtime=None),
    "'inputs' of artifact 0": edit_items(inputs=["value.h"]),
    "names 'grad_norm' for 'CPU'": edit_items(backend="CPU"),
    "names ' grad_norm.' for 'cpu'": edit_items(op=" grad_norm."),
    "holds riscv64": edit_items(target="riscv64"),
    "missing or damaged": lambda bundle: [file.write_text("x") for file in bundle.glob("*.so")],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bundle_that_cannot_serve_says_why_and_is_passed_over(site, bundle, cause):
    DAMAGE[cause](bundle)
    done = site.run(LOOK, OPDOCK_PREBUILT_PATH=bundle)
    assert (done.stdout, cause in done.stderr) == ("None\n", True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_opens_and_unknown_fields_are_named(site, bundle, encoding):
    edit_items(needs_runtme=[99])(bundle)
    manifest = json.loads((bundle / "manifest.json").read_text()) | {"note": "für uns"}
    text = json.dumps(manifest, indent="\t", ensure_ascii=False)
    (bundle / "manifest.json").write_text(text, encoding, newline="\r\n")
    done = site.run(LOOK, OPDOCK_PREBUILT_PATH=bundle)
    assert done.stdout == "prebuilt\n"
    assert "passed over: 'needs_runtme', 'note'" in done.stderr


def test_a_kernel_that_fits_and_does_not_load_gives_way_to_a_build(site, bundle):
    junk = b"whole, and not a library"
    name = f"{hashlib.sha256(junk).hexdigest()}.so"
    (bundle / name).write_bytes(junk)
    edit_items(file=name)(bundle)
    done = site.run(
        "import opdock; print(opdock.ops.load('grad_norm').origin)", OPDOCK_PREBUILT_PATH=bundle
    )
    assert done.stdout == "built\n"
    assert "the prebuilt grad_norm is passed over" in done.stderr


def test_a_bundle_never_outgrows_what_can_be_read(bundle, monkeypatch):
    before = {file: file.read_bytes() for file in bundle.iterdir()}
    monkeypatch.setattr(_bundle, "MANIFEST_LIMIT", len(before[bundle / "manifest.json"]))
    item = _bundle.read_manifest(bundle)[0]._replace(op="one_more")
    with pytest.raises(opdock.BuildError, match="would be larger"):
        _bundle.write(bundle, [(item, bundle / item.file)])
    assert {file: file.read_bytes() for file in bundle.iterdir()} == before


def test_anothers_manifest_is_never_overwritten(site, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    assert "not an opdock bundle's" in site.opdock("build", "--out", tmp_path, status=1).stderr
    assert (tmp_path / "manifest.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sgd"], "choose from .*adam"),
        (["--arch", "9.0"], "not an instruction level"),
        (["--backend", "generic"], "nothing to build"),
        (["grad_norm", "--wheel", "--name", "Pluggy"], "would replace the package pluggy"),
        (["grad_norm", "--wheel", "--wheel-version", "1-2"], "write it like 1.2"),
        (["grad_norm", "--arch", "rocm = sm_90"], "not a ROCm target"),
    ],
)
def test_a_wrong_request_says_what_would_work(site, words, message):
    assert re.search(message, site.opdock("build", *words, status=1).stderr)


@pytest.mark.slow
def test_it_runs_under_another_torch(site, bundle):
    """.ci/run makes both environments, and there a missing one or an equal torch is a failure."""
    other = ROOT / (".venv" if sys.prefix == str(ROOT / ".venv-cpu") else ".venv-cpu")
    if not (other / "bin/python").exists():
        lacking(f"{other.name}, which `make test-cpu-torch test` makes")
    code = """if True:
        import opdock, torch
        op, rows = opdock.ops.load("grad_norm"), []
        kernel, op.kernel = op.kernel, lambda table: rows.append(len(table)) or kernel(table)
        print(torch.__version__, op.origin, op([torch.ones(9)]).item(), rows)
    """
    variables = site.environment(OPDOCK_PREBUILT_PATH=bundle, OPDOCK_REQUIRE_NATIVE=1, PATH="")
    said = subprocess.check_output([other / "bin/python", "-c", code], env=variables, text=True)
    version, *result = said.split()
    assert result == ["prebuilt", "3.0", "[1]"]
    assert not site.cache.exists()
    assert version.split(".")[:2] != opdock.host.torch_build().version.split(".")[:2]


@pytest.mark.qemu
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="emulates an older x86-64")
def test_it_runs_on_a_processor_without_avx2(site, bundle, tmp_path):
    # The probe's interpreter must be emulated too.
    python = script(
        tmp_path / "python", f'exec {program("qemu-x86_64")} -cpu Nehalem {sys.executable} "$@"'
    )
    code = (
        f"import sys; sys.executable = {str(python)!r}"
        + LOOK
        + """
import array, ctypes, struct
values = array.array("f", [2] * 5000)
columns = [array.array("Q", [each]) for each in (len(values), 0, values.buffer_info()[0], 0)]
kernel = ctypes.CDLL(str(found.path)).opdock_grad_norm
kernel.restype = ctypes.c_double
table = struct.pack("qPPPP", 1, *(each.buffer_info()[0] for each in columns))
print(device.arch, kernel(struct.pack("Pq", 0, 1), table))
"""
    )
    variables = site.environment(OPDOCK_PREBUILT_PATH=bundle, PATH="")
    assert (
        subprocess.check_output([python, "-c", code], env=variables)
        == b"prebuilt\nx86_64 20000.0\n"
    )


def test_deepspeeds_names_stand_for_the_ops_that_do_their_work(tmp_path, caplog):
    words = "cpu_adam", "fused_adam", "async_io", "--arch", "cpu=baseline", "--out", str(tmp_path)
    assert main(["build", *words]) == 0
    assert [item.op for item in _bundle.read_manifest(tmp_path)] == ["adam"]
    assert "async_io has no kernel to build" in caplog.text


def test_a_bundle_that_would_be_empty_is_an_error(tmp_path, capsys):
    assert main(["build", "async_io", "--out", str(tmp_path)]) == 1
    assert "nothing was written" in capsys.readouterr().err


def test_only_an_op_that_torch_serves_is_left_out_for_a_backend_with_no_kernel(caplog):
    class OneKernel:
        opdock_detect = staticmethod(opdock_cpu.opdock_detect)
        opdock_recipes = staticmethod(opdock_cpu.opdock_recipes)

        @opdock.hookimpl
        def opdock_kernels(self):
            return {"adam": opdock_cpu.opdock_kernels()["adam"]}

    with opdock.register_backend("one", OneKernel()):
        requests = _prebuild.plan("one", ["attention", "adam"], "baseline", {}, pytest.fail)
        with pytest.raises(opdock.BuildError, match="one has no sources for 'lion'"):
            _prebuild.plan("one", ["lion", "adam"], "baseline", {}, pytest.fail)
    assert [request.op for request in requests] == ["adam"]
    assert "attention is left out for one" in caplog.text


def test_check_passes_only_what_a_bundle_can_serve_and_builds_nothing(site, bundle):
    def check(*ops, status):
        words = ["build", *ops, "--backend", "cpu", "--check"]
        return site.opdock(*words, status=status, OPDOCK_PREBUILT_PATH=bundle, PATH="")

    site.hide("ziglang")
    levels = len(list(bundle.glob("*.so")))
    assert check("grad_norm", status=0).stdout.count(f": in {bundle}\n") == levels
    assert f"{levels} kernel(s) are in no bundle" in check("grad_norm", "adam", status=1).stderr
    next(bundle.glob("*.so")).write_text("x")
    said = check("grad_norm", status=1).stderr
    assert "missing or damaged" in said
    assert "1 kernel(s) are in no bundle" in said
    edit_items(needs_runtime=[2, 999])(bundle)
    assert "it needs runtime version 2.999" in check("grad_norm", status=1).stderr
    assert not site.cache.exists()


def test_the_report_lists_bundles_and_their_faults(site, bundle, tmp_path):
    report = site.report(OPDOCK_PREBUILT_PATH=os.pathsep.join([f"{bundle}x", str(bundle)]))
    (listed,), (problem,) = report["bundles"], report["problems"]
    assert (listed["folder"], set(listed["kernels"].values())) == (str(bundle), {1})
    assert "OPDOCK_PREBUILT_PATH" in problem
    (op,) = (each for each in report["backends"]["cpu"]["ops"] if each["name"] == "grad_norm")
    assert os.path.dirname(op["file"]) == str(bundle)
    os.unlink(op["file"])
    shown = site.opdock("report", OPDOCK_PREBUILT_PATH=bundle).stdout
    assert f"1 kernel(s) of the bundle {bundle}: its file is missing" in shown


def test_a_kernel_that_this_user_may_not_read_is_not_called_damaged(bundle, monkeypatch):
    monkeypatch.setenv("OPDOCK_PREBUILT_PATH", str(bundle))
    # Root may read anything, so the refusal is simulated.
    monkeypatch.setattr(_bundle._cache, "is_whole", lambda path: False)
    monkeypatch.setattr(os, "access", lambda *_: False)
    _bundle.survey(problems := [])
    assert ["chmod -R a+rX" in each for each in problems] == [True]
