"""A binary that does not fit the card is refused before any launch, with what would work."""

import pytest

from support.stand_ins import TORCH_BUILDS, cuda_is_at_least, in_packages, need_cuda_13

LOAD = """
import opdock
from opdock import build, registry
cuda = registry.usable_backend("cuda")
device = cuda.detection.devices[0]
try:
    found = build.Request(cuda, "grad_norm", cuda.kernels["grad_norm"], device).obtain()
    print(found.origin, found.path.suffix)
except opdock.BuildError as error:
    print(error)
"""


@pytest.fixture
def meet(site, stand_ins, tmp_path):
    in_packages("nvidia/*/lib/libnvrtc.so.*")

    def load(card, bundled=None, **variables):
        if bundled:
            site.opdock(
                "build",
                "grad_norm",
                "--backend",
                "cuda",
                "--arch",
                bundled,
                "--out",
                tmp_path / "b",
            )
            variables["OPDOCK_PREBUILT_PATH"] = tmp_path / "b"
        return site.run(LOAD, **stand_ins.install(site.folder, "cuda", card) | variables)

    return load


@pytest.mark.parametrize(
    ("card", "bundled", "result"),
    [("sm_86", "7.5+PTX 8.0", ".cubin"), ("sm_90", "8.0+PTX", ".ptx")],
)
def test_the_best_fit_is_taken(meet, card, bundled, result):
    done = meet(card, bundled)
    assert (done.stdout, done.stderr) == (f"prebuilt {result}\n", "")


def test_a_bundle_for_other_cards_is_passed_over_with_the_command_that_would_fit(meet):
    done = meet("sm_80", "8.6 9.0a")
    assert done.stdout == "built .cubin\n"
    assert "holds sm_86, sm_90a, and Stand-in 0 runs sm_80" in done.stderr
    assert "opdock build grad_norm --backend cuda --arch sm_80" in done.stderr


def test_code_from_a_compiler_newer_than_the_driver_is_never_loaded(meet, monkeypatch):
    need_cuda_13()
    monkeypatch.setitem(TORCH_BUILDS, "cuda", "cuda = '12.8'")
    toolkit = in_packages("nvidia/*/lib/libnvrtc.so.*").parents[1]
    done = meet("sm_90", "8.0+PTX", STAND_IN_VERSION="12080", CUDA_HOME=toolkit)
    assert "compute_80 in" in done.stderr
    assert "and this machine has 12.8" in done.stderr
    assert "upgrade the driver, or use an older compiler" in done.stdout


def test_a_card_that_the_compiler_has_dropped_is_explained(meet):
    assert "no compiler here can target sm_35" in meet("sm_35").stdout


@pytest.mark.skipif(not cuda_is_at_least(12, 8), reason="this NVRTC knows no card of major 12")
def test_a_card_newer_than_the_compiler_gets_a_cubin_of_its_major(meet):
    assert meet("sm_129").stdout == "built .cubin\n"


@pytest.mark.skipif(not cuda_is_at_least(12, 8), reason="this NVRTC knows no card of major 12")
def test_on_such_a_card_an_error_in_the_source_is_still_shown(site, stand_ins, tmp_path):
    (source := tmp_path / "wrong.cu").write_text("#error the true cause\n")
    code = LOAD.replace('cuda.kernels["grad_norm"]', f"opdock.Sources(files=[{str(source)!r}])")
    said = site.run(code, **stand_ins.install(site.folder, "cuda", "sm_129")).stdout
    assert "the true cause" in said


def test_a_kernel_that_the_binary_lacks_is_named(site, stand_ins):
    in_packages("nvidia/*/lib/libnvrtc.so.*")
    code = """
import opdock_cuda
from opdock.gpu._driver import Module, Shape
try:
    module = Module("grad_norm", opdock_cuda.opdock_gpu_driver(), found.path)
    module.launch(0, [("misspelt", Shape((1, 1, 1)), b"")])
except opdock.gpu.DriverError as error:
    print(error)
"""
    said = site.run(LOAD + code, **stand_ins.install(site.folder, "cuda", "sm_80")).stdout
    assert "for the kernel misspelt, cuModuleGetFunction returned error 500" in said
    assert "check its name" in said
