"""Toolkits in each layout, as empty files: a search starts and loads nothing."""

import sys

import pytest

from opdock import host
from opdock_cuda import _search


def toolkit(root, version, libraries, headers="include"):
    major, minor = version
    files = {
        "bin/nvcc": "",
        f"{libraries}/libnvrtc.so.{major}": "",
        f"{libraries}/libnvrtc-builtins.so.{major}.{minor}": "",
        f"{headers}/cuda_runtime_api.h": f"#define CUDART_VERSION  {major * 1000 + minor * 10}",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    return root


@pytest.fixture
def machine(tmp_path, monkeypatch):
    root = tmp_path / "a [machine]"
    toolkit(root / "site/nvidia/cu13", (13, 0), "lib")
    toolkit(root / "conda", (12, 9), "targets/x86_64-linux/lib", "targets/x86_64-linux/include")
    toolkit(tmp_path / "system", (13, 2), "lib64")
    torch = host.TorchBuild(version="2.9", folder=str(root / "site/torch"), cuda="13.0")
    monkeypatch.setattr(host, "torch_build", lambda: torch)
    monkeypatch.setattr(_search, "SYSTEM_ROOTS", [str(tmp_path / "system")])
    monkeypatch.setattr(sys, "prefix", str(root / "conda"))
    monkeypatch.setattr(sys, "path", [])
    for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "PATH"):
        monkeypatch.setenv(name, "")
    return root


def usable():
    return [each.title for each in _search.compilers() if not each.rejected]


def test_nvrtc_comes_first_and_another_major_is_rejected_with_its_reason(machine):
    assert usable() == ["nvrtc 13.0", "nvrtc 13.2", "nvcc 13.0", "nvcc 13.2"]
    rejected = {each.title: each.rejected for each in _search.compilers() if each.rejected}
    assert set(rejected) == {"nvrtc 12.9", "nvcc 12.9"}
    assert "torch was built for 13.0; name it in CUDA_HOME" in rejected["nvcc 12.9"]


def test_the_users_variable_comes_before_torchs_major(machine, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(machine / "conda"))
    assert usable()[:3] == ["nvrtc 12.9", "nvcc 12.9", "nvrtc 13.0"]


def test_a_cuda_home_with_no_compiler_is_passed_over(machine, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(machine))
    assert "neither NVRTC nor bin/nvcc" in _search.compilers()[0].rejected
    assert usable()[0] == "nvrtc 13.0"


def test_nvrtc_without_its_builtins_is_rejected(machine):
    (machine / "site/nvidia/cu13/lib/libnvrtc-builtins.so.13.0").unlink()
    assert "builtins" in _search.compilers()[0].rejected
