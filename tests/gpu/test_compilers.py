"""The real compilers, with no GPU. These show that kernels compile, and what they compile to."""

import json
import os
import re
import shlex
import subprocess

import pytest

from opdock import gpu
from support.programs import ROOT, script
from support.stand_ins import cuda_is_at_least, in_packages, need_cuda_13, rocm_path
from support.tools import program

pytestmark = pytest.mark.slow
OPS = set(gpu.kernel_sources(ROOT / "csrc/gpu"))
WITH_AN_EXPONENTIAL = {"swiglu", "bias_gelu", "scaled_masked_softmax", "linear_cross_entropy"}
ROWS = {*WITH_AN_EXPONENTIAL, "rms_norm", "layer_norm", "rotary_embedding"}
# The most registers that leave room for 1,024 threads in a multiprocessor, or else for 512.
REGISTERS = {"swiglu": 64, "quantize": 64, "dequantize": 64, "grad_norm": 64, None: 128}


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def build(site, vendor, *words, **variables):
    """With nothing on PATH unless asked: no toolkit's programs, and no host compiler."""
    folder = site.cache.with_name("bundle")
    variables = {"PATH": "", "CUDA_HOME": None, "ROCM_PATH": None} | variables
    site.opdock("build", "--backend", vendor, "--out", folder, *words, **variables)
    items = json.loads((folder / "manifest.json").read_text())["artifacts"]
    return [item | {"file": folder / item["file"]} for item in items]


@pytest.fixture
def shared_cache(site):
    """The emulated runs need some of the same binaries."""
    site.variables["OPDOCK_CACHE_DIR"] = os.environ["OPDOCK_CACHE_DIR"]


@pytest.mark.usefixtures("shared_cache")
def test_nvrtc_builds_every_kernel_with_wide_accesses_and_no_spills(site):
    cuobjdump = in_packages("nvidia/*/bin/cuobjdump")
    newest = 120 if cuda_is_at_least(12, 8) else 89
    items = build(site, "cuda", "--arch", f"{newest / 10} 8.0,sm_90")
    assert {(i["op"], i["target"]) for i in items} == {
        (op, f"sm_{n}") for op in OPS for n in (80, 90, newest)
    }
    for item in items:
        assert item["toolchain"].startswith("nvrtc")
        code = output(cuobjdump.with_name("nvdisasm"), "--print-code", "-ndf", item["file"])
        number = item["target"].removeprefix("sm_")
        assert re.search(rf"(\.target\s+sm_| EF_CUDA_SM){number}\b", code)  # as 13 and 12 say it
        assert re.search(r"\bLDG?\.E\.128", code)
        assert item["op"] != "adam" or re.search(r"\bSTG?\.E\.128", code)
        usage = output(cuobjdump, "--dump-resource-usage", item["file"])
        assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", usage)) == {"0"}
        registers = max(map(int, re.findall(r"REG:(\d+)", usage)))
        assert registers <= REGISTERS.get(item["op"], REGISTERS[None]), item
        assert item["op"] not in {*ROWS, "adam"} or re.search(r"F2FP\.BF16", code)
        assert item["op"] not in WITH_AN_EXPONENTIAL or "MUFU.EX2" in code


def amd_figures(path, name):
    """From the code object's MessagePack notes, where a small number is one byte."""
    return {
        match[0] for match in re.findall(re.escape(name.encode()) + b"(.)", path.read_bytes(), re.S)
    }


@pytest.mark.usefixtures("shared_cache")
def test_hiprtc_builds_every_kernel_with_no_spills(site):
    items = build(site, "rocm", "--arch", "gfx90a;gfx942;gfx1100", ROCM_PATH=rocm_path())
    assert len(items) == 3 * len(OPS)
    for item in items:
        assert item["toolchain"].startswith("hiprtc")
        assert f"amdhsa--{item['target']}".encode() in item["file"].read_bytes()
        assert amd_figures(item["file"], ".wavefront_size") == {
            32 if item["target"] == "gfx1100" else 64
        }
        for figure in (".private_segment_fixed_size", ".vgpr_spill_count", ".sgpr_spill_count"):
            assert amd_figures(item["file"], figure) == {0}, (item, figure)
        code = output(rocm_path() / "bin/llvm-objdump", "-d", item["file"])
        assert re.search(r"global_load_(dwordx4|b128)", code)
        assert item["op"] != "adam" or re.search(r"global_store_(dwordx4|b128)", code)
        assert item["op"] not in WITH_AN_EXPONENTIAL or "v_exp_f32" in code
        assert not re.search(r"\bflat_(load|store)", code) or item["op"] not in ROWS
        descriptors = output(rocm_path() / "bin/llvm-objdump", "-D", "-j", ".rodata", item["file"])
        if item["target"] != "gfx1100":  # whose descriptors this llvm-objdump cannot decode
            assert set(re.findall(r"user_sgpr_dispatch_ptr (\d)", descriptors)) == {"0"}, item


@pytest.mark.usefixtures("shared_cache")
def test_the_manuals_commands_make_one_bundle_for_both_vendors(site, tmp_path):
    for line in re.findall(r"^opdock (build .*)", (ROOT / "docs/gpu.md").read_text(), re.M):
        site.opdock(*shlex.split(line), cwd=tmp_path, ROCM_PATH=rocm_path())
    items = json.loads((tmp_path / "kernels/manifest.json").read_text())["artifacts"]
    assert {item["target"] for item in items} == {"sm_80", "sm_90", "compute_90", "gfx942"}


def test_a_named_nvcc_builds_adam_even_if_nvrtcs_is_cached(site, tmp_path):
    build(site, "cuda", "adam", "--arch", "8.6", PATH=os.defpath)
    wrapper = tmp_path / "a toolkit/bin/nvcc"
    wrapper.parent.mkdir(parents=True)
    script(wrapper, f'exec {in_packages("nvidia/*/bin/nvcc")} "$@"')
    toolkit = {"CUDA_HOME": wrapper.parents[1], "PATH": os.defpath}
    items = build(site, "cuda", "adam", "--arch", "8.6+PTX", **toolkit)
    assert {(item["toolchain"][:4], item["target"]) for item in items} == {
        ("nvcc", "sm_86"),
        ("nvcc", "compute_86"),
    }
    assert all(
        item["target"].replace("compute", "sm").encode() in item["file"].read_bytes()
        for item in items
    )


def test_a_host_compiler_that_nvcc_refuses_is_reported(site, tmp_path):
    need_cuda_13()
    too_new = script(tmp_path / "g++", 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')
    toolchains = site.report(CUDAHOSTCXX=too_new)["backends"]["cuda"]["toolchains"]
    verdicts = {
        each["name"]: each["rejected"] for each in toolchains if each["found"] == "in a wheel"
    }
    assert verdicts["nvrtc"] == ""
    assert "unsupported GNU version" in verdicts["nvcc"]


def test_a_plain_clang_builds_for_rocm(site):
    program("clang++"), program("ld.lld")
    items = build(site, "rocm", "adam", "--arch", "gfx90a:xnack-", PATH=os.defpath)
    assert {item["toolchain"] for item in items} == {"clang"}
    assert all(b"gfx90a:xnack-" in item["file"].read_bytes() for item in items)


@pytest.mark.usefixtures("shared_cache")
def test_with_no_gpu_and_no_list_the_default_set_is_what_the_compiler_supports(site):
    targets = [item["target"] for item in build(site, "rocm", "grad_norm", ROCM_PATH=rocm_path())]
    assert {"gfx90a", "gfx942", "gfx1100"} < set(targets)


def test_the_default_is_the_visible_devices_even_beside_a_list_for_another_vendor(site, stand_ins):
    shown = stand_ins.install(site.folder, "cuda", "sm_89 sm_75 sm_89")
    items = build(site, "cuda", "grad_norm", PYTORCH_ROCM_ARCH="gfx942", **shown)
    assert [item["target"] for item in items] == ["sm_75", "sm_89"]


def test_a_stub_driver_is_no_obstacle_to_building(site, stand_ins):
    shown = stand_ins.install(site.folder, "cuda", "") | {"STAND_IN_FAULT": "cuInit=34"}
    (item,) = build(site, "cuda", "grad_norm", TORCH_CUDA_ARCH_LIST="9.0a", **shown)
    assert item["target"] == "sm_90a"


@pytest.mark.parametrize(
    ("vendor", "variables", "message"),
    [
        ("cuda", {"TORCH_CUDA_ARCH_LIST": "3.5;8.0;8.6"}, r"can target sm_35\n.*nvrtc .* sm_80"),
        ("cuda", {"TORCH_CUDA_ARCH_LIST": "8.6;rm -rf"}, "'rm' is not a CUDA target .from TORCH"),
        ("rocm", {"PYTORCH_ROCM_ARCH": "gfx999"}, r"can target gfx999\n.*hiprtc .* gfx942"),
    ],
)
def test_a_target_that_cannot_be_built_is_refused_with_what_can(site, vendor, variables, message):
    done = site.opdock("build", "--backend", vendor, status=1, ROCM_PATH=rocm_path(), **variables)
    assert re.search(message, done.stderr)
    assert not site.cache.exists()


def test_library_versions_are_torchs():
    import torch

    from opdock import registry

    in_packages("nvidia/nccl")
    found = registry.ask("cuda", "opdock_libraries")
    assert found["nccl"] == ".".join(map(str, torch.cuda.nccl.version()))
    major, minor, patch = map(int, found["cudnn"].split("."))
    assert major * 10000 + minor * 100 + patch == torch._C._cudnn.getVersionInt()
