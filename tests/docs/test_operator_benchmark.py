"""The benchmark of single operators covers them all, and checks what it times."""

from types import SimpleNamespace

import pytest

from ranvier.formats.onnx.translate import supported_operators
from ranvier.formats.tflite.registry import OPERATORS
from tests.support import needs

needs.module("onnxruntime", "onnxruntime")
needs.module("ai_edge_litert", "ai-edge-litert")

from benchmarks import operators  # noqa: E402

CASES = operators.all_cases()


@pytest.mark.parametrize(
    ("format", "supported"), [("onnx", supported_operators()), ("tflite", OPERATORS)]
)
def test_every_operator_has_a_case_or_a_reason(format, supported):
    timed = {case.name for label, case in CASES.items() if label.startswith(format)}
    untimed = operators.tables()[format].UNTIMED
    assert set(supported) - timed == set(untimed)


def measure(pattern):
    return operators.measure(SimpleNamespace(filter=pattern, threads=[1], seconds=0))


def test_the_worst_come_first():
    rows = measure("small (Relu|RELU|Neg) f4")
    assert [row["correct"] for row in rows] == [True] * 3
    assert rows[0]["ratio"] <= rows[1]["ratio"] <= rows[2]["ratio"]


def test_a_wrong_result_is_noticed(monkeypatch):
    monkeypatch.setattr("ranvier.ort.InferenceSession.run", lambda _, names, feed: [feed["x0"]])
    assert not measure("small Neg f4")[0]["correct"]
