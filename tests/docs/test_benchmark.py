"""The benchmark's checks and reports. Nothing here depends on how fast anything is."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as benchmark
from benchmarks import cases, headline, pages
from tests.support import needs
from tests.support.commands import ROOT, tflite


@pytest.fixture
def run(monkeypatch, tmp_path):
    tflite("mlperf_ad_int8")
    needs.module("ai_edge_litert", "ai-edge-litert")
    (tmp_path / "docs").mkdir()
    for page in "README.md", "docs/performance.md":
        shutil.copy(ROOT / page, tmp_path / page)
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    command = "benchmarks mlperf_ad --suite tflite --against litert --seconds 0 --write-docs"
    monkeypatch.setattr(sys, "argv", [*command.split(), "--json", str(tmp_path / "all.json")])
    return benchmark.main


def test_it_writes_json_a_table_and_a_chart(run, tmp_path):
    assert not run()
    row, _ = json.loads((tmp_path / "all.json").read_text())["tflite"]
    ours, litert = row["runtimes"]["ranvier"], row["runtimes"]["litert"]
    assert (row["correct"], litert["ratio"]) == (True, litert["median"] / ours["median"])
    ratio = f"{litert['ratio']:.2f}"
    for name, prose in ("README.md", "## Limits"), ("docs/performance.md", "## Method"):
        page = (tmp_path / name).read_text("utf-8")
        assert page.count(f"| all in float32 | 1 | {ratio}× | {ratio}× |") == page.count(prose) == 1
    assert ratio in ElementTree.parse(tmp_path / "docs/performance.svg").getroot().itertext()


def test_it_sums_up_earlier_runs(run, tmp_path, monkeypatch):
    assert not run()
    written = (tmp_path / "README.md").read_text("utf-8")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(sys, "argv", ["b", "--write-docs", "--read", str(tmp_path / "all.json")])
    assert not run()
    assert (tmp_path / "README.md").read_text("utf-8") == written


def test_it_fails_on_a_wrong_output(run, monkeypatch, capsys):
    oracle = cases.litert_oracle
    monkeypatch.setattr(cases, "litert_oracle", lambda job: [x ^ 1 for x in oracle(job)])
    assert run()
    assert "1 step WRONG" in capsys.readouterr().out


def test_a_class_has_its_median_and_worst_over_the_fastest_peer():
    def row(model, ours, **peers):
        times = {"ranvier": ours, **peers}
        runtimes = {name: {"median": time, "ratio": time / ours} for name, time in times.items()}
        return {"model": model, "contest": "equal", "threads": 1, "runtimes": runtimes}

    tflite = [
        row("a", 1e-5, litert=4e-5, openvino=1.0),
        row("b", 1.0, litert=3.0, openvino=0.5),
        row("c", 1.0, litert=2.0),
        row("d", 1.0, litert=9.0),
        row("no peer runs it", 1.0),
    ]
    operators = [
        {"model": "onnx pools small MaxPool", "threads": 1, "ratio": 3.0},
        {"model": "onnx pools small AveragePool", "error": "it failed"},
    ]
    rows = headline.summarize(headline.standings({"tflite": tflite, "operators": operators}))
    assert [(r["class"], r["cases"], r["worst_case"], r["threads"][1]) for r in rows] == [
        ("Small", 1, "a", {"median": 4.0, "worst": 4.0}),
        ("Mobile", 3, "b", {"median": 2.0, "worst": 0.5}),
        ("Operators of ONNX", 1, "small MaxPool", {"median": 3.0, "worst": 3.0}),
    ]
