"""The references, against scalar definitions and the corners that their docstrings promise."""

import math
from fractions import Fraction

import numpy as np
import pytest

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.errors import DataError, DeadlineError
from ranvier.graph.evaluate import evaluate
from ranvier.graph.op import Context
from ranvier.graph.types import boolean, f32, i8, i32, u8
from ranvier.testing.graphs import run
from tests.support.tracing import LENGTH, graph_of, typed, weights

NAN, INF, LEAST = math.nan, math.inf, -(2**31)

CORNERS = [
    (ops.Binary("div"), i32, [[7, -7, 7, LEAST], [2, 2, 0, -1]], [3, -3, 0, LEAST]),
    (ops.Binary("rem"), i32, [[7, -7, 7], [-2, 2, 0]], [1, -1, 0]),
    (ops.Binary("floor_div"), i32, [[-7, 7], [2, 0]], [-4, 0]),
    (ops.Binary("floor_mod"), i32, [[-7, 7], [2, -2]], [1, -1]),
    (ops.Binary("pow"), i32, [[2, -1, 3], [-1, -3, 2]], [0, -1, 9]),
    (ops.Binary("shift_left"), i8, [[1, 1], [7, 9]], [-128, 2]),
    (ops.Binary("add"), u8, [[200], [100]], [44]),
    (ops.Binary("max"), f32, [[NAN, 1], [1, NAN]], [NAN, NAN]),
    (ops.Unary("round_away"), f32, [[0.5, -2.5, 0.49999997]], [1, -3, 0]),
    (ops.Unary("round_even"), f32, [[0.5, -2.5, 1.5]], [0, -2, 2]),
    (ops.Unary("clz"), i32, [[0, 1, -1]], [32, 31, 0]),
    (ops.Clamp(0, 6), f32, [[NAN, -INF, 7]], [NAN, 0, 6]),
    (ops.Cast(i8), f32, [[NAN, -1.9, 300, -INF]], [0, -1, 127, -128]),
    (ops.Cast(i8), i32, [[300]], [44]),
    (ops.ArgReduce("max", 0), f32, [[1, 3, 3]], [1]),
    (ops.ArgReduce("min", 0), f32, [[1, NAN, 0]], [1]),
    (ops.Reduce("max", (0,)), f32, [[]], [-INF]),
    (ops.Accumulate("add", 0), i8, [[100, 100]], [100, -56]),
    (ops.TopK(3), f32, [[2, 5, NAN, 5]], [2, 1, 3]),
    (ops.Softmax(), f32, [[1000, 1000, -INF]], [0.5, 0.5, 0]),
    (ops.Normalize(0), f32, [[1, 3]], [-1, 1]),
    (ops.Scatter("add"), i32, [[0, 0], [1, 1], [3, 4]], [0, 7]),
    (ops.Scatter(), i32, [[0, 0], [1, 1], [3, 4]], [0, 4]),
    (ops.Pad(((2, 0),), "symmetric"), i32, [[1, 2, 3], 0], [2, 1, 1, 2, 3]),
]


@pytest.mark.parametrize(("op", "dtype", "operands", "expected"), CORNERS)
def test_corner(op, dtype, operands, expected):
    with np.errstate(all="ignore"):
        results = op.run(Context(), *(np.array(operand, dtype) for operand in operands))
    np.testing.assert_array_equal(results[-1], expected)


def half_up(x):
    return math.floor(x + Fraction(1, 2))


def half_away(x):
    return half_up(x) if x >= 0 else -half_up(-x)


ROUNDINGS = {
    ops.Rounding.SINGLE: lambda product, shift: half_up(Fraction(product, 2**shift)),
    ops.Rounding.DOUBLE: lambda product, shift: half_away(
        Fraction(half_up(Fraction(product, 2 ** min(shift, 31))), 2 ** max(shift - 31, 0))
    ),
    ops.Rounding.TOSA_DOUBLE: lambda product, shift: half_up(
        Fraction(product + (shift > 31) * (2**30 if product >= 0 else -(2**30)), 2**shift)
    ),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_requantize_rounds_as_its_rule_says(rounding):
    rng = np.random.default_rng(0)
    x, shifts = rng.integers(-999, 999, 2000, i32), rng.integers(29, 38, 2000, i32)
    # A power of two makes ties common.
    multipliers = np.where(x % 3, rng.integers(1 << 30, 1 << 31, 2000), 1 << 30).astype(i32)
    found = ops.Requantize(rounding, i8, 3, (-100, 120)).reference(x, multipliers, shifts)
    triples = zip(x.tolist(), multipliers.tolist(), shifts.tolist(), strict=True)
    expected = [ROUNDINGS[rounding](value * scale, shift) + 3 for value, scale, shift in triples]
    np.testing.assert_array_equal(found, np.clip(expected, -100, 120))


WINDOW = ops.Window(stride=(2, 1), dilation=(1, 2), padding=((1, 0), (2, 1)))


def taps(image, y, x):
    """The places and pixels that a 2 by 3 `WINDOW` sees inside the image."""
    for row, column in np.ndindex(2, 3):
        source = 2 * y + row - 1, x + 2 * column - 2
        if 0 <= source[0] < image.shape[1] and 0 <= source[1] < image.shape[2]:
            yield row, column, image[0][source].astype(int)


def test_convolutions_and_pools_follow_their_definitions():
    image = weights(1, 5, 6, 4, dtype=u8)
    grouped, depthwise = weights(6, 2, 3, 2, dtype=i8), weights(2, 3, 4, 2, dtype=i8)
    zeros = {"input_zero_point": 9, "weight_zero_point": -2}
    conv = ops.Conv2d(WINDOW, groups=2, **zeros).reference(image, grouped)
    each = ops.DepthwiseConv2d(WINDOW, **zeros).reference(image, depthwise)
    pooled = ops.Pool2d("max", (2, 3), WINDOW).reference(image)
    assert conv.shape == (1, 3, 5, 6)
    for y, x in np.ndindex(3, 5):
        seen = [(r, c, pixel - 9) for r, c, pixel in taps(image, y, x)]
        for o in range(6):
            products = (
                p.reshape(2, 2)[o // 3] @ (grouped[o, r, c] + np.int64(2)) for r, c, p in seen
            )
            assert conv[0, y, x, o] == sum(products)
        products = (p[:, None] * (depthwise[r, c] + np.int64(2)) for r, c, p in seen)
        np.testing.assert_array_equal(each[0, y, x], sum(products).ravel())
        np.testing.assert_array_equal(pooled[0, y, x], np.max([p + 9 for *_, p in seen], axis=0))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_a_data_error(index):
    with pytest.raises(DataError, match=f"{index} on an axis of 3"):
        ops.Gather(0).reference(np.zeros(3), np.array([index]))


def test_a_scan_runs_backwards_and_stacks_in_place():
    def function(x):
        body = graph_of(lambda total, v: [total + v] * 2, typed(), typed(), parent=x.builder)
        return x.like(0).apply_many(ops.Scan(body, LENGTH, 1, 1, backwards=True), x)

    total, running = run(graph_of(function, typed(LENGTH)), [np.float32([1, 2, 4])], {"length": 3})
    assert (total, running.tolist()) == (7, [7, 6, 4])


def test_a_loop_may_grow_its_tensor():
    def function(x):
        size = x.builder.fresh()
        condition = graph_of(
            lambda v: v.reduce("add", [0]).compare("<", 5), typed(size), parent=x.builder
        )
        body = graph_of(lambda v: v.concat([v], 0), typed(size), parent=x.builder)
        return x.apply(ops.While(condition, body, (size,)))

    assert run(graph_of(function, typed(1)), [np.ones(1, f32)])[0].shape == (8,)


def test_branches_may_differ_in_size():
    size = dims.symbol("size")
    branches = [
        graph_of(lambda v, n=n: v.slice(0, 0, n), typed(3), parent=Builder()) for n in (1, 2)
    ]
    choice = ops.If(*branches, ((size,),), (size,))
    graph = graph_of(
        lambda flag, x: x.iota(*flag.apply(choice, x).shape), typed(dtype=boolean), typed(3)
    )
    for flag, expected in ((True, [0]), (False, [0, 1])):
        assert run(graph, [np.array(flag), np.zeros(3, f32)])[0].tolist() == expected


def test_an_endless_loop_times_out():
    def function(flag):
        same = graph_of(lambda v: v, flag.type, parent=flag.builder)
        return flag.apply(ops.While(same, same))

    graph = graph_of(function, typed(dtype=boolean))
    with pytest.raises(DeadlineError, match="loop ran for more than"):
        evaluate(graph, [np.array(True)], Context(loop_timeout=0.01))
