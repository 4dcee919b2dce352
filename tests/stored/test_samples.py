"""What earlier releases wrote still opens. Add samples here, and never change one.

Quantized tensors have theirs in tests/quantize/samples.
"""

import json
import platform
import shutil
from pathlib import Path

import pytest
import torch

import opdock
from opdock.build import _inputs

HERE = Path(__file__).parent


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "Adagrad", "Lion", "Lamb"])
def test_optimizer_state_resumes(kind):
    sample = torch.load(HERE / "optimizers-0.1.pt", weights_only=True)[kind]
    optimizer = getattr(opdock.optim, kind)(sample["params"])
    optimizer.load_state_dict(sample["state_dict"])
    for param, grad in zip(sample["params"], sample["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    torch.testing.assert_close(sample["params"], sample["next"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("bits", [8, None])
def test_8_bit_moments_keep_their_values(bits):
    sample = torch.load(HERE / "adamw-8-bit-1.pt", weights_only=True)
    params = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((41, 100), (7,))]
    loader, widener = (opdock.optim.AdamW(params, state_bits=each) for each in (bits, None))
    loader.load_state_dict(sample["state_dict"])
    widener.load_state_dict(loader.state_dict())
    found = [widener.state[params[0]][name].flatten()[::41] for name in ("exp_avg", "exp_avg_sq")]
    torch.testing.assert_close(found, sample["every_41st"], rtol=0, atol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample is for x86-64")
def test_a_packages_bundle_still_runs_after_opdocks_headers_change(monkeypatch, tmp_path):
    headers = shutil.copytree(_inputs.INCLUDE_DIR, tmp_path / "include")
    (headers / "opdock/types.h").write_text("#error a later release")
    monkeypatch.setattr(_inputs, "INCLUDE_DIR", str(headers))
    monkeypatch.setenv("OPDOCK_PREBUILT_PATH", str(HERE / "bundle"))
    op = opdock.Op(
        "stored::ramp(Tensor(a!) out) -> ()",
        reference=lambda out: pytest.fail("the reference ran"),
        native=lambda launch, out: launch("ramp", out, 0.5, 3, size=len(out)),
        sources={"cpu": opdock.Sources(files=[HERE / "kernel.cpp"])},
    )
    out = torch.empty(100_000)
    op(out)
    assert opdock.ops.load(op.name).origin == "prebuilt"
    assert torch.equal(out, torch.arange(100_000) / 2 + 3)
    with pytest.raises(TypeError, match="ramp takes 3 arguments, not 1"):
        opdock.ops.load(op.name).kernel.args[0]("ramp", out, size=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("project", "passes"),
    [("backend_plugin", "[op:snake]"), ("old_axpy", "test_the_kernel_matches_the_reference")],
)
def test_a_package_written_for_0_1_passes_its_own_tests(project, passes, site):
    """That release's example plugin, and what its `opdock new op` wrote."""
    site.pip_install(HERE / "programs-0.1" / project)
    output = site.pytest(HERE / "programs-0.1" / project).stdout
    assert f"{passes} PASSED" in output
    assert "skipped" not in output


def fields(value, path=""):
    if isinstance(value, dict):
        return {each for key, item in value.items() for each in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {each for item in value for each in fields(item, f"{path}[]")}
    return set() if value is None else {f"{path}: {type(value).__name__}"}


def test_the_report_keeps_its_fields(site):
    report = json.loads(site.opdock("report", "--json").stdout)
    assert fields(json.loads((HERE / "report-1.json").read_text())) <= fields(report)


def quantized_model_1():
    """As it was before `quantize_weights`: a tie, both widths of code, and a rotary-like table."""
    model = torch.nn.Sequential(
        torch.nn.Embedding(6, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 6, bias=False)
    )
    model[2].weight = model[0].weight
    model.register_buffer("table", torch.arange(4.0), persistent=False)
    return model


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_a_quantized_model_loads(suffix):
    path = HERE / f"quantized-model-1.{suffix}"
    if suffix == "pickle":
        model = torch.load(path, weights_only=False)
    else:
        pytest.importorskip("safetensors")
        with torch.device("meta"):
            model = quantized_model_1()
        opdock.load_quantized(model, path)
    assert [each.quantized.bits for each in model] == [8, 4, 8]
    assert model[0].weight is model[2].weight
    assert model.table.tolist() == [0, 1, 2, 3]
    wanted = torch.tensor([0.21367, 0.84706, -1.5638, 2.65947, -0.80951, 1.67704])
    torch.testing.assert_close(model(torch.tensor(5)), wanted, rtol=0, atol=1e-4)


def test_a_quantized_models_generation_settings_load():
    pytest.importorskip("safetensors")
    model = quantized_model_1()
    model.generation_config = pytest.importorskip("transformers").GenerationConfig()
    opdock.load_quantized(model, HERE / "quantized-model-1-generation.safetensors")
    settings = model.generation_config
    assert (settings.eos_token_id, settings.repetition_penalty) == ([2, 5], 1.25)
