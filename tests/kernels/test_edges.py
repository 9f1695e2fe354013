"""Float kernels at the edges: huge angles, long sums, subnormals, NaN and infinity."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.lowering import lower_for
from ranvier.backends.llvm.machine_ops import Gemm, Winograd
from ranvier.graph.types import f32, f64, i8
from ranvier.native.host import architecture, host_targets
from ranvier.testing.graphs import assert_same, run
from ranvier.testing.layers import SAME, Maker
from tests.support.native import Native

every_target = pytest.mark.parametrize("target", host_targets())


@every_target
@pytest.mark.parametrize("dtype", [f32, f64])
def test_sines_and_cosines_of_any_size(dtype, target):
    make, info = Maker(0), np.finfo(dtype)
    sizes = np.exp2(make.random.uniform(15, info.maxexp - 0.01, 3000))
    hard = [float(info.max), 2.0**29, 1, 0]
    x = np.concatenate([sizes, -sizes, hard, [np.inf, -np.inf, np.nan]]).astype(dtype)
    make.random.shuffle(x)
    angles = make.input(dtype, len(x))
    graph = make.case(angles.unary("sin"), angles.unary("cos")).graph
    with np.errstate(invalid="ignore"):
        expected = np.sin(x.astype(f64)), np.cos(x.astype(f64))
    np.testing.assert_allclose(Native(graph, target)(x), expected, rtol=4 * info.eps)


def test_the_float64_that_lies_nearest_to_a_zero_of_the_cosine():
    make = Maker(0)
    graph = make.case(make.input(f64, 1).unary("cos")).graph
    (found,) = Native(graph)(np.array([6381956970095103 * 2.0**797]))
    np.testing.assert_allclose(found, -4.6871659242546276e-19, rtol=5e-16)


def check(case, target=None, tolerance=1e-4):
    """NaN and each infinity must be just where the reference has them."""
    graph, sizes, inputs = case
    with np.errstate(all="ignore"):
        expected = run(graph, inputs, sizes)
    for have, want in zip(Native(graph, target)(*inputs, sizes=sizes), expected, strict=True):
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * largest)


def kinds_of_anchor(graph, target):
    lowered = lower_for(target_named(target, architecture()), graph)
    return [node.op for node in lowered.nodes if isinstance(node.op, Gemm | Winograd)]


@every_target
@pytest.mark.parametrize(
    ("outputs", "depth", "stride"), [(1, 1, 1), (2, 3, 2), (1, 5, 1), (16, 16, 1), (23, 19, 1)]
)
def test_nan_and_infinity_stay_inside_their_window(outputs, depth, stride, target):
    # One output channel is folded only under a wide window.
    make, width = Maker(0), 7 if outputs == 1 else 3
    x, weights = make.input(f32, 2, 11, 63, depth), make.array(f32, outputs, 3, width, depth)
    # A real zero, of either sign, does turn an infinity into NaN.
    weights[0, 0, 0], weights[0, 2, 1] = 0.0, -0.0
    y = x.apply(ops.Conv2d(SAME._replace(stride=(stride, stride))), weights)
    case = make.case(y + make.array(f32, outputs))
    holes = make.random.integers(case.inputs[0].size, size=30)
    case.inputs[0].flat[holes] = np.resize([np.nan, np.inf, -np.inf], 30)
    (anchor,) = kinds_of_anchor(case.graph, target)
    assert isinstance(anchor, Winograd) if outputs >= 16 else anchor.has_fillers or outputs > 1
    check(case, target)


@every_target
def test_winograd_does_not_overflow_where_the_plain_sum_fits(target):
    make = Maker(0)
    y = make.input(f32, 1, 9, 9, 16).apply(ops.Conv2d(SAME), make.array(f32, 16, 3, 3, 16) / 100)
    case = make.case(y.unary("abs"))
    case.inputs[0][:] = np.sign(case.inputs[0]) * 3e38
    check(case, target)


LONG = 40_001
LONG_SUMS = {
    "constant weights": ((3, LONG), lambda x: x.apply(ops.MatMul(), np.full((LONG, 5), 0.3))),
    "one row": ((1, LONG), lambda x: x.apply(ops.MatMul(), np.full((LONG, 5), 0.3))),
    "gram matrix": ((9, LONG), lambda x: x.apply(ops.MatMul(), x.transpose(1, 0))),
    "tall window": (
        (1, LONG, 2, 1),
        lambda x: x.apply(ops.Conv2d(), np.full((2, LONG, 1, 1), 0.3)),
    ),
    "depthwise": (
        (1, 150, 151, 4),
        lambda x: x.apply(ops.DepthwiseConv2d(), np.full((149, 150, 4, 1), 0.3)),
    ),
    "pool": ((1, 150, 151, 4), lambda x: x.apply(ops.Pool2d("add", (149, 150)))),
    "reduction": ((LONG, 3), lambda x: x.reduce("add", [0])),
    "softmax": (
        (1, 50 * LONG),
        lambda x: (x * (x.iota(x.shape[1]) & 1).cast(f32)).apply(ops.Softmax()),
    ),
}


@pytest.mark.parametrize("target", [host_targets()[0], "portable"])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_of_equal_terms_keep_their_low_bits(name, target):
    (shape, compute), make = LONG_SUMS[name], Maker(0)
    case = make.case(compute(make.input(f32, *shape)))
    case.inputs[0][:] = 0.3
    check(case, target, tolerance=4e-5)


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_a_long_sum_of_open_length_passes_an_infinity_on(rows):
    make = Maker(2)
    x = make.input(f32, rows, LONG, free=(0, 1))
    case = make.case(x.apply(ops.MatMul(), x.transpose(1, 0)), x.reduce("add", [1]))
    case.inputs[0][:] = 0.3
    case.inputs[0][1:2, 5] = np.inf
    check(case, tolerance=4e-5)


@every_target
@pytest.mark.parametrize("length", [7, 768, 1_000_003])
def test_a_flat_row_normalizes_to_zero(length, target):
    make = Maker(0)
    graph = make.case(make.input(f32, 2, length).apply(ops.Normalize(1e-12))).graph
    x = np.repeat(np.array([[0.1], [12345.678]], f32), length, 1)
    assert not Native(graph, target)(x)[0].any()


@pytest.mark.parametrize("may_flush", [False, True])
def test_products_keep_subnormals_unless_they_may_flush(may_flush):
    make = Maker(0)
    y = make.input(f32, 4, 8).apply(ops.MatMul(may_flush=may_flush), np.ones((8, 16)))
    (found,) = Native(make.case(y).graph)(np.full((4, 8), 2.0**-140, f32))
    flushes = may_flush and host_targets()[0].startswith("avx")
    np.testing.assert_array_equal(found, 0 if flushes else 2.0**-137)


@every_target
@pytest.mark.parametrize(
    ("dtype", "depth", "columns"), [(f32, 70, 5), (f32, 300, 523), (f32, 4500, 70), (i8, 301, 267)]
)
def test_a_row_has_the_same_bits_among_any_number_of_rows(dtype, depth, columns, target):
    make = Maker(2)
    x = make.input(dtype, 40, depth, free=(0,))
    sums = x.apply(ops.MatMul(), make.array(dtype, depth, columns))
    graph, sizes, (rows,) = make.case(make.finish_layer(sums, dtype, depth))
    native, (name,) = Native(graph, target, threads=2), sizes
    (together,) = native(rows, sizes=sizes)
    assert_same([together], run(graph, [rows], sizes))
    for count in range(18):
        np.testing.assert_array_equal(
            native(rows[:count], sizes={name: count})[0], together[:count]
        )
