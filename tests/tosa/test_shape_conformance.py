"""The cases whose answers come from MLIR's shape inference and verifier."""

import json

import pytest

import ranvier
from ranvier.graph import dims
from ranvier.model import internals
from tests.support import needs

FOLDER = needs.shared("conformance", "tosa-shapes")
CASES = [case for path in sorted(FOLDER.glob("*.json")) for case in json.loads(path.read_text())]


def cases(has_answer):
    chosen = [case for case in CASES if has_answer == ("concrete" in case)]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


@cases(has_answer=False)
def test_a_broken_program_is_refused_on_loading(case):
    with pytest.raises(ranvier.Error):
        ranvier.load(case["mlir"].encode())


@cases(has_answer=True)
def test_shapes_are_at_least_as_precise_as_mlirs(case):
    model = ranvier.load(case["mlir"].encode())
    found = [port.shape for port in model.outputs]
    for shape, expected in zip(found, case["expected"].get("results", []), strict=False):
        if expected["shape"] is not None:
            assert shape is not None
            pairs = zip(shape, expected["shape"], strict=True)
            assert all(extent in (None, dim) for dim, extent in pairs)

    operands = zip(case["operands"], case["concrete"]["operand_shapes"], strict=True)
    given = [tuple(shape) for operand, shape in operands if "value" not in operand]
    wanted = [tuple(shape) for shape in case["concrete"]["result_shapes"]]
    sizes = {
        str(dim): extent
        for port, shape in zip(internals.source(model).inputs, given, strict=True)
        for dim, extent in zip(port.shape or (), shape, strict=port.shape is not None)
    }
    for shape, concrete in zip(found, wanted, strict=True):
        if shape is not None:
            values = [dims.substitute(dim, sizes) for dim in shape]
            pairs = zip(values, concrete, strict=True)
            assert all(value == extent for value, extent in pairs if isinstance(value, int))

    shapes = {port.name: shape for port, shape in zip(model.inputs, given, strict=True)}
    compiled = model.compile(devices=["reference"], shapes=shapes)
    assert [port.shape for port in compiled.outputs] == wanted
