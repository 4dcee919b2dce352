import gc
import json
import os
import pty
import weakref
from contextlib import redirect_stderr
from xml.etree import ElementTree

import pytest
import torch

from opdock import OpdockError, ops
from opdock.build import _progress
from opdock.cli import _bench, main
from opdock.cli._chart import Bar, chart
from opdock.ops._examples import Case, Rivals
from opdock.testing._bound import Stream, share_of_bound
from opdock.testing._timing import Timings

QUICK = ["--elements", "1000", "--rounds", "1"]


def of_class(svg, *kinds):
    return [each for each in ElementTree.fromstring(svg).iter() if each.get("class") in kinds]


def with_cases(monkeypatch, *cases):
    monkeypatch.setattr(_bench, "cases", lambda *arguments: iter(cases))


def idle():
    return Rivals(lambda: None, lambda: None, 4, 4)


def test_the_chart_shows_the_figures_of_the_run(tmp_path, capsys):
    path = tmp_path / "a chart.svg"
    assert main(["bench", "quantize", "dequantize", *QUICK, "--json", "--chart", str(path)]) == 0
    results, svg = json.loads(capsys.readouterr().out)["results"], path.read_text()
    assert [each.text for each in of_class(svg, "group")] == ["quantize", "dequantize"]
    shown = [float(each.text.removesuffix("x")) for each in of_class(svg, "value")]
    assert shown == pytest.approx([each["speedup"] for each in results], abs=0.051)
    assert {each["case"] for each in results} < {each.text for each in of_class(svg, "note")}


def test_bars_start_at_par_and_grow_with_the_logarithm():
    svg = chart("", "", [Bar("op", "", speedup) for speedup in (2, 8, 0.5, 3000, 0.001)])
    par, page = (
        float(of_class(svg, "par")[0].get("x1")),
        float(of_class(svg, "page")[0].get("width")),
    )
    bars = of_class(svg, "faster", "slower")
    x, width = ([float(each.get(name)) for each in bars] for name in ("x", "width"))
    assert [each.get("class") for each in bars[:3]] == ["faster", "faster", "slower"]
    assert [x[0], x[1], x[2] + width[2]] == pytest.approx([par] * 3, abs=0.2)
    assert [width[1] / 3, width[2]] == pytest.approx([width[0]] * 2, abs=0.2)
    assert 0 < x[4] < x[3] + width[3] < page


def test_text_in_a_chart_stays_text():
    odd = '<b>"R&D"</b> {0} \x1b\udcff é'
    svg = chart(odd, odd, [Bar(odd, odd, 1.0)]).encode()
    texts = [each.text for each in of_class(svg, "title", "group", "note")]
    assert texts.count('<b>"R&D"</b> {0} \\x1b\\udcff é') == 4
    assert of_class(chart("No cases", "", []), "title")[0].text == "No cases"


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.png", "must end in .svg"), ("no/a.svg", "no folder"), ("folder.svg", "cannot be written")],
)
def test_a_bad_chart_file_is_refused_before_any_timing(tmp_path, capsys, name, message):
    (tmp_path / "folder.svg").mkdir()
    with pytest.raises(SystemExit):
        main(["bench", "--chart", str(tmp_path / name)])
    assert message in capsys.readouterr().err


def test_the_figures_outlive_a_chart_that_cannot_be_written(tmp_path, capsys, monkeypatch):
    folder = tmp_path / "gone"
    folder.mkdir()
    with_cases(monkeypatch, Case("only", folder.rmdir, idle))
    assert main(["bench", "quantize", *QUICK, "--chart", str(folder / "a.svg")]) == 1
    out, err = capsys.readouterr()
    assert "quantize  only" in out
    assert "the chart cannot be written" in err


def test_rows_appear_aligned_as_they_are_measured(tmp_path, capsys, monkeypatch):
    def fail():
        lines.extend(capsys.readouterr().out.splitlines())
        raise OpdockError("it is wrong.")

    lines, path = [], tmp_path / "old.svg"
    path.write_text("old")
    titles = ("short", "a much longer title")
    with_cases(monkeypatch, *(Case(t, lambda: None, idle) for t in titles), Case("", fail, idle))
    assert main(["bench", "quantize", *QUICK, "--chart", str(path)]) == 1
    assert [line.split()[1] for line in lines[2:]] == ["work", "short", "a"]
    assert len({len(line) for line in lines[2:]}) == 1
    assert path.read_text() == "old"


def test_a_terminal_sees_progress_beside_json(capsys, monkeypatch):
    with_cases(monkeypatch, *[Case("", lambda: None, idle)] * 2)
    monkeypatch.setattr(_progress, "QUIET_FOR", -1)
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with open(ours, "rb") as screen, open(theirs, "w") as terminal, redirect_stderr(terminal):
        assert main(["bench", "quantize", *QUICK, "--json"]) == 0
        os.write(theirs, b"\n")
        assert b"case 2 of 2 (quantize)" in screen.readline()
    assert len(json.loads(capsys.readouterr().out)["results"]) == 2


def test_a_cases_tensors_are_freed_before_the_next(monkeypatch):
    made, alive = [], []

    def prepare():
        alive.append(sum(each() is not None for each in made))
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        made.append(weakref.ref(cycle[0]))
        return Rivals(cycle.copy, cycle.copy, 4, 4)

    with_cases(monkeypatch, *[Case("", lambda: None, prepare)] * 2)
    gc.disable()
    try:
        assert main(["bench", "quantize", *QUICK]) == 0
    finally:
        gc.enable()
    assert alive == [0, 0]


@pytest.mark.parametrize("name", ["quantize", "dequantize"])
def test_a_kernel_that_is_wrong_is_not_timed(capsys, monkeypatch, name):
    op = ops.load(name)
    kernel = op.kernel
    monkeypatch.setattr(op, "kernel", lambda first, *rest: kernel(first.roll(1), *rest))
    assert main(["bench", name, *QUICK]) == 1
    assert f"{name} gives wrong results" in capsys.readouterr().err


def test_a_peer_that_cannot_run_costs_only_its_own_columns(tmp_path, capsys, caplog, monkeypatch):
    def refuse():
        raise RuntimeError("not fused here")

    lame = Case("lame", lambda: None, lambda: Rivals(lambda: None, refuse, 4, 4))
    with_cases(monkeypatch, lame, Case("sound", lambda: None, idle))
    assert main(["bench", "quantize", *QUICK, "--chart", str(tmp_path / "a.svg")]) == 0
    first, second = (line.split() for line in capsys.readouterr().out.splitlines()[3:5])
    assert (first[4:7], second[6]) == (["ms", "-", "-"], "ms")
    assert "not fused here" in caplog.text
    assert len(of_class((tmp_path / "a.svg").read_text(), "value")) == 1


def test_an_optimizer_that_torch_does_not_fuse_meets_its_foreach_form(capsys, monkeypatch):
    def refuse(*arguments, **options):
        raise NotImplementedError

    monkeypatch.setattr(torch, "_fused_adagrad_", refuse)
    assert main(["bench", "adagrad", *QUICK, "--json"]) == 0
    assert all(each["speedup"] for each in json.loads(capsys.readouterr().out)["results"])


@pytest.mark.parametrize(
    ("read", "written", "seconds"), [(100, 0, 1), (0, 100, 2.5), (90, 30, 1.2), (100, 80, 2)]
)
def test_the_bound_takes_the_best_rate_for_reads_for_writes_and_for_both(read, written, seconds):
    timed = {"read": Stream(None, 100, 0), "update": Stream(None, 120, 120)}
    timings = Timings({"ours": [4.0], "read": [1.0], "update": [3.0]})
    assert share_of_bound(timings, "ours", read, written, timed) == pytest.approx(seconds / 4)
