"""Weights of 2 and 4 bits give LiteRT's results without being widened in memory."""

import numpy as np
import pytest

import ranvier
from ranvier.graph.types import f16, f32, i8, i32
from tests.support.stored import stored_bytes
from tests.support.tflite_models import Model, Spec, check, run_litert, run_ranvier

RANDOM = np.random.default_rng(0)


def steps(bits, *shape):
    return RANDOM.integers(-(1 << bits - 1), 1 << bits - 1, shape).astype(i8)


def by_row(bits, rows):
    return Spec(type=f"INT{bits}", scale=RANDOM.uniform(0.01, 0.02, rows).astype(f32))


def assert_packed(data, weights, bits):
    assert stored_bytes(ranvier.load(data)) < weights.size * (bits + 2) / 8


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(("rows", "depth"), [(96, 250), (32, 9000)])
def test_a_hybrid_layer_keeps_literts_bits(rows, depth, asymmetric):
    """In the first row, the sums grow as large as they can."""
    model, weights, x = Model(), steps(4, rows, depth), RANDOM.normal(size=(3, depth)).astype(f32)
    weights[0], x[0] = -7, 1
    operands = [model.input(Spec(x.shape)), model.constant(weights, by_row(4, rows)), None]
    layer = model.op("FULLY_CONNECTED", operands, asymmetricQuantizeInputs=asymmetric)
    data = model.outputs(layer).to_bytes()
    found = run_ranvier(ranvier.load(data), [[x]], "cpu")
    np.testing.assert_array_equal(found, run_litert(data, [[x]]))
    assert_packed(data, weights, 4)


@pytest.mark.parametrize("bits", [2, 4])
def test_an_integer_layer(bits):
    model, weights, x = Model(), steps(bits, 512, 520), steps(8, 3, 520)
    rows = model.input(Spec(x.shape, i8, 0.01, -7))
    operands = [rows, model.constant(weights, by_row(bits, 512)), None]
    layer = model.op("FULLY_CONNECTED", operands, Spec(dtype=i8, scale=0.01 * bits, zero_point=3))
    data = model.outputs(layer).to_bytes()
    check(data, [x])
    assert_packed(data, weights, bits)


@pytest.mark.parametrize("has_blocks", [False, True])
@pytest.mark.parametrize("operator", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_layers_and_lookups(operator, has_blocks):
    model, weights = Model(), steps(4, 96, 256)
    is_layer = operator == "FULLY_CONNECTED"
    x = RANDOM.normal(size=(3, 256)).astype(f32) if is_layer else np.array([95, 0, 7], i32)
    operands = [
        model.input(Spec(x.shape, x.dtype)),
        model.constant(weights, Spec(type="INT4") if has_blocks else by_row(4, 96)),
    ]
    version = 17 if is_layer and has_blocks else 1
    model.outputs(model.op(operator, operands + [None] * is_layer, operator_version=version))
    if has_blocks:
        model.quantize_in_blocks(1, RANDOM.uniform(0.01, 0.02, (96, 8)).astype(f16), shape=[1, 32])
    check(model.to_bytes(), [x])
    assert_packed(model.to_bytes(), weights, 4)


@pytest.mark.parametrize("operator", ["FULLY_CONNECTED", "GATHER"])
def test_weights_that_are_dequantized_first(operator):
    model, weights = Model(), steps(4, 96, 256)
    x = np.int32([[95, 0]]) if operator == "GATHER" else RANDOM.normal(size=(3, 256)).astype(f32)
    given = model.input(Spec(x.shape, x.dtype))
    real = model.op("DEQUANTIZE", [model.constant(weights, by_row(4, 96))], Spec(weights.shape))
    operands = [real, given] if operator == "GATHER" else [given, real, None]
    data = model.outputs(model.op(operator, operands)).to_bytes()
    check(data, [x])
    assert_packed(data, weights, 4)
