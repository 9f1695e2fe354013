"""The generated functions that handle Python's own objects."""

import pickle
import sys

import numpy as np
import pytest

from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f32, i32
from ranvier.native.builtin import copy_if_alike, copying
from ranvier.ops.tensor import Tensor
from tests.support.native import Native, guarded

TYPES = "bool", "int8", "float16", "float32", "int64", "complex128"
SHAPES = (), (0,), (3, 0, 2), (1,), (2, 1, 5), (300, 500)


@pytest.fixture(scope="module", autouse=True)
def filler():
    """Its first output has the extents that its input holds, and its second is one longer."""
    builder = Builder()
    extents = Tensor(builder, builder.input(TensorType(i32, (2,))))
    rows, columns = builder.read_sizes(extents.value, low=0)
    x = Tensor(builder, builder.input(TensorType(f32, ())))
    outputs = x.broadcast_to(rows, 3, columns), x.broadcast_to(rows * columns + 1)
    native = Native(builder.finish([y.value for y in outputs]), profile=True)
    assert copying.into is not copy_if_alike
    return native


def counting(shape, dtype):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def layouts(array):
    yield guarded(array)
    yield np.array(array, order="F")
    yield np.stack([array, array], -1)[..., 0]
    yield np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_copies_are_numpys(shape, dtype):
    for value in layouts(counting(shape, np.int16).astype(dtype)):
        copy = copying.of(value)
        np.testing.assert_array_equal(copy, value, strict=True)
        assert copy.flags.owndata and copy.flags.c_contiguous and copy.flags.writeable
        for target in list(layouts(np.zeros(shape, dtype)))[:-1]:
            assert copying.into(target, value)
            np.testing.assert_array_equal(target, value)


def test_what_is_not_alike_is_not_copied():
    x, target = counting((2, 3), f32), np.zeros((2, 3), f32)
    shaped = x.T, x[0], x[None], x[:1], x[0, 0], np.ones((), f32)
    typed = x.astype(i32), x.astype(">f4"), x.astype(object), np.ma.array(x), x.tolist(), None
    for value in (*shaped, *typed):
        assert not copying.into(target, value)
        assert not copy_if_alike(target, value)
    assert not target.any()
    unpickled = pickle.loads(pickle.dumps(x))
    assert copying.into(target, unpickled) == copy_if_alike(target, unpickled)


def test_a_read_only_target_is_refused():
    target = np.zeros(3, f32)
    target.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        copying.into(target, np.ones(3, f32))


def test_a_copy_may_overlap_its_source():
    x = counting((100,), i32)
    assert copying.into(x[1:], x[:-1])
    assert x.tolist() == [1, *range(1, 100)]


def test_no_reference_is_gained_or_lost():
    # NumPy's own types are shared, and may be immortal.
    dtype = np.dtype(np.float32, copy=True)
    x, target = np.ones(8, dtype), np.zeros(8, dtype)
    before = [sys.getrefcount(each) for each in (x.dtype, x, target)]
    for _ in range(100):
        assert copying.into(target, x) and copying.into(target, x[::-1])
        assert copying.of(x).dtype == copying.of(x[::2]).dtype
    assert [sys.getrefcount(each) for each in (x.dtype, x, target)] == before


def test_outputs_that_data_sizes_are_new_arrays(filler):
    extents, x, kept = np.zeros(2, i32), np.zeros((), f32), []
    call = filler.workspace.bind([extents, x], [None, None], {})
    shapes = (2, 5), (0, 4), (1, 1), (300, 400), (5, 2), (300, 400)
    for number, shape in enumerate(shapes):
        extents[:], x[...] = shape, number
        assert call.launch() == 0
        kept.append([take() for take in call.takers.values()])
    for number, ((rows, columns), (first, second)) in enumerate(zip(shapes, kept, strict=True)):
        np.testing.assert_array_equal(first, np.full((rows, 3, columns), number, f32), strict=True)
        np.testing.assert_array_equal(second, np.full(rows * columns + 1, number, f32), strict=True)


def test_a_launch_keeps_its_arrays_alive(filler):
    launch = filler.workspace.bind([np.ones(2, i32), np.full((), 7, f32)], [None, None], {}).launch
    in_their_place = [np.zeros(2, i32) for _ in range(16)]
    assert launch() == 0
    assert filler.workspace.takers[1]().tolist() == [7, 7]
    del in_their_place
