"""Elementwise code at the edges of each type, against NumPy and float64."""

import ml_dtypes
import numpy as np
import pytest

from ranvier import ops
from ranvier.backends.llvm import sloped
from ranvier.backends.llvm.codegen.targets import target_named
from ranvier.backends.llvm.lowering import lower_for
from ranvier.formats.recipes import elementary
from ranvier.graph.builder import Builder
from ranvier.graph.types import TensorType, f16, f32, f64, i8, i16, i32, i64, integer_range, u8, u32
from ranvier.native.host import architecture, host_targets
from ranvier.ops.tensor import Tensor
from ranvier.testing.graphs import run
from ranvier.testing.layers import CASES
from tests.support.native import Native

every_target = pytest.mark.parametrize("target", host_targets())
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, 2.0**31]


def both_ways(target, compute, *arrays):
    """What generated code gives, and what the reference gives."""
    builder = Builder()
    inputs = [Tensor(builder, builder.input(TensorType(a.dtype, a.shape))) for a in arrays]
    graph = builder.finish([result.value for result in compute(*inputs)])
    return zip(Native(graph, target)(*arrays), run(graph, arrays), strict=True)


def edges(dtype):
    low, high = integer_range(dtype)
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 5, 33, high - 1, high]
    return np.array([v for v in values if v >= low], dtype)


@every_target
@pytest.mark.parametrize(
    ("function", "ulps"),
    {"exp": 2, "log": 2, "expm1": 4, "sigmoid": 4, "tanh": 4, "erf": 6, "sin": 1, "cos": 1}.items(),
)
def test_elementary_functions_keep_their_stated_bounds(function, ulps, target):
    random = np.random.default_rng(0)
    spread = random.choice([-1, 1], 5000) * np.exp(random.uniform(-40, 20, 5000))
    x = np.concatenate([SPECIAL[:-2], spread, random.uniform(-10, 10, 15000)]).astype(f32)
    ((found, expected),) = both_ways(target, lambda x: [x.unary(function)], x)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    allowed = np.maximum(ulps * np.spacing(np.abs(expected[finite])), np.finfo(f32).tiny)
    assert (np.abs(found[finite] - expected[finite]) <= allowed).all()


@every_target
@pytest.mark.parametrize("dtype", [f32, f64])
def test_float_operators_agree_on_special_values(dtype, target):
    values = np.array(SPECIAL, dtype)
    binary = ["add", "div", "max", "min", "pow", "atan2"] + ["rem", "floor_mod"] * (dtype == f32)
    unary = "floor", "ceil", "round_even", "round_away", "sign", "sqrt"

    def compute(a, b):
        casts = (b.cast(whole) for whole in (i8, i32, u32, i64))
        return [*(a.binary(f, b) for f in binary), *map(b.unary, unary), *casts, b.clamp(-1, 2)]

    for found, expected in both_ways(target, compute, values[:, None], values):
        np.testing.assert_allclose(
            found, expected, rtol=2e-7 if dtype == f32 else 1e-12, atol=1e-44
        )


@every_target
@pytest.mark.parametrize("dtype", [i8, u8, i32, i64])
def test_integer_operators_never_trap(dtype, target):
    functions = "mul", "div", "rem", "floor_div", "floor_mod", "pow", "shift_left", "shift_right"

    def compute(a, b):
        return [*(a.binary(f, b) for f in functions), *map(b.unary, ("abs", "neg", "clz", "sign"))]

    for found, expected in both_ways(target, compute, edges(dtype)[:, None], edges(dtype)):
        np.testing.assert_array_equal(found, expected)


@every_target
@pytest.mark.parametrize(
    "kind", [f16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
)
def test_narrow_floats_convert_as_numpy_does(kind, target):
    dtype = np.dtype(kind)
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        ties = (every[:-1].astype(f32) + every[1:].astype(f32)) / 2
        near = np.concatenate([ties, np.nextafter(ties, 0), np.array(SPECIAL, f32)])
        for found, expected in both_ways(
            target, lambda a, b: [a.cast(f32), b.cast(dtype)], every, near
        ):
            np.testing.assert_array_equal(found.astype(f32), expected.astype(f32))


@every_target
@pytest.mark.parametrize("rounding", [r for r in ops.Rounding if r is not ops.Rounding.REAL])
def test_requantize_at_the_edges(rounding, target):
    x, multipliers = (
        edges(i32)[:, None, None],
        np.array([0, 1, 1 << 30, 1234567891, 2**31 - 1], i32),
    )
    shifts = np.array([0, 1, 30, 31, 32, 33, 47, 62], i32)

    def compute(x, multiplier, shift):
        op = ops.Requantize(rounding, i32)
        constant = [x.apply(op, multipliers[:, None], known) for known in (shifts[4:], 31, 29)]
        return [x.apply(op, multiplier, shift), *constant]

    for found, expected in both_ways(target, compute, x, multipliers[:, None], shifts):
        np.testing.assert_array_equal(found, expected)


@every_target
@pytest.mark.parametrize("rounding", [r for r in ops.Rounding if r is not ops.Rounding.REAL])
@pytest.mark.parametrize("low", [-128, 3])
def test_a_layers_requantization_is_exact_for_every_sum(rounding, low, target):
    """An int16 input times 1 gives every sum near a bias, so every threshold there is met."""
    random = np.random.default_rng(1)
    multipliers = random.integers(1 << 30, 1 << 31, 40)
    # Halves and quarters make exact ties, and the last channel is far out of range.
    multipliers[:4] = 1 << 30, 3 << 29, 5 << 28, 2**31 - 1
    shifts = np.concatenate([[32, 33, 36], random.integers(32, 46, 36), [55]])
    bias = (
        (random.uniform(-50, 50, 40) * 2.0**shifts / multipliers).clip(-(2**30), 2**30).astype(i32)
    )

    def compute(x):
        sums = x.apply(ops.MatMul(), x.like(np.ones((1, 40)), i8)) + bias
        return [sums.apply(ops.Requantize(rounding, i8, 3, (low, 127)), multipliers, shifts)]

    ((found, expected),) = both_ways(target, compute, np.arange(-32768, 32768, dtype=i16)[:, None])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("rounding", [r for r in ops.Rounding if r is not ops.Rounding.REAL])
def test_requantizing_in_floats_is_exact_for_every_product_of_bytes(rounding, monkeypatch):
    random, fitted, fit = np.random.default_rng(2), [], sloped._fit
    monkeypatch.setattr(sloped, "_fit", lambda *given: fitted.append(fit(*given)) or fitted[-1])
    # Halves and quarters make exact ties.
    multipliers = [1 << 30, 3 << 29, *random.integers(1 << 30, 1 << 31, 8).tolist()]
    kinds = ops.Requantize(rounding, i8, 3), ops.Requantize(rounding, u8, 100, (100, 250))

    def compute(x):
        return [x.apply(kinds[n % 2], m, 32 + n) for n, m in enumerate(multipliers)]

    x = np.concatenate([np.arange(-70000, 70000, dtype=i32), edges(i32)])
    for found, expected in both_ways("portable", compute, x):
        np.testing.assert_array_equal(found, expected)
    assert sum(op is not None for op in fitted) >= 8


@pytest.mark.parametrize("terms", [128, 129, 700])
def test_a_sum_of_extreme_bytes_does_not_wrap(terms):
    lows, highs = np.full((terms, 40), -128, i8), np.full((terms, 64), 255, u8)
    rows = np.full((3, 64 * terms + 1), 255, u8)

    def compute(lows, highs, rows):
        return [x.cast(i32).reduce("add", [a]) for x, a in ((lows, 0), (highs, 0), (rows, 1))]

    for found, expected in both_ways(None, compute, lows, highs, rows):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [u8, i32])
def test_gathered_rows_of_every_short_length_arrive_whole(dtype):
    random = np.random.default_rng(3)
    tables = [random.integers(0, 250, (50, n)).astype(dtype) for n in (3, 5, 6, 7, 9, 15, 17, 33)]
    picked = random.integers(0, 50, 40).astype(i32)

    def compute(picked, *tables):
        return [table.gather(picked, 0) for table in tables]

    for (found, _), table in zip(both_ways(None, compute, picked, *tables), tables, strict=True):
        np.testing.assert_array_equal(found, table[picked])


def test_quantized_sums_usually_lose_their_requantizations():
    target = target_named(host_targets()[0], architecture())
    graphs = [lower_for(target, CASES["quantized_sum"](seed).graph) for seed in range(8)]
    cheap = [not any(isinstance(node.op, ops.Requantize) for node in g.nodes) for g in graphs]
    assert sum(cheap) >= 6


@every_target
def test_whole_powers_of_whole_float64_numbers_are_exact(target):
    bases, exponents = np.arange(-9.0, 10)[:, None], np.arange(16.0)
    ((found, expected),) = both_ways(target, lambda a, b: [a.binary("pow", b)], bases, exponents)
    np.testing.assert_array_equal(found, expected)


@every_target
def test_powers_of_float32_are_rounded_once(target):
    random = np.random.default_rng(0)
    bases = np.exp(random.choice([1e-4, 1, 85], 20000) * random.uniform(-1, 1, 20000)).astype(f32)
    bases = bases[bases != 1]
    exponents = (random.uniform(-100, 88, len(bases)) / np.log(bases)).astype(f32)
    ((found, _),) = both_ways(target, lambda a, b: [a.binary("pow", b)], bases, exponents)
    exact = bases.astype(f64) ** exponents.astype(f64)
    assert (np.abs(found - exact) <= 0.51 * np.spacing(found).astype(f64)).all()


@every_target
@pytest.mark.parametrize("name", ["asin", "acos"])
def test_inverse_sines_keep_their_stated_bound(name, target):
    tiny = np.geomspace(1e-38, 0.1, 500)
    x = np.concatenate([SPECIAL, np.linspace(-1, 1, 20001), tiny, 1 - tiny]).astype(f32)
    ((found, _),) = both_ways(target, lambda x: [getattr(elementary, name)(x)], x)
    with np.errstate(invalid="ignore"):
        exact = getattr(np, f"arc{name[1:]}")(x.astype(f64))
    inside = ~np.isnan(exact)
    assert np.isnan(found[~inside]).all()
    assert (np.abs(found - exact) <= 3 * np.spacing(np.abs(found)))[inside].all()


@every_target
def test_vectors_of_moderate_floats_have_exact_remainders_and_whole_parts(target):
    """They take a shorter way than a vector with a huge number in it."""
    random = np.random.default_rng(0)
    sizes = np.sort(np.exp2(random.uniform(-3, 36, 4000)))
    a, b = (sizes * random.choice([-1, 1], 4000)).astype(f32), random.uniform(1, 2, 4000)

    def compute(a, b):
        return [a.binary("rem", b), a.cast(i64), a.cast(np.dtype("u8")), a.cast(u8), a.cast(i16)]

    for found, expected in both_ways(target, compute, a, b.astype(f32)):
        np.testing.assert_array_equal(found, expected)


@every_target
def test_the_tails_of_erf_are_good_enough_for_gelu(target):
    x = np.linspace(-5, -2.51, 5000, dtype=f32)
    ((found, expected),) = both_ways(target, lambda x: [x.unary("erf")], x)
    assert (found != expected).mean() < 0.02


@every_target
def test_sums_of_booleans_do_not_wrap(target):
    def compute(flags):
        places = flags.like(np.array([0, 0, 2]), i32)
        running = flags.apply(ops.Accumulate("add", 0))
        return [running, flags.apply(ops.Scatter("add"), places, flags)]

    for found, expected in both_ways(target, compute, np.array([True, True, True])):
        np.testing.assert_array_equal(found, [True] * 3)
        np.testing.assert_array_equal(expected, [True] * 3)
