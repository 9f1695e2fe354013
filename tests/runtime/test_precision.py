"""How a precision is chosen, and where the choice goes."""

import pickle

import pytest

import ranvier
from ranvier.devices.reference import ReferenceDevice
from ranvier.nnapi import ModelBuilder, OperandType, OperationType


def _model(*, relaxed=False):
    builder = ModelBuilder()
    x, y = (builder.add_operand(OperandType.TENSOR_FLOAT32, [4]) for _ in range(2))
    builder.add_operation(OperationType.ABS, [x], [y])
    builder.identify_inputs_and_outputs([x], [y])
    builder.relax_float32_to_float16(relaxed)
    return builder.finish()


@pytest.mark.parametrize(
    ("asked", "variable", "relaxed", "expected"),
    [
        (None, "", False, "full"),
        (None, "", True, "fast"),
        (None, " Fast\n", False, "fast"),
        (None, "full", True, "full"),
        ("full", "fast", True, "full"),
        ("fast", "nonsense", False, "fast"),
    ],
)
def test_the_caller_then_the_environment_then_the_model_chooses(
    monkeypatch, asked, variable, relaxed, expected
):
    monkeypatch.setenv("RANVIER_PRECISION", variable)
    assert _model(relaxed=relaxed).compile(["reference"], precision=asked).precision == expected


def test_a_device_is_told_the_precision():
    seen = []

    class Listening(ReferenceDevice):
        def prepare(self, graph, options):
            seen.append(options.precision)
            return super().prepare(graph, options)

    for precision in ("fast", "full"):
        _model().compile([Listening()], precision=precision)
    assert seen == ["fast", "full"]


def test_a_pickle_keeps_the_precision_that_the_environment_chose(monkeypatch):
    monkeypatch.setenv("RANVIER_PRECISION", "fast")
    sent = pickle.dumps(_model().compile(["reference"]))
    monkeypatch.delenv("RANVIER_PRECISION")
    assert pickle.loads(sent).precision == "fast"


def test_an_unknown_precision_is_refused_where_it_was_given(monkeypatch):
    with pytest.raises(ranvier.InputError, match="precision is 16"):
        _model().compile(precision=16)
    monkeypatch.setenv("RANVIER_PRECISION", "half")
    with pytest.raises(ranvier.InputError, match="RANVIER_PRECISION"):
        _model().compile()
