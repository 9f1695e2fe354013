"""Nothing that a file sets is ignored in silence."""

import numpy as np
import pytest

import ranvier
from ranvier.formats.flatbuffer import Buffer
from ranvier.formats.tosa import schema
from tests.support import tosa_oracle
from tests.support.tosa_flatbuffer import Block, Operator, Tensor, write
from tests.support.tosa_text import Function, load, run
from tests.tosa import test_control_flow, test_legacy

X = np.float32([-1, 2])


def absolute(**attributes):
    f = Function()
    return f.returning(f.add("abs", f.input("x", (2,)), **attributes))


def flatbuffer(**attributes):
    tensors = [Tensor("x", [2]), Tensor("y", [2])]
    return write(
        [Block("main", tensors, [Operator("abs", ["x"], ["y"], attributes)], ["x"], ["y"])]
    )


def test_an_unknown_attribute_leaves_the_shapes_but_stops_a_run():
    model = load(absolute(saturate="true"))
    assert model.outputs[0].shape == (2,)
    with pytest.raises(ranvier.UnsupportedError, match=r"(?s)operator 0.*saturate = True"):
        model.compile(["reference"])


def test_an_annotation_has_no_effect():
    assert run(absolute(**{"my.layer": 3, "_device": '"npu"'}), X)[0].tolist() == [1, 2]


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("case", test_legacy.CASES)
def test_no_operator_overlooks_an_attribute(case, is_old):
    before, _, after = test_legacy.written(case, is_old).rpartition(") {")
    with pytest.raises(ranvier.UnsupportedError, match="attribute odd = 1"):
        run(f"{before}) {{odd = 1{', ' * (after[0] != '}')}{after}", test_legacy.IMAGE)


def test_an_unknown_field_of_old_quantization_is_refused():
    text = test_legacy.written("conv2d", is_old=True).replace("weight_zp", "bias_zp")
    with pytest.raises(ranvier.UnsupportedError, match="bias_zp = 2"):
        run(text, test_legacy.IMAGE)


def test_an_attribute_of_control_flow_is_refused():
    text = test_control_flow.ACCUMULATOR.replace("%now = tosa.variable_read @total", "\0")
    model = load(text.replace("\0", "%now = tosa.variable_read @total {stale}"))
    with pytest.raises(ranvier.UnsupportedError, match="stale"):
        model.compile(["reference"])


def test_a_field_from_a_later_schema_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(schema.ATTRIBUTES, "abs", ("axis",))
        data = flatbuffer(axis=1)
    with pytest.raises(ranvier.UnsupportedError, match="field 0 of the operator's attributes"):
        ranvier.load(data)


@pytest.mark.parametrize(("slot", "version"), [(0, r"2\.\d"), (1, r"1\.2")])
def test_a_flatbuffer_of_a_later_version_is_refused(slot, version):
    data = bytearray(tosa_oracle.serialized(test_control_flow.ACCUMULATOR))
    table = Buffer(data, "").root().table(schema.RootField.VERSION)
    assert table.has(slot)
    data[table._position + table._offsets[slot]] = 2
    with pytest.raises(ranvier.UnsupportedError, match=f"TOSA {version}"):
        ranvier.load(data)


@pytest.mark.parametrize(
    "stated",
    [
        'tosa.fbs_version = "VERSION"',
        'tosa.target_env = #tosa.target_env<specification_version = "VERSION">',
    ],
)
def test_text_of_a_later_version_has_shapes_but_cannot_run(stated):
    text = f"module attributes {{{stated}}} {{ {absolute()} }}"
    assert run(text.replace("VERSION", "1.1.draft"), X)[0].tolist() == [1, 2]
    model = load(text.replace("VERSION", "1.2"))
    assert model.outputs[0].shape == (2,)
    with pytest.raises(ranvier.UnsupportedError, match=r"TOSA 1\.2"):
        model.compile(["reference"])
