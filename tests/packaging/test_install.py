"""Each way to install runs the main job with the checkout gone."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from opdock.build import _platforms
from support.programs import ROOT
from support.tools import package

pytestmark = pytest.mark.slow

MAIN_JOB = """
import sys, torch, opdock, opdock_cpu
assert opdock.__file__.startswith(sys.prefix) and opdock_cpu.__file__.startswith(sys.prefix)
p = torch.ones(9); p.grad = torch.ones(9)
opdock.optim.AdamW([p], lr=0.5, weight_decay=0, max_grad_norm=1.0).step()
torch.testing.assert_close(p, torch.full((9,), 0.5))
assert opdock.get_accelerator().load_op("adam").native
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    ignore = shutil.ignore_patterns(".*", "dist", "tests", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignore)
    return folder


@pytest.fixture
def python(tmp_path):
    """A new environment that borrows this one's packages, all but opdock's."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if "opdock" not in entry.name:
            (borrowed / entry.name).symlink_to(entry.path)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    return tmp_path / "env/bin/python"


def install(python, *what):
    # With no index, nothing can come from one.
    run(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-compile", *what)


def from_path(python, checkout):
    install(python, f"{checkout}[cpu]")


def from_core(python, checkout):
    install(python, f"{checkout}/core[cpu]")


def from_git(python, checkout):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *words, cwd=checkout)
    install(python, f"opdock[cpu] @ git+{checkout.as_uri().replace('://', '://localhost')}")
    # pip has deleted its clone, so what was recorded must lead back to the repository.
    (plugin,) = re.findall("^opdock-cpu .*", run(python, "-m", "pip", "freeze"), re.M)
    assert re.search(r"git\+file:.*checkout@\w{40}#subdirectory=plugins/cpu", plugin)


def from_wheels(python, checkout):
    dist = checkout / "dist"
    for project in (checkout, *checkout.glob("plugins/*")):  # each wheel is built from its sdist
        command = [python, "-m", "build", "--no-isolation", "--outdir", dist, project]
        run(*command, env={**os.environ, "OPDOCK_RELEASE": "1"})
    for wheel in dist.glob("opdock_*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            kernels = {name.partition("/kernels/")[2] for name in archive.namelist()}
        assert kernels & {"grad_norm.cpp", "grad_norm.cu"}
        assert kernels >= {f"common/{name}" for name in os.listdir(checkout / "csrc/common")}
    (core,) = dist.glob("opdock-*.whl")
    install(python, "--find-links", dist, f"{core}[cpu]")


@pytest.mark.parametrize("way", [from_path, from_core, from_git, from_wheels])
def test_the_main_job_runs_with_the_checkout_gone(python, checkout, tmp_path, way):
    way(python, checkout)
    shutil.rmtree(checkout)
    run(python, "-c", MAIN_JOB, cwd=tmp_path, env={**os.environ, "OPDOCK_REQUIRE_NATIVE": "1"})


def test_with_a_platform_wheel_the_main_job_builds_nothing(python, checkout, tmp_path):
    """As `make dist` writes it, but with only the kernels that the job needs."""
    package("ziglang")
    dist = tmp_path / "dist"
    for project in (checkout, checkout / "plugins/cpu"):
        command = [python, "-m", "build", "--no-isolation", "--wheel", "--outdir", dist, project]
        run(*command, env={**os.environ, "OPDOCK_RELEASE": "1"})
    (core,), (pure,) = dist.glob("opdock-*.whl"), dist.glob("opdock_cpu-*.whl")
    words = ["--platform", _platforms.current(), "--arch", "baseline", "--into", pure]
    run(sys.executable, "-m", "opdock", "build", "adam", "grad_norm", *words)
    install(python, "--find-links", dist, f"{core}[compiler]")  # which brings cpu, and stays idle
    shutil.rmtree(checkout)
    job = f"{MAIN_JOB}print(*(opdock.ops.load(op).origin for op in ('adam', 'grad_norm')))"
    variables = {"PATH": "", "OPDOCK_CACHE_DIR": str(tmp_path / "cache")}
    assert run(python, "-c", job, cwd=tmp_path, env=variables) == "prebuilt prebuilt\n"
    assert not (tmp_path / "cache").exists()


def test_the_simulated_gpu_runs_from_its_wheel(python, checkout, tmp_path):
    install(python, f"{checkout}[sim]")
    shutil.rmtree(checkout)
    job = MAIN_JOB.replace("p = torch", "torch.set_default_device(device); p = torch")
    job = f"import opdock; device = opdock.get_accelerator().torch_device()\n{job}print(p.device)"
    variables = {**os.environ, "OPDOCK_REQUIRE_NATIVE": "1", "OPDOCK_ACCELERATOR": "sim"}
    assert run(python, "-c", job, cwd=tmp_path, env=variables) == "sim:0\n"


def test_opdock_alone_works_and_names_the_extras(python, checkout):
    install(python, checkout)
    report = run(python.with_name("opdock"), "report")
    assert "accelerator  generic" in report
    assert "add an extra (cpu" in report


@pytest.mark.parametrize(
    ("project", "link"),
    [
        (".", "core/opdock/include"),
        ("plugins/cpu", "opdock_cpu/kernels"),
        ("plugins/cuda", "opdock_cuda/kernels/common"),
    ],
)
def test_a_checkout_without_symlinks_does_not_build(checkout, project, link):
    path = checkout / project / link
    target = os.readlink(path)
    path.unlink()
    path.write_text(target)
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel", checkout / project]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert link in done.stdout + done.stderr
