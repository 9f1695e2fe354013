import numpy as np
import pytest

from ranvier import ops
from ranvier.graph.types import f32, i8, i16, i32, i64, u8
from ranvier.testing.graphs import run
from tests.support.tracing import BATCH, LENGTH, graph_of, names, simplified, typed, weights


def requantized(x, dtype=i8, shift=38, zero_point=0):
    return x.apply(ops.Requantize(ops.Rounding.DOUBLE, dtype, zero_point), 1 << 30, shift)


def through_floats(x, function):
    real = (x.cast(i32) - 3).cast(f32) * 0.05
    return (function(real) / 0.05).unary("round_even").cast(i8)


CASES = {
    "neutral": (f32, lambda x: (1 * x + np.zeros(4) - 0) / 1, ""),
    "neutral that broadcasts": (f32, lambda x: x + np.zeros((2, 1, 4)), "add"),
    "zero less x": (f32, lambda x: 0 - x, "sub"),
    "double negation": (i32, lambda x: ~~x, ""),
    "relu6": (f32, lambda x: x.binary("max", 0).binary("min", 6), "Clamp"),
    "disjoint clamps": (f32, lambda x: x.clamp(-2, -1).clamp(1, 2), "Clamp"),
    "bound that is no number": (f32, lambda x: x.clamp(np.nan).clamp(0, 6), "Clamp Clamp"),
    "clamp of the whole range": (i8, lambda x: x.clamp(-128, 500), ""),
    "huge bound": (i64, lambda x: x.binary("max", 2**62 + 1), "Clamp"),
    "clamp after requantize": (i32, lambda x: requantized(x).clamp(0, 90), "Requantize"),
    "narrowed": (i32, lambda x: requantized(x, i32).clamp(0, 200).cast(u8), "Requantize"),
    "narrowing that wraps": (i32, lambda x: requantized(x, i32, 31).cast(u8), "Requantize Cast"),
    "widened and back": (i8, lambda x: x.cast(i32).cast(i8), ""),
    "narrowed and back": (i32, lambda x: x.cast(i8).cast(i32), "Cast Cast"),
    "saturated by a float": (i16, lambda x: x.cast(f32).cast(i8), "Cast Cast"),
    "square": (f32, lambda x: x.binary("pow", 2), "mul"),
    "root": (f32, lambda x: x.unary("abs").binary("pow", 0.5), "abs sqrt"),
    "exact cube": (f32, lambda x: x.binary("pow", 3), "pow"),
    "cube of a sum": (f32, lambda x: x.reduce("add", [1]).binary("pow", 3), "Reduce mul mul"),
    "exact reciprocal": (f32, lambda x: x / -8, "mul"),
    "inexact reciprocal": (f32, lambda x: x / 3, "div"),
    "integer division": (i32, lambda x: x / 8, "div"),
    "broadcast operand": (
        f32,
        lambda x: x * x.reduce("max", [1]).broadcast_to(*x.shape),
        "Reduce mul",
    ),
    "tanh": (i8, lambda x: through_floats(x, lambda v: v.unary("tanh")), "Table"),
    "swish": (u8, lambda x: through_floats(x, lambda v: v * v.unary("sigmoid")), "Table"),
    "two tables": (
        i8,
        lambda x: through_floats(through_floats(x, lambda v: v * v), lambda v: v.unary("sin")),
        "Table",
    ),
    "x times its table": (i8, lambda x: x * through_floats(x, lambda v: v.unary("sin")), "Table"),
    "only dequantized": (i8, lambda x: through_floats(x, lambda v: v + 0.15), ""),
    "relu": (i8, lambda x: through_floats(x, lambda v: v.clamp(0) + 0.15), "Clamp"),
    "signed": (u8, lambda x: requantized(x.cast(i32) - 128, shift=30), "Cast add"),
    "cheap chain": (i8, lambda x: requantized(x.cast(i32), shift=32), "Cast Requantize"),
    "per channel": (i8, lambda x: (x.cast(f32) * weights(4)).cast(i8), "Cast mul Cast"),
}


@pytest.mark.parametrize("name", CASES)
def test_arithmetic(name):
    dtype, function, expected = CASES[name]
    graph = simplified(function, typed(BATCH, 4, dtype=dtype))
    assert names(graph) == expected
    if dtype.itemsize == 1:
        every, sizes = np.arange(256).astype(dtype).reshape(64, 4), {"batch": 64}
        original = graph_of(function, typed(BATCH, 4, dtype=dtype))
        np.testing.assert_array_equal(run(graph, [every], sizes), run(original, [every], sizes))


def test_a_clamp_leaves_a_requantize_that_others_read():
    graph = simplified(lambda x: [y := requantized(x), y.clamp(0)], typed(9, dtype=i32))
    assert names(graph) == "Requantize Clamp"


def mean(x, axes=(-1,), keep=True):
    return x.reduce("add", axes, keep) / int(np.prod([x.shape[axis] for axis in axes]))


GAIN, OFFSET = weights(6), weights(1, 6)


def pytorch(x, axes=(-1,)):
    centred = x - mean(x, axes)
    return centred / (mean(centred.binary("pow", 2), axes) + 1e-5).unary("sqrt") * GAIN + OFFSET


def keras(x):
    difference = x - mean(x)
    factor = 1 / (mean(difference * difference) + 1e-3).unary("sqrt") * GAIN
    return x * factor + (x.like(OFFSET) - mean(x) * factor)


def flax(x):
    centre = mean(x, keep=False)
    variance = (mean(x * x, keep=False) - centre * centre).binary("max", 0)
    factor = (variance.unsqueeze(-1) + 1e-6).binary("pow", -0.5) * GAIN
    return (x - centre.unsqueeze(-1)) * factor + OFFSET


@pytest.mark.parametrize("spelling", [pytorch, keras, flax])
def test_layer_normalization(spelling):
    assert names(simplified(spelling, typed(BATCH, LENGTH, 6))) == "Normalize mul add"

    def after_dense(x):
        return spelling(x.apply(ops.MatMul(), weights(5, 6)).reshape(BATCH, 2, 6))

    graph = simplified(after_dense, typed(2 * BATCH, 5))
    assert names(graph) == "MatMul Reshape Normalize mul add"


def test_a_mean_over_other_axes_than_the_variance_stays_outside():
    def spelling(x):
        return (c := x - mean(x)) / (mean(c * c, (1, 2))).unary("sqrt")

    assert names(simplified(spelling, typed(2, 4, 6))).split()[:2] == ["Reduce", "div"]


def test_normalization_over_several_axes():
    graph = simplified(lambda x: pytorch(x, (1, 2)), typed(BATCH, 4, 6))
    assert names(graph) == "Reshape Normalize Reshape mul add"


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: x / (mean(x * x) + 1e-5).unary("sqrt"),
        lambda x: x * (1 / (mean(x.binary("pow", 2)) + 1e-5).unary("sqrt")) * weights(6),
        lambda x: x * weights(6) / mean(x * x).unary("sqrt"),
        # The mean that this takes out is not that of the rows.
    ],
)
def test_root_mean_square_normalization(spelling):
    nodes = simplified(spelling, typed(2, 4, 6)).nodes
    assert [node.op.centres for node in nodes if isinstance(node.op, ops.Normalize)] == [False]


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: pytorch(x, (1,)),
        lambda x: (x - mean(x)) / (mean(x * x) + 1e-5).unary("sqrt"),
        lambda x: (c := x - mean(x)) / ((c * c).reduce("add", [2]) / 5).unary("sqrt"),
        lambda x: x / (mean(x * x.flip(2)).unary("abs") + 1).unary("sqrt"),
        lambda x: (e := x.unary("exp")) / e.reduce("add", [1]),
    ],
)
def test_lookalikes_stay(lookalike):
    assert not {"Normalize", "Softmax"} & set(names(simplified(lookalike, typed(2, 4, 6))).split())


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: (e := (x - x.reduce("max", [-1])).unary("exp")) / e.reduce("add", [-1]),
        lambda x: (e := x.unary("exp")) * (1 / e.reduce("add", [-1], keep=False).unsqueeze(-1)),
    ],
)
def test_softmax(spelling):
    assert names(simplified(spelling, typed(BATCH, 3, LENGTH))) == "Softmax"
