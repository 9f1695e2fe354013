import subprocess
import sys
from pathlib import Path

import pytest

import ranvier
from ranvier.devices.cpu import CpuDevice
from ranvier.model import internals
from tests.fuzz import extremes, mutants
from tests.fuzz.trial import STAGES, attempt
from tests.support import needs

COMMAND = Path(__file__).parents[2] / "conformance" / "fuzz.py"


def test_a_sample_of_mutants_gives_no_finding():
    for name in mutants.SHARED_MODELS:
        needs.shared("models", "tflite", f"{name}.tflite")
    sweep = subprocess.run(
        [sys.executable, COMMAND, "--count", "2000"], capture_output=True, text=True, check=False
    )
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
    rows = [line.split() for line in sweep.stdout.splitlines()[1:-1]]
    for name, *cells in rows:
        counts = dict(zip(STAGES, map(int, cells), strict=True))
        assert 0 < counts["ran"] < counts["tried"], name


def test_an_exception_that_the_runtime_wraps_is_a_finding(monkeypatch):
    data = extremes.tflite_unary((4,))
    monkeypatch.setattr(CpuDevice, "prepare", lambda *_: 1 // 0)
    with pytest.raises(ranvier.Error):
        ranvier.load(data).compile(["cpu"], fallback=False)
    with pytest.raises(ZeroDivisionError):
        attempt(data, set(), reach=lambda stage: None)


def test_an_internal_error_is_a_finding_even_without_a_cause(monkeypatch):
    def fail(*_):
        raise ranvier.InternalError("a rule changed a type")

    monkeypatch.setattr(internals, "lower", fail)
    with pytest.raises(ranvier.InternalError):
        attempt(extremes.tflite_unary((4,)), set(), reach=lambda stage: None)
