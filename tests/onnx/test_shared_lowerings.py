"""The lowerings of indexing, elementary functions and random numbers that formats share."""

import numpy as np
import pytest

from ranvier.formats.recipes import elementary, indexing
from ranvier.formats.recipes.random import Generator
from ranvier.graph.builder import Builder
from ranvier.graph.errors import DataError
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.types import TensorType
from ranvier.ops.tensor import Tensor

RANDOM = np.random.default_rng(0)


def run(function, *arrays):
    builder = Builder()
    inputs = [Tensor(builder, builder.input(TensorType(a.dtype, a.shape))) for a in arrays]
    results = function(*inputs)
    several = isinstance(results, tuple)
    graph = builder.finish([t.value for t in (results if several else [results])])
    outputs = evaluate(graph, arrays, Context())
    return outputs if several else outputs[0]


@pytest.mark.parametrize(
    "name", ["log1p", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
)
def test_functions_are_accurate_from_tiny_to_infinite(name):
    sizes = np.array([0, 1e-30, 1e-7, 1e-3, 0.5, 0.9999, 1, 1.0001, 3, 89, 1e5, 1e30, np.inf])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = getattr(np, "arc" + name[1:] if name[0] == "a" else name)(
            x.astype(np.float64)
        ).astype(np.float32)
    np.testing.assert_allclose(run(getattr(elementary, name), x), expected, rtol=1e-6)


def test_softplus_neither_overflows_nor_vanishes():
    x = np.array([-80, -20, 0, 20, 200], np.float32)
    np.testing.assert_allclose(run(elementary.softplus, x), np.logaddexp(0, x), rtol=1e-6)


@pytest.mark.parametrize("coordinate", [[0, 3], [1, -1], [2, 0]])
def test_each_coordinate_is_checked_against_its_own_axis(coordinate):
    x, coordinates = np.zeros((2, 3), np.float32), np.array([coordinate])
    with pytest.raises(DataError, match="out of range"):
        run(indexing.gather_nd, x, coordinates)
    with pytest.raises(DataError, match="out of range"):
        run(indexing.scatter_nd, x, coordinates, x[0, :1])


@pytest.mark.parametrize("shape", [(0,), (20,), (20, 2), (30, 2, 2)])
def test_unique_agrees_with_numpy(shape):
    x = RANDOM.integers(-1, 2, shape)
    expected = np.unique(x, True, True, True, axis=0)
    found = run(lambda x: indexing.unique(x, ascending=True), x)
    for have, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(have, want.reshape(have.shape))
    values, first, inverse, _ = run(indexing.unique, x)
    np.testing.assert_array_equal(first, np.sort(expected[1]))
    np.testing.assert_array_equal(values[inverse], x)


def test_segments_drop_negative_numbers_and_refuse_large_ones():
    def total(x, segments):
        return indexing.segment_reduce(x, segments, 3, "add", 0)

    x = np.arange(4.0)
    assert run(total, x, np.array([2, -5, 0, 2])).tolist() == [2, 0, 3]
    with pytest.raises(DataError):
        run(total, x, np.array([0, 0, 0, 3]))


def test_philox_gives_the_published_words_for_a_zero_key():
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    found = run(lambda counter: Generator(counter).uniform((4,)), np.zeros((), np.uint64))
    np.testing.assert_array_equal(found, (words & 0x7FFFFF) / 2**23)


def test_draws_follow_their_distributions_and_advance_the_counter():
    def draw(counter, logits):
        generator = Generator(counter, seed=-7, stream=3)
        return generator.normal((9999,)), generator.multinomial(logits, 9999), generator.counter

    logits = np.array([[0, -np.inf, np.log(3)]], np.float32)
    normal, classes, counter = run(draw, np.zeros((), np.uint64), logits)
    np.testing.assert_allclose([normal.mean(), normal.std()], [0, 1], atol=0.03)
    np.testing.assert_allclose(np.bincount(classes[0]) / 9999, [0.25, 0, 0.75], atol=0.02)
    assert not np.array_equal(run(draw, counter, logits)[0], normal)
