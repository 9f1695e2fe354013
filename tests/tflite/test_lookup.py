"""Lookups, hashing and the older normalizations against LiteRT."""

import numpy as np
import pytest

import ranvier
from tests.support.tflite_models import DEVICES, Model, Spec, check, run_ranvier

ROWS = np.array([3, 0, 3, 4], np.int32)


def draw(shape, dtype, reach=100, seed=0):
    return np.random.default_rng(seed).uniform(-reach, reach, shape).astype(int).astype(dtype)


def embedding(table, spec, result):
    model = Model()
    operands = [model.input(Spec((-1,), np.int32)), model.constant(table, spec)]
    return model.outputs(model.op("EMBEDDING_LOOKUP", operands, result))


@pytest.mark.parametrize(
    ("dtype", "spec", "result"),
    [
        (np.float32, None, Spec()),
        (np.int32, None, Spec(dtype=np.int32)),
        (np.int8, Spec(scale=0.5, zero_point=3), Spec(dtype=np.int8, scale=0.5, zero_point=3)),
        (np.int8, Spec(scale=0.3), Spec()),
        (np.uint8, Spec(scale=0.3), Spec()),
        (np.int8, Spec(scale=[0.1, 0.2, 0.3, 0.4, 0.5]), Spec()),
        (np.int8, Spec(scale=[0.1, 0.2, 0.3, 0.4, 0.5], type="INT4"), Spec(dtype=np.float16)),
    ],
)
def test_embedding(dtype, spec, result):
    check(embedding(draw((5, 2, 4), dtype, reach=8), spec, result).to_bytes(), [ROWS], [ROWS[:1]])


def test_embedding_in_blocks():
    model = embedding(draw((5, 64), np.int8, reach=8), Spec(type="INT4"), Spec())
    model.quantize_in_blocks(1, draw((5, 2), np.float16, seed=1), size=32)
    check(model.to_bytes(), [ROWS])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("row", [-1, 5])
def test_a_row_outside_the_table_is_an_error(device, row):
    model = ranvier.load(embedding(draw((5, 2), np.float32), None, Spec()).to_bytes())
    with pytest.raises(ranvier.DataError, match="out of range"):
        run_ranvier(model, [[np.array([row], np.int32)]], device)


@pytest.mark.parametrize("combiner", range(3))
def test_sparse_embedding(combiner):
    model = Model()
    places = np.array([[0, 0, 0], [0, 0, 2], [1, 1, 0], [2, 0, 1]], np.int32)
    inputs = [ROWS, places, np.array([3, 2, 4], np.int32), np.array([1, 2, 4, 0.5], np.float32)]
    operands = [model.input(Spec(x.shape, x.dtype)) for x in inputs]
    operands.append(model.constant(draw((5, 2, 3), np.float32)))
    model.outputs(model.op("EMBEDDING_LOOKUP_SPARSE", operands, combiner=combiner))
    check(model.to_bytes(), inputs)


@pytest.mark.parametrize("count", [1, 2, 8, 37])
def test_hashtable(count):
    model, wanted = Model(), np.arange(-25, 100, dtype=np.int32)
    keys, values = np.arange(count, dtype=np.int32) * 3 - 20, draw((count, 2), np.float32)
    operands = [model.input(Spec(wanted.shape, np.int32)), *map(model.constant, (keys, values))]
    model.outputs(*model.op("HASHTABLE_LOOKUP", operands, [Spec(), Spec(dtype=np.uint8)]))
    ((_, hits),) = check(model.to_bytes(), [wanted])
    assert hits.sum() == count


# The hash treats keys of up to 7, 16, 32 and 64 bytes, and longer ones, each in its own way.
@pytest.mark.parametrize("length", [5, 7, 8, 16, 17, 32, 33, 64, 65, 128, 129, 300])
def test_hashing(length):
    model, items = Model(), draw((3, length - 4), np.uint8)
    operands = [model.constant(draw((4, 16), np.float32)), model.input(Spec(items.shape, np.uint8))]
    weights = model.constant([0.5, -2.0, 1.0])
    sparse = model.op("LSH_PROJECTION", operands, Spec(dtype=np.int32), type=1)
    dense = model.op("LSH_PROJECTION", [*operands, weights], Spec(dtype=np.int32), type=2)
    check(model.outputs(sparse, dense).to_bytes(), [items], devices=["reference"])


@pytest.mark.parametrize("depth", [1, 7, 300])
@pytest.mark.parametrize(("dtype", "zero"), [(np.float32, 0), (np.int8, 0), (np.uint8, 128)])
def test_l2_normalization(depth, dtype, zero):
    model, is_float = Model(), dtype == np.float32
    reaches = np.geomspace(0.5, 100, 60)[:, None]
    x = draw((60, depth), int, reaches) + (0 if is_float else zero + 9)
    first = model.input(Spec(x.shape, dtype, None if is_float else 0.1, zero + 9))
    result = Spec((), dtype, None if is_float else 1 / 128, zero)
    model.outputs(model.op("L2_NORMALIZATION", [first], result, table="L2Norm"))
    check(model.to_bytes(), [x.astype(dtype)])


@pytest.mark.parametrize("radius", [0, 2, 50])
def test_local_response_normalization(radius):
    model, x = Model(), draw((2, 3, 2, 9), np.float32)
    options = {"radius": radius, "bias": 2.0, "alpha": 0.01, "beta": 0.75}
    model.outputs(model.op("LOCAL_RESPONSE_NORMALIZATION", [model.input(Spec(x.shape))], **options))
    # The reference kernel leaves out the last element of each window, unlike the usual one.
    check(model.to_bytes(), [x], resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES")
