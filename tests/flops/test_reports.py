"""The table, the JSON, and `get_model_profile`."""

import doctest
import inspect
import json

import pytest
import torch
from torch import nn

from opdock import OpdockError
from opdock.flops import get_model_profile, profile


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(100, 200), nn.Sequential(nn.ReLU(), nn.Linear(200, 10)))


def test_the_table_is_a_tree_with_exact_totals(model):
    assert str(profile(model, (torch.ones(2, 100),))).splitlines() == [
        "module            calls   params     MACs    FLOPs   share",
        "Sequential            1  22.21 K  44.00 K  88.40 K  100.0%",
        "  0 (Linear)          1  20.20 K  40.00 K  80.00 K   90.5%",
        "  1 (Sequential)      1   2.01 K   4.00 K   8.40 K    9.5%",
        "    0 (ReLU)          1        0        0      400    0.5%",
        "    1 (Linear)        1   2.01 K   4.00 K   8.00 K    9.0%",
        "",
        "params:    22,210",
        "forward:   44,000 MACs, 88,400 FLOPs",
    ]


def test_depth_limits_the_rows_and_not_the_totals(model):
    result = profile(model, (torch.ones(2, 100),), backward=True)
    assert "ReLU" not in result.table(depth=1)
    assert "backward:  48,000 MACs" in result.table(depth=0)
    inner = json.loads(result.to_json(depth=1))["children"][1]
    assert (inner["name"], inner["macs"], inner["children"]) == ("1", 4000, [])
    with pytest.raises(ValueError, match="depth must be 0 or more"):
        result.table(-1)
    with pytest.raises(TypeError, match="depth must be an integer"):
        result.to_json("1")


def test_json_holds_every_field():
    assert json.loads(profile(nn.Linear(4, 2), (torch.ones(1, 4),)).to_json()) == {
        "name": "",
        "type": "Linear",
        "calls": 1,
        "params": 10,
        "flops": 16,
        "macs": 8,
        **dict.fromkeys(["latency", "backward_flops", "backward_macs", "backward_latency"]),
        "ops": {"aten::addmm": {"flops": 16, "macs": 8}},
        "uncounted": {},
        "children": [],
    }


def test_a_module_s_name_stays_text():
    model, name = nn.Sequential(), "red\x1b[31m\nline"
    model.add_module(name, nn.Identity())
    result = profile(model, (1,))
    assert result.table().splitlines()[2].startswith(r"  red\x1b[31m\nline (Identity)")
    assert json.loads(result.to_json())["children"][0]["name"] == name


def test_the_docstring_s_example_is_right():
    (example,) = doctest.DocTestFinder().find(profile, globs={"profile": profile})
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 3)


def test_get_model_profile_takes_deepspeed_s_arguments_in_order():
    assert " ".join(inspect.signature(get_model_profile).parameters) == (
        "model input_shape args kwargs print_profile detailed module_depth top_modules warm_up "
        "as_string output_file ignore_modules mode"
    )


def test_get_model_profile_returns_numbers_or_deepspeed_s_strings(model, capsys):
    quiet = {"print_profile": False}
    assert get_model_profile(model, (2, 100), as_string=False, **quiet) == (88400, 44000, 22210)
    assert get_model_profile(model, args=[torch.ones(2, 100)], **quiet) == (
        ("88.4 K", "44 KMACs", "22.21 K")
    )
    assert get_model_profile(nn.Linear(2, 3), (1, 2), **quiet) == ("12 ", "6 MACs", "9")
    assert capsys.readouterr().out == ""
    huge = nn.Linear(50_000, 30_000, device="meta")
    assert get_model_profile(huge, (1, 50_000)) == ("3 G", "1.5 GMACs", "1.5 B")


def test_get_model_profile_makes_a_floating_input_for_a_model_with_integer_parameters(model):
    model.double().codes = nn.Parameter(torch.zeros(1, dtype=torch.int8), requires_grad=False)
    assert get_model_profile(model, (2, 100), print_profile=False, as_string=False)[1] == 44000


def test_get_model_profile_evaluates_and_puts_the_modes_back():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval())
    assert get_model_profile(model, (3, 4), as_string=False)[0] == 2 * 12
    assert [module.training for module in model.modules()] == [True, True, False]


def test_get_model_profile_prints_or_writes(model, tmp_path, capsys):
    get_model_profile(model, (2, 100), top_modules=2)
    printed = capsys.readouterr().out
    assert "latency" in printed
    assert "most MACs at depth 2: Linear 4.00 K, ReLU 0" in printed
    file = tmp_path / "new" / "profile.txt"
    get_model_profile(model, (2, 100), detailed=False, module_depth=1, output_file=str(file))
    assert capsys.readouterr().out == ""
    assert file.read_text().endswith("most MACs at depth 1: Linear 40.00 K\n")
    assert "ReLU" not in file.read_text()
    with pytest.raises(OpdockError, match="cannot be written"):
        get_model_profile(model, (2, 100), output_file=tmp_path)


def test_get_model_profile_ignores_classes_generates_and_warms_lazy_layers(model):
    def counts(model, **options):
        return get_model_profile(model, (2, 100), print_profile=False, as_string=False, **options)

    assert counts(model, ignore_modules=[nn.Linear]) == (400, 0, 22210)
    model.generate = lambda x: [model(x) for _ in range(3)]
    assert counts(model, mode="generate") == (3 * 88400, 3 * 44000, 22210)
    assert counts(nn.LazyLinear(5)) == (2000, 1000, 505)


def test_get_model_profile_logs_what_it_could_not_count(caplog):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x)

    get_model_profile(Spectrum(), (8,), print_profile=False)
    assert "aten::_fft_r2c" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": len}, TypeError, "must be a torch.nn.Module"),
        ({"input_shape": None}, ValueError, "give input_shape, args or kwargs"),
        ({"input_shape": [2, 100]}, TypeError, "tuple of integers"),
        ({"input_shape": ()}, ValueError, "one or more sizes"),
        ({"mode": "train"}, ValueError, "'forward' or 'generate'"),
        ({"mode": "generate"}, ValueError, "has no generate method"),
        ({"warm_up": -1}, ValueError, "warm_up must be 0 or more"),
        ({"ignore_modules": [nn.ReLU()]}, TypeError, "list of classes"),
    ],
)
def test_get_model_profile_explains_bad_input(model, options, error, words):
    with pytest.raises(error, match=words):
        get_model_profile(**{"model": model, "input_shape": (2, 100)} | options)
