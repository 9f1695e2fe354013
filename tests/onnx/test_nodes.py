"""The `onnx` package's node tests. conformance/onnx.py runs them all on any device."""

import random
import re

import pytest

import ranvier
from ranvier.devices.cpu import CpuDevice
from tests.support import onnx_nodes
from tests.support.onnx_text import compare, floats, parse

NAMES = list(onnx_nodes.cases())
BATCHES = 8
CPU_SAMPLE = 120
DELICATE = ["test_pow_types_int64_float32", "test_constant_pad"]
REFUSALS = re.compile(
    r"not supported: (ai\.onnx\.(ml|preview)\.|ImageDecoder|TfIdf|DequantizePacked)"
    r"|Dropout in training mode|but is 'mean'"
)
RARE_TYPES = re.compile(r"float[468]|int[24]\b")


def faults(names, device):
    for name in names:
        case = onnx_nodes.cases()[name]
        if not onnx_nodes.is_numeric(onnx_nodes.model_of(case)):
            continue
        outcome = onnx_nodes.on_ranvier(case, device)
        if outcome.verdict == "refused" and not REFUSALS.search(outcome.detail):
            yield name, outcome
        if outcome.verdict == "handed over" and not RARE_TYPES.search(outcome.detail):
            yield name, outcome
        if outcome.verdict == "wrong" and not onnx_nodes.is_disputed(case, device):
            yield name, outcome


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_case_on_the_reference(batch):
    assert list(faults(NAMES[batch::BATCHES], "reference")) == []


@pytest.mark.parametrize("batch", range(BATCHES))
def test_a_sample_on_the_cpu(batch):
    sample = [*random.Random(0).sample(NAMES, CPU_SAMPLE), *DELICATE]
    assert list(faults(sample[batch::BATCHES], "cpu")) == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test_string_concat", "on strings"),
        ("test_adam", "Adam"),
    ],
)
def test_a_refusal_names_the_operator_or_the_type(name, cause):
    outcome = onnx_nodes.on_ranvier(onnx_nodes.cases()[name], "reference")
    assert outcome.verdict == "refused"
    assert cause in outcome.detail


def test_the_helpers_fail_when_the_cpu_cannot_compile(monkeypatch):
    monkeypatch.setenv("RANVIER_CACHE_MB", "0")
    monkeypatch.setattr(CpuDevice, "prepare", lambda *_: 1 // 0)
    with pytest.raises(ranvier.Error, match="ZeroDivisionError"):
        onnx_nodes.on_ranvier(onnx_nodes.cases()["test_abs"], "cpu")
    with pytest.raises(ranvier.Error, match="ZeroDivisionError"):
        compare(parse("(float[3] x) => (float[3] y) { y = Abs(x) }"), floats(3))
