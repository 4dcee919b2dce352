"""What is asked of each release of the compiler. A script stands in for nvcc."""

import pytest

import opdock
from opdock import gpu
from opdock_cuda import _search, opdock_recipes, opdock_targets
from support.programs import script

CUDA_12_8 = (12, 8), (50, 61, 75, 80, 86, 89, 90, 100, 120)
CUDA_13 = (13, 0), (75, 80, 86, 89, 90, 100, 103, 110, 120, 121)
SOURCES = opdock.Sources(files=[__file__])


@pytest.fixture
def install(tmp_path, monkeypatch):
    def nvcc(version, numbers):
        macros = "__CUDACC_VER_MAJOR__ {} __CUDACC_VER_MINOR__ {}".format(*version)
        path = script(tmp_path / "nvcc", " ".join(["echo", macros, *(f"sm_{n}" for n in numbers)]))
        compiler = gpu.Compiler(name="nvcc", path=str(path), found="by the test", version=version)
        monkeypatch.setattr(_search, "compilers", lambda: [compiler])

    # In a probe the question is put in a fork, which is not safe among pytest's threads.
    monkeypatch.setattr("opdock.gpu._compilers.in_child", lambda ask, compiler: ask(compiler))
    return nvcc


def test_cuda_12_builds_for_6_1_and_cuda_13_lists_what_it_can(install, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1;8.0;8.6")
    install(*CUDA_12_8)
    assert opdock_targets(None, []) == ["sm_61", "sm_80", "sm_86"]
    install(*CUDA_13)
    assert "target sm_61\nnvcc 13.0 can target sm_75, sm_80" in opdock_targets(None, []).reason


def test_the_default_set_leaves_out_what_the_compiler_lacks(install):
    install((12, 4), (50, 75, 80, 86, 89, 90))
    assert opdock_targets(None, []) == ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90"]


def test_suffixes_are_checked_against_the_compiler(install):
    install(*CUDA_12_8)
    assert "can target sm_80a, sm_100f\n" in opdock_targets("8.0a 9.0a 10.0f", []).reason
    install(*CUDA_13)
    assert opdock_targets("9.0a 10.0f", []) == ["sm_90a", "sm_100f"]


def test_native_means_the_visible_cards_as_it_does_for_an_extension(install, monkeypatch):
    install(*CUDA_13)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    assert opdock_targets(None, ["sm_86"]) == ["sm_86"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert opdock_targets("Native", ["sm_86"]) == ["sm_86"]


def test_a_visible_card_that_is_newer_than_the_compiler_is_built_for_its_major(install):
    install(*CUDA_12_8)
    assert opdock_targets(None, ["sm_121", "sm_120"]) == ["sm_120"]
    install(*CUDA_13)
    assert opdock_targets(None, ["sm_121"]) == ["sm_121"]


def test_ptx_needs_a_driver_as_new_as_its_compiler_and_a_cubin_only_its_major(install):
    install(*CUDA_12_8)
    needs = [opdock_recipes(SOURCES, each)[0].needs_runtime for each in ("compute_80", "sm_80")]
    assert needs == [(12, 8), (12,)]


@pytest.mark.parametrize(
    ("release", "card", "tried"),
    [
        (CUDA_12_8, "sm_121", ["sm_121", "sm_120"]),
        (CUDA_13, "sm_121", ["sm_121"]),
        (CUDA_12_8, "sm_121a", ["sm_121a"]),
        (CUDA_12_8, "sm_101", ["sm_101"]),
        (CUDA_12_8, "sm_89", ["sm_89"]),
    ],
)
def test_only_a_card_newer_than_the_compiler_may_get_its_majors_code(install, release, card, tried):
    install(*release)
    words = [word for each in opdock_recipes(SOURCES, card) for word in each.steps[0].command]
    assert [w.partition("=")[2] for w in words if w.startswith("--gpu-architecture")] == tried
