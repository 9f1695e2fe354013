"""The shortcuts of integer layers are taken, and change no bit."""

import numpy as np
import pytest

import ranvier
from ranvier import ops
from ranvier.backends.llvm.codegen.dots import CrossedDot
from ranvier.backends.llvm.codegen.target import Tuning
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.codegen.x86 import Avx2
from ranvier.backends.llvm.lowering import lower_for
from ranvier.backends.llvm.machine_ops import Gemm, Stencil, Winograd
from ranvier.backends.llvm.weighted_sum import WeightedSum
from ranvier.devices.cpu import compile as compiler
from ranvier.formats.recipes.extremes import range_with_zero
from ranvier.graph.types import f32, f64, i8, i32, i64, u8
from ranvier.native.host import host_targets
from ranvier.native.processor import Processor
from ranvier.testing.graphs import run
from ranvier.testing.layers import CASES as FAMILIES
from ranvier.testing.layers import SAME, Maker
from ranvier.tools.export import fixed_graph
from tests.support import needs
from tests.support.native import Fenced, Native
from tests.support.quantized_cases import CASES, tall_layer


def lowered(graph, kind):
    nodes = lower_for(target_named("avx512-vnni", "x86_64"), graph).nodes
    return [node.op for node in nodes if isinstance(node.op, kind)]


@pytest.mark.parametrize("target", host_targets())
@pytest.mark.parametrize("case", CASES)
def test_results_equal_the_reference(case, target):
    order = host_targets().index(target)
    for seed in range(100 * order, 100 * order + (3 if order else 12)):
        graph, sizes, inputs = CASES[case](seed)
        found = Native(graph, target)(*inputs, sizes=sizes, at_end=seed % 2)
        np.testing.assert_equal(found, run(graph, inputs, sizes), err_msg=f"seed {seed}")


@pytest.mark.parametrize("case", ["lifted_weights", "run_time_zero_point", "run_time_weights"])
def test_operands_of_nine_bits_are_multiplied_as_bytes(case):
    for seed in (1, 2, 4, 5):
        assert [op.dot.inputs for op in lowered(CASES[case](seed).graph, Gemm)] == [u8]


@pytest.mark.parametrize("name", ["transformer_dr", "unet_dr", "conv1d_dr"])
def test_dynamic_range_models_multiply_bytes(name):
    graph = fixed_graph(ranvier.load(needs.shared(f"models/keras3/{name}.tflite")))
    assert {op.dot.inputs for op in lowered(graph, Gemm)} - {f32} == {u8}


@pytest.mark.skipif("avx2" not in host_targets(), reason="only AVX2 crosses integers")
@pytest.mark.parametrize("seed", range(12))
def test_crossed_products_are_exact_in_every_strip_of_rows(seed, monkeypatch):
    small_cache = Processor(32 << 10, favours_halves=True, has_spare_adders=True)
    monkeypatch.setattr(compiler, "processor_for", lambda target: small_cache)
    graph, sizes, inputs = tall_layer(seed)
    target = Avx2("x86_64", Tuning(crosses_products=True))
    dots = [node.op.dot for node in lower_for(target, graph).nodes if isinstance(node.op, Gemm)]
    assert [*map(type, dots)] == [CrossedDot]
    native = Fenced(graph, monkeypatch, at_end=seed % 2, target="avx2", threads=1 + seed % 3)
    np.testing.assert_equal(native(*inputs, sizes=sizes), run(graph, inputs, sizes))


def test_a_layer_requantizes_by_a_ratio_itself():
    for seed in range(6):
        (op,) = lowered(CASES["layer_with_ratio"](seed).graph, Gemm | Stencil)
        assert op.rescale.method == "ratio"


def test_depthwise_columns_are_multiplied_as_bytes():
    assert lowered(CASES["byte_depthwise"](0).graph, Stencil)[0].combine.inputs == u8


@pytest.mark.parametrize(
    ("rounding", "shifts", "method"),
    [
        *((rounding, (29, 38), "line") for rounding in ops.Rounding),
        (ops.Rounding.SINGLE, (43, 45), "split"),
        (ops.Rounding.DOUBLE, (43, 45), "split"),
    ],
)
def test_requantizing_is_exact_on_both_sides_of_every_step(rounding, shifts, method):
    make, channels = Maker(0), 48
    multiplier = make.random.integers(1 << 30, 1 << 31, channels).astype(i32)
    multiplier[:2] = 1 << 30, 0
    shift = make.random.integers(*shifts, channels).astype(i32)
    # Each row sums to `127 * coarse + fine` in every channel.
    steps = np.arange(256)[:, None] + 0.5
    wanted = np.rint(steps * 2.0**shift / multiplier.clip(1 << 30)).astype(int).reshape(-1, 1)
    coarse, fine = np.divmod((wanted + np.arange(-2, 2)).ravel(), 127)
    parts = -(-coarse.max() // 255)
    rows = (coarse[:, None] - 255 * np.arange(parts)).clip(0, 255)
    x = make.input(u8, len(rows), parts + 1)
    weights = x.like(np.repeat([[127]] * parts + [[1]], channels, 1), i8)
    op = ops.Requantize(rounding, i8, -128)
    if rounding is ops.Rounding.REAL:
        multiplier = x.like(multiplier * 2.0**-shift * (1 + 2**-40 * (multiplier & 1)), f64)
    graph = make.case(x.apply(ops.MatMul(), weights).apply(op, multiplier, shift)).graph
    assert [op.rescale.method for op in lowered(graph, Gemm)] == [method]
    inputs = [np.column_stack([rows, fine]).astype(u8)]
    np.testing.assert_equal(Native(graph)(*inputs), run(graph, inputs, {}))


@pytest.mark.parametrize(("depth", "side"), [(115, 4), (116, None)])
@pytest.mark.parametrize("pattern", ["flat", "random"])
def test_the_large_patch_is_exact_on_the_largest_numbers(depth, side, pattern):
    make, signs = Maker(0), np.resize([1, -1], (64, 1, 1, 1))
    conv = ops.Conv2d(input_zero_point=-128, window=SAME)
    x, weights = np.full((1, 24, 24, depth), 127, i8), np.full((64, 3, 3, depth), 127) * signs
    if pattern == "random":
        x[:, make.random.random((24, 24)) < 0.5] = -128
        weights *= make.random.choice([-1, 1], (64, 3, 3, 1))
    graph = make.case(make.input(i8, *x.shape).apply(conv, weights.astype(i8))).graph
    assert [op.side for op in lowered(graph, Winograd)] == ([side] if side else [])
    np.testing.assert_equal(Native(graph)(x), run(graph, [x], {}))


@pytest.mark.parametrize("shape", [(3, 700), (2, 9, 40, 33), (2, 5, 1)])
@pytest.mark.parametrize("first_axis", [0, 1])
def test_a_range_is_that_of_numpy(shape, first_axis):
    make, axes = Maker(0), tuple(range(first_axis, len(shape)))
    graph, _, (x,) = make.case(*range_with_zero(make.input(f32, *shape), first_axis))
    native, spoilt = Native(graph, threads=2), np.where(x == x.flat[-1], np.nan, x)
    for given in (x, np.abs(x), -np.abs(x), spoilt):
        ends = [end(given, axes, keepdims=True, initial=0) for end in (np.min, np.max)]
        np.testing.assert_equal(native(given), ends)


def test_a_grouped_convolution_does_not_read_past_the_callers_array():
    make = Maker(0)
    x = make.input(u8, 1, 8, 8, 4)
    weights = x.like(make.array(i8, 32, 1, 1, 2), i8)
    graph, sizes, inputs = make.case(x.apply(ops.Conv2d(groups=2), weights))
    np.testing.assert_equal(Native(graph)(*inputs, at_end=True), run(graph, inputs, sizes))


def test_a_sum_past_32_bits_that_matters_is_kept_whole():
    make = Maker(0)
    x = make.input(u8, 8, 512)
    sums = x.apply(ops.MatMul(), x.like(np.full((512, 16), 127), i8))
    scaled = (sums.cast(i64) + (2**31 - 1)).cast(f32) * (200 * 2.0**-31)
    graph, sizes, inputs = make.case(scaled.unary("round_even").cast(u8))
    (expected,) = run(graph, inputs, sizes)
    assert expected.min() > 200
    np.testing.assert_equal(Native(graph)(*inputs), [expected])


@pytest.mark.parametrize("make", [CASES["float_sum"], FAMILIES["quantized_sum"]])
def test_quantized_sums_become_one_operator(make):
    assert all(lowered(make(seed).graph, WeightedSum) for seed in range(24))
