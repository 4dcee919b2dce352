"""With NVIDIA's real NVRTC, from its wheel, and the stand-in driver built as nvcuda.dll."""

import json
import os
import shutil
import sys

import pytest

from support.tools import lacking

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="tests/gpu covers Linux")


@pytest.fixture
def machine(site):
    """Two cards, and a torch of which there is only its version."""
    driver = os.environ.get("STAND_IN_DRIVER") or lacking("nvcuda.dll, from `make test-windows`")
    (site.folder / "sitecustomize.py").write_text(f"import os; os.add_dll_directory({driver!r})")
    (site.folder / "torch/lib").mkdir(parents=True)
    (site.folder / "torch/__init__.py").write_text("")
    (site.folder / "torch/version.py").write_text("__version__ = '2.9.0'\ncuda = '13.0'")
    site.variables.update(STAND_IN_DEVICES="sm_86 sm_90", CUDA_VISIBLE_DEVICES=None)
    return site


def test_the_driver_gives_the_devices_and_loads_what_nvrtc_builds_once(machine):
    # Users' names are in their paths, and need not be in the system's code page.
    home = machine.folder / "Zoë & 李"
    home.mkdir()
    (home / "kernel.h").write_text('extern "C" __global__ void fill(int* x) { *x = 1; }')
    (home / "fill.cu").write_text('#include "kernel.h"')
    code = """
        import json, os, opdock
        from opdock import build, registry
        from opdock.gpu._driver import Module
        chosen, backend = opdock.get_accelerator(), registry.backend("cuda")
        sources = opdock.Sources(files=[os.environ["SOURCE"]])
        request = build.Request(backend, "fill", sources, chosen.devices[1])
        ours = build.Request(backend, "adam", backend.kernels["adam"], chosen.devices[1]).obtain()
        first, second = request.obtain(), request.obtain()
        driver = registry.ask("cuda", "opdock_gpu_driver", isolated=False)
        Module("adam", driver, ours.path).load(1)
        module = Module("fill", driver, second.path)
        module.load(1)
        try:
            module.load(0)
        except opdock.OpdockError as error:
            refusal = error.found
        devices = [[each.name, each.arch] for each in chosen.devices]
        print(json.dumps([devices, first.toolchain, first.origin, second.origin, refusal]))
    """
    done = machine.run(code, SOURCE=home / "fill.cu", OPDOCK_CACHE_DIR=home / "cache")
    devices, *built, refusal = json.loads(done.stdout)
    assert devices == [["Stand-in 0", "sm_86"], ["Stand-in 1", "sm_90"]]
    assert built == ["nvrtc 13.0", "built", "cached"]
    assert "error 209" in refusal  # a binary for another card


def test_a_driver_that_crashes_costs_only_its_backend(machine):
    code = (
        "import opdock.registry as r; print(opdock.get_accelerator().name, r.backend('cuda').state)"
    )
    done = machine.run(f"import opdock; {code}", STAND_IN_FAULT="cuInit=crash")
    assert done.stdout == "cpu broken\n"


def test_compilers_are_found_where_windows_has_them_and_examined_apart(machine, tmp_path):
    toolkits = tmp_path / "NVIDIA GPU Computing Toolkit/CUDA"
    for path in (
        machine.folder / "torch/lib/nvrtc64_130_0.dll",
        machine.folder / "torch/lib/nvrtc-builtins64_130.dll",
        toolkits / "v12.8/bin/nvrtc64_120_0.dll",
        toolkits / "v12.8/bin/nvrtc-builtins64_128.dll",
        toolkits / "v13.1/bin/x64/nvrtc64_130_0.dll",
        toolkits / "v13.1/bin/nvcc.exe",
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(__file__, path)  # no library
    # Windows sets this variable anew in each process.
    setting = f"import os; os.environ['PROGRAMFILES'] = {str(tmp_path)!r}"
    (machine.folder / "sitecustomize.py").write_text(setting)
    code = """
        import json, opdock.registry
        found = opdock.registry.ask("cuda", "opdock_toolchains")
        print(json.dumps([[each.found, each.version, each.rejected] for each in found]))
    """
    wheel, in_torch, newer, older, nvcc = json.loads(machine.run(code).stdout)
    assert wheel == ["in a wheel", "13.0", ""]
    assert in_torch[:2] == ["inside torch", "13.0"]
    assert "WinError 193" in in_torch[2]
    assert newer == ["on the system", "13", "nvrtc-builtins is not beside it"]
    assert older[1] == "12.8"
    assert "torch was built for 13.0" in older[2]
    assert "only with NVRTC" in nvcc[2]
