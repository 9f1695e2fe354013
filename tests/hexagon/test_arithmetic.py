"""Each instruction that the HVX builder writes, against NumPy, on whole and partial registers."""

import numpy as np
import pytest

from ranvier import ops
from ranvier.graph.types import boolean, f32, f64, i8, i16, i32, i64, integer_range, u8
from ranvier.testing.graphs import run
from tests.support.dsp import run_on_dsp
from tests.support.tracing import graph_of, typed

BINARY = [
    *("add", "sub", "mul", "div", "floor_div", "max", "min"),
    *("and", "or", "xor", "shift_left", "shift_right"),
]
SPECIAL_FLOATS = [0.0, -0.0, 1.0, -1.0, 3.0, np.inf, -np.inf, np.nan, 1e-45, 1e-38, 3.4e38]


def any_bits(seed, count, dtype):
    """Every magnitude is as likely as any other, and the extremes are there."""
    rng = np.random.default_rng(seed)
    numbers = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        edges = SPECIAL_FLOATS
    else:
        shifts = rng.integers(0, 8 * dtype.itemsize, count) * rng.integers(0, 2, count)
        numbers >>= shifts.astype(dtype)
        edges = [*integer_range(dtype), 0, 1]
    places = rng.random(count) < 0.2
    numbers[places] = rng.choice(np.array(edges, dtype), places.sum())
    return numbers


def check(function, *arrays):
    graph = graph_of(function, *(typed(*x.shape, dtype=x.dtype) for x in arrays))
    with np.errstate(all="ignore"):
        expected = run(graph, list(arrays))
    for number, (found, wanted) in enumerate(zip(run_on_dsp(graph, arrays), expected, strict=True)):
        np.testing.assert_array_equal(found, wanted, f"output {number}", strict=True)
        known = ~np.isnan(wanted)
        np.testing.assert_array_equal(np.signbit(found[known]), np.signbit(wanted[known]))


@pytest.mark.parametrize(
    ("dtype", "count"), [(u8, 300), (i8, 37), (i16, 300), (i32, 300), (i32, 5), (i64, 100)], ids=str
)
def test_integer_operators(dtype, count):
    def everything(a, b):
        results = [a.binary(function, b) for function in BINARY]
        results += [
            a.binary(function, 3) for function in ("mul", "div", "shift_left", "shift_right")
        ]
        results += [a.unary(function) for function in ("abs", "sign", "clz", "not")]
        return [*results, a.compare("<", b), a.where(a.compare(">=", 3) & b.compare("!=", a), b)]

    check(everything, any_bits(0, count, dtype), any_bits(1, count, dtype))


@pytest.mark.parametrize("dtype", [u8, i8, i16, i32], ids=str)
def test_casts(dtype):
    def everything(x, flags):
        casts = [x.cast(other) for other in (boolean, u8, i16, i32, i64, f32) if other != dtype]
        return [
            *casts,
            flags.cast(dtype),
            x.where(flags, 7),
            x.cast(i32).where(x.compare(">", 5), 1),
        ]

    check(everything, any_bits(0, 200, dtype), any_bits(1, 200, u8) > 9)


def test_float_division_and_roots_are_ieee():
    a, b = any_bits(0, 20_000, f32), any_bits(1, 20_000, f32)
    check(lambda a, b: [a / b, a.unary("sqrt"), a * b + a, a.unary("floor")], a, b)


def test_float64_is_ieee_but_for_subnormals():
    a, b = any_bits(0, 20_000, f64), any_bits(1, 20_000, f64)
    with np.errstate(all="ignore"):
        sizes = np.abs([a, b, a * b, a / b])
    normal = ~((sizes > 0) & (sizes <= np.finfo(f64).smallest_normal)).any(0)
    check(lambda a, b: [a * b, a / b, a.unary("sqrt")], a[normal], b[normal])


@pytest.mark.parametrize("rounding", ops.Rounding)
@pytest.mark.parametrize("shifts", [(32, 50), (20, 45)], ids=["shrinking", "any"])
def test_requantization(rounding, shifts):
    rng, channels = np.random.default_rng(0), 150
    multiplier = rng.integers(1 << 30, 1 << 31, channels).astype(i32)
    multiplier[::3] = 1 << 30
    shift = rng.integers(*shifts, channels).astype(i32)
    if rounding is ops.Rounding.REAL:
        multiplier = np.ldexp(multiplier.astype(f64), -shift)

    def both(x):
        operands = x.like(multiplier, multiplier.dtype), x.like(shift, i32)
        return [x.apply(ops.Requantize(rounding, dtype, -3), *operands) for dtype in (i8, i32)]

    check(both, any_bits(0, 40 * channels, i32).reshape(40, channels))


@pytest.mark.parametrize(("dtype", "entries"), [(u8, u8), (i8, u8), (i8, i32)], ids=str)
def test_tables(dtype, entries):
    table = any_bits(0, 256, entries)
    check(lambda x: x.apply(ops.Table(), x.like(table, entries)), np.arange(300).astype(dtype))


@pytest.mark.parametrize("dtype", [u8, i16, i32], ids=str)
def test_data_movement(dtype):
    def everything(x):
        strided = [x.slice(2, 0, 140 // step, step) for step in (2, 3)]
        padded = x.pad([(0, 0), (1, 2), (3, 1)], 5)
        return [*strided, x.flip(2), x.transpose(2, 0, 1), padded, x.concat([x + 1], 2)]

    check(everything, any_bits(0, 2 * 9 * 140, dtype).reshape(2, 9, 140))
