"""`opdock overview`."""

import re

import pytest

import opdock
from opdock import ops
from opdock.accelerator._peak import Peak
from opdock.cli import _overview, main
from support.stand_ins import write_torch


@pytest.fixture
def overview(monkeypatch, capsys):
    monkeypatch.setattr(_overview, "_ELEMENTS", 1000)
    monkeypatch.setattr(_overview, "_ROUNDS", 1)
    monkeypatch.setattr(_overview, "_LAST_START", 1e6)
    monkeypatch.setattr(opdock.Accelerator, "peak", lambda *_: Peak(1.5e12, 2e10))
    return lambda *words: (main(["overview", *words]), *capsys.readouterr())


def test_it_fits_one_screen_with_the_machine_and_a_gain_for_each_row(overview):
    status, out, _ = overview()
    assert (status, len(out.splitlines()) <= 24, "no kernel" in out) == (0, True, False)
    assert opdock.get_accelerator().devices[0].name in out
    assert "1,500 GFLOP/s" in out
    timed = re.findall(r"^(\S+(?: \w+)?) +[\d.]+ ms +[\d.]+ ms +[\d.]+x ", out, re.MULTILINE)
    assert timed == [*(label for label, _, _ in _overview._ROWS), "optimize"]


def test_a_wrong_kernel_is_not_shown_as_a_gain(overview, monkeypatch):
    op = ops.load("quantize")
    kernel = op.kernel
    monkeypatch.setattr(op, "kernel", lambda first, *rest: kernel(first.roll(1), *rest))
    monkeypatch.setattr(_overview, "_ROWS", [("quantize", "quantize", 0)])
    status, out, err = overview()
    assert (status, " ms" in out, "quantize gives wrong results" in err) == (1, False, True)


def test_a_model_that_optimize_spoils_is_not_shown_as_a_gain(overview, monkeypatch):
    def spoil(model):
        model[0].norm1.eps = 0.01
        return model

    monkeypatch.setattr("opdock.testing._model_case.optimize", spoil)
    monkeypatch.setattr(_overview, "_ROWS", [])
    status, out, err = overview()
    assert (status, " ms" in out, "optimize gives wrong results" in err) == (1, False, True)


def test_a_reference_is_marked(overview, monkeypatch):
    monkeypatch.setattr(_overview, "_ROWS", [("SwiGLU", "swiglu", 0)])
    assert "(no kernel)" in overview("--backend", "generic")[1]


def test_rows_that_would_start_too_late_are_named(overview, monkeypatch):
    monkeypatch.setattr(_overview, "_LAST_START", 0)
    status, out, _ = overview()
    assert (status, " ms" in out) == (0, False)
    assert "Left out, to keep this short: AdamW, RMS norm," in out


def test_only_a_backend_whose_hardware_is_here_gets_a_fix(site, tmp_path):
    write_torch(site.folder, "cpu")
    (site.folder / "sitecustomize.py").write_text(
        f"import opdock_rocm._detect as detect; detect.KFD = {str(tmp_path)!r}"
    )
    out = site.opdock("overview", status=1).stdout  # that torch cannot be imported
    assert "cuda: there is no NVIDIA driver" in out
    assert (out.count("\nfix "), "-m pip install torch==2.9.0+rocm" in out) == (1, True)
