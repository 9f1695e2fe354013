"""The benchmark's checks and reports. Nothing here depends on how fast anything is."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as benchmark
from benchmarks import cases, speed
from tests.support import needs
from tests.support.commands import ROOT, tflite


@pytest.fixture
def run(monkeypatch, tmp_path):
    tflite("mlperf_ad_int8")
    needs.module("ai_edge_litert", "ai-edge-litert")
    shutil.copy(ROOT / "docs" / "performance.md", tmp_path)
    monkeypatch.setattr(benchmark, "DOCS", tmp_path)
    command = "benchmarks mlperf_ad --suite tflite --against litert --seconds 0 --write-docs"
    monkeypatch.setattr(sys, "argv", [*command.split(), "--json", str(tmp_path / "all.json")])
    return benchmark.main


def test_it_writes_json_a_table_and_a_chart(run, tmp_path):
    assert not run()
    (row,) = json.loads((tmp_path / "all.json").read_text())["tflite"]
    ours, litert = row["runtimes"]["ranvier"], row["runtimes"]["litert"]
    assert (row["correct"], litert["ratio"]) == (True, litert["median"] / ours["median"])
    page = (tmp_path / "performance.md").read_text("utf-8")
    assert page.count("| mlperf_ad_int8 |") == page.count("## Method") == 1
    assert (
        f"{litert['ratio']:.2f}"
        in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()
    )


def test_it_fails_on_a_wrong_output(run, monkeypatch, capsys):
    oracle = cases.litert_oracle
    monkeypatch.setattr(cases, "litert_oracle", lambda job: [x ^ 1 for x in oracle(job)])
    assert run()
    assert "1 step WRONG" in capsys.readouterr().out


def test_geometric_means_by_group():
    ratios = {"mlperf_a_f32": 1, "b_f16": 4, "c_uint8": 3, "d_int16x8": 100}
    rows = [
        {"model": name, "threads": 1, "runtimes": {"litert": {"ratio": ratio}}}
        for name, ratio in ratios.items()
    ]
    means = {mean["group"]: mean["ratio"] for mean in speed.geometric_means(rows)}
    assert means == pytest.approx({"float": 2, "quantized": 3, "float MLPerf and MobileNet": 1})
