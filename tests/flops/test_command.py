"""`opdock flops`."""

import json
import sys

import pytest
import torch

from opdock import Accelerator, OpdockError
from opdock.accelerator._peak import Peak
from opdock.cli import main
from opdock.flops._tensors import like_most_weights

SOURCE = """
from torch import nn

print("loading")

class Scorer(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.table, self.head = nn.Embedding(9, width), nn.Linear(width, 2)

    def forward(self, ids, mask=None):
        hidden = self.table(ids)
        return self.head(hidden if mask is None or mask.all() else hidden[:0])

built = Scorer(8)
number = 3

if __name__ == "__main__":
    raise SystemExit("trained by accident")
"""


@pytest.fixture
def flops(tmp_path, monkeypatch, capsys):
    (tmp_path / "flops_models.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        return main(["flops", *words]), *capsys.readouterr()

    yield run
    sys.modules.pop("flops_models", None)


@pytest.mark.parametrize(
    ("words", "macs"),
    [
        ("flops_models:Scorer --input 3:int64", 24),
        ("flops_models.py:Scorer(width=5) --input ids=3:long", 30),
        ("flops_models.py:built --input 1x3:int64 --input mask=1,3:bool --device meta", 48),
        ("torch.nn:Linear(1000000,1000000) --input 1x1000000 --device meta", 10**12),
        ("torch:nn.LazyLinear(2) --input 1x3", 6),
    ],
)
def test_a_model_is_found_built_and_counted(flops, words, macs):
    status, out, err = flops(*words.split(), "--json")
    assert status == 0, err
    assert json.loads(out)["macs"] == macs


def test_the_table_follows_the_options(flops):
    words = "flops_models:Scorer --input 3:int64 --backward --latency --depth 0"
    status, out, _ = flops(*words.split())
    assert status == 0
    assert out.splitlines()[0].endswith("back FLOPs   latency")
    assert "backward:  48 MACs" in out
    assert "head" not in out
    assert out.splitlines()[-1].startswith("MFU: ")


def test_mfu_is_the_rate_of_both_passes_products_over_the_peak(flops, monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(Accelerator, "peak", lambda _, dtype: asked.append(dtype) or Peak(2e6, 1))
    (tmp_path / "wide.py").write_text("import torch; net = torch.nn.Linear(8, 4).double()")
    words = ("wide.py:net", "--input", "2x8", "--backward", "--device", "auto")
    found = json.loads(flops(*words, "--latency", "--json")[1])
    seconds = found["latency"] + found["backward_latency"]
    assert found["mfu"] == pytest.approx(2 * (64 + 64) / seconds / 2e6)
    assert "% of 2.00 MFLOP/s, measured in float64 on cpu" in flops(*words, "--latency")[1]
    assert json.loads(flops(*words, "--json")[1])["mfu"] is None
    assert list(map(str, asked)) == ["torch.float64"] * 2


def test_mfu_takes_the_dtype_of_the_largest_weight():
    model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4).bfloat16())
    assert like_most_weights(model).dtype == torch.bfloat16


def test_a_peak_that_cannot_be_measured_costs_only_the_mfu(flops, monkeypatch, caplog):
    def refuse(*arguments):
        raise OpdockError("the device is full.")

    monkeypatch.setattr(Accelerator, "peak", refuse)
    status, out, _ = flops("torch.nn:Linear(8,4)", "--input", "2x8", "--latency")
    assert (status, "64 MACs" in out, "MFU" in out) == (0, True, False)
    assert "no MFU, since the device is full" in caplog.text


def test_evaluation_mode_is_the_default(flops):
    words = ("torch.nn:BatchNorm1d(4)", "--input", "2x4", "--json")
    assert json.loads(flops(*words)[1])["flops"] == 2 * 8
    assert json.loads(flops(*words, "--train")[1])["flops"] == 7 * 8


def test_a_missing_transformers_is_explained(flops, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in flops("hf:name")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resnet50", "does not name a model"),
        ("no_such_module:Net", "No module named 'no_such_module'"),
        ("absent.py:Net", "FileNotFoundError"),
        ("flops_models.py:Net", "defines no 'Net'"),
        ("flops_models:number", "a value of type int"),
        ("torch.nn:Linear", "missing 2 required"),
        ("torch.nn:Linear(width,2)", "not Python literals"),
        ("torch.nn:ReLU --device abacus", "the devices here are cpu"),
        ("torch.nn:Linear(2,2) --device xla", "could not be loaded on xla"),
        ("torch.nn:ReLU --input 2by3", "does not describe an input"),
        ("torch.nn:ReLU --input 2:decimal", "'decimal' is not a dtype"),
        ("torch.nn:ReLU --input x=2 --input x=3", "given twice"),
        ("torch.nn:ReLU", "failed on no input"),
        ("flops_models:Scorer --input 3", "token ids need :int64"),
        ("torch.nn:ReLU --input 2 --backward", "no tensor in the model's output"),
        ("torch.nn:ReLU --input 2 --device meta --latency", "cannot be timed"),
    ],
)
def test_bad_input_is_explained(flops, words, message):
    status, out, err = flops(*words.split())
    assert (status, out) == (1, "")
    assert message in err
    assert "fix:" in err


@pytest.mark.parametrize(
    ("flag", "message"), [("--depth=-1", "not a whole number"), ("--back", "unrecognized")]
)
def test_a_malformed_flag_is_refused(flops, capsys, flag, message):
    with pytest.raises(SystemExit):
        flops("torch.nn:ReLU", flag)
    assert message in capsys.readouterr().err
