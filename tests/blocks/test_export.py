"""The norm layers can be scripted, traced and exported wherever torch's can."""

import io

import pytest
import torch

import opdock.nn

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(torch.jit|deprecated|LeafSpec|legacy|will be removed)"
)
NORMS = {
    "rms": lambda space: space.RMSNorm(8),
    "rms, bare": lambda space: space.RMSNorm((3, 8), eps=0.1, elementwise_affine=False),
    "layer": lambda space: space.LayerNorm((3, 8)),
    "layer, no bias": lambda space: space.LayerNorm(8, eps=0.1, bias=False),
}


def reopened(save, load, recorded):
    file = io.BytesIO()
    save(recorded, file)
    file.seek(0)
    return load(file)


def scripted(model, inputs):
    return reopened(torch.jit.save, torch.jit.load, torch.jit.script(model))


def traced(model, inputs):
    return reopened(torch.jit.save, torch.jit.load, torch.jit.trace(model, inputs))


def exported(model, inputs, strict=False):
    shapes = [{0: torch.export.Dim("batch")}] * len(inputs)
    program = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)
    return reopened(torch.export.save, torch.export.load, program).module()


def symbolic(model, inputs):
    return torch.fx.symbolic_trace(model)


WAYS = {
    "script": scripted,
    "trace": traced,
    "export": exported,
    "strict export": lambda *given: exported(*given, strict=True),
    "fx": symbolic,
    "fx, then script": lambda model, inputs: scripted(symbolic(model, inputs), inputs),
}


def pair(name):
    torch.manual_seed(0)
    ours, theirs = NORMS[name](opdock.nn), NORMS[name](torch.nn)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.cpu_only
def test_a_norm_is_recorded_alone_or_in_a_model(way, name, is_nested):
    ours, theirs = (
        torch.nn.Sequential(norm, torch.nn.Tanh()) if is_nested else norm for norm in pair(name)
    )
    recorded = WAYS[way](ours, (torch.randn(2, 3, 8),))
    x = 1e-3 * torch.randn(5, 3, 8)  # small, so that eps matters
    torch.testing.assert_close(recorded(x), theirs(x))
    if way != "fx" and ("export" not in way or torch.__version__ >= "2.7"):
        assert "opdock::" not in str(getattr(recorded, "inlined_graph", ""))
        assert "ops.opdock" not in recorded.code


class Stream(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, stream):
        hidden, stream = self.norm(x, residual=stream)
        return hidden, stream


@pytest.mark.parametrize("way", ["trace", "export", "strict export", "fx"])
@pytest.mark.parametrize("name", ["rms", "layer"])
@pytest.mark.cpu_only
def test_a_residual_and_mixed_dtypes_are_recorded(way, name):
    model = Stream(pair(name)[0].bfloat16())
    inputs = torch.randn(2, 3, 8).bfloat16(), torch.randn(2, 3, 8)
    torch.testing.assert_close(WAYS[way](model, inputs)(*inputs), model(*inputs))


def test_a_script_refuses_a_residual_and_the_layer_still_takes_one(launches):
    norm, x = opdock.nn.RMSNorm(8), torch.randn(2, 8)
    with pytest.raises(torch.jit.Error, match="add the residual first"):
        torch.jit.script(norm)(x, x)
    assert torch.equal(norm(x, residual=x)[1], 2 * x)
    assert launches == ["opdock_rms_norm"]


def test_a_symbolic_trace_runs_the_kernel(launches):
    torch.fx.symbolic_trace(opdock.nn.RMSNorm(8))(torch.randn(2, 8))
    assert launches == ["opdock_rms_norm"]


@pytest.mark.peers
@pytest.mark.parametrize(("name", "dynamo"), [("rms", True), ("layer", True), ("layer", False)])
def test_onnx_export(name, dynamo, tmp_path):
    from onnx.reference import ReferenceEvaluator

    ours, theirs = pair(name)
    x, path = torch.randn(2, 3, 8), str(tmp_path / "norm.onnx")
    torch.onnx.export(ours.eval(), (x,), path, input_names=["x"], dynamo=dynamo)
    (found,) = ReferenceEvaluator(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), theirs(x))
