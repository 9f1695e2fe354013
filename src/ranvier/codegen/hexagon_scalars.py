"""The scalar arithmetic that Hexagon has no instruction for, and that LLVM would call a library for.

Each float routine computes a few bits more than it needs, in integers, notes in the lowest whether
anything was left over, and lets a conversion do the one rounding. So results are IEEE's.
"""

from __future__ import annotations

import math

from ranvier.codegen.values import Vec
from ranvier.graph.types import boolean, f32, f64, i32, i64, u32, u64

_FRACTION_BITS = 52
_BIAS = 1023
_SPECIAL_EXPONENT = 2047
# The bits of a float64's fraction that are zero if it was a float32.
_UNUSED_BITS = 29


def divide_integers(a: Vec, b: Vec) -> Vec:
    """The quotient, truncated. The divisor is not zero."""
    signed, unsigned = (i64, u64) if a.bits > 32 else (i32, u32)
    if not a.is_signed:
        return _long_division(a.cast(unsigned), b.cast(unsigned)).cast(a.dtype)
    size = _long_division(abs(a.cast(signed)).cast(unsigned), abs(b.cast(signed)).cast(unsigned))
    return ((a ^ b) < 0).select(-size, size).cast(a.dtype)


def divide_floats(a: Vec, b: Vec) -> Vec:
    """For float32."""
    (top, top_exponent), (bottom, bottom_exponent) = _split(a.cast(f64)), _split(b.cast(f64))
    top, bottom = top >> _UNUSED_BITS << 26, bottom >> _UNUSED_BITS
    quotient = _long_division(top, bottom)
    size = _rounded(quotient, top - quotient * bottom, top_exponent - bottom_exponent - 26)
    inverse = b.compare("==", 0).select(math.inf, _is_ordinary(b).select(1, b.like(0)))
    special = a * b.is_nan().select(b, inverse.generic("copysign", b))
    return (_is_ordinary(a) & _is_ordinary(b)).select(size.generic("copysign", special), special)


def square_root(x: Vec) -> Vec:
    """For float32."""
    k, (digits, exponent) = x.k, _split(x.cast(f64))
    square = digits << (exponent & 1).cast(u64)
    root, bit = k.variable(k.constant(0, u32)), k.variable(k.constant(1 << 26, u32))
    with k.loop(0, 27):
        trial = root.value | bit.value
        root.value = (trial.cast(u64) * trial.cast(u64) <= square).select(trial, root.value)
        bit.value = bit.value >> 1
    whole = root.value.cast(u64)
    size = _rounded(whole, square - whole * whole, (exponent >> 1) - 26)
    return (x < 0).select(math.nan, _is_ordinary(x).select(size, x))


def multiply_doubles(a: Vec, b: Vec) -> Vec:
    """For float64. Subnormals count as zero."""
    (x, x_exponent), (y, y_exponent) = _split(a), _split(b)
    (x_high, x_low), (y_high, y_low) = _halves(x << 10), _halves(y << 11)
    carry, lowest = _halves(x_low * y_low)
    (first_high, first_low), (second_high, second_low) = map(
        _halves, (x_high * y_low, x_low * y_high)
    )
    carry, middle = _halves(first_low + second_low + carry)
    top = x_high * y_high + first_high + second_high + carry
    digits = (top | (middle | lowest).cast(boolean).cast(u64)).cast(i64).cast(f64)
    raised = x_exponent + y_exponent - 61
    exponent = _split(digits)[1] + raised
    size = (exponent > _BIAS).select(
        math.inf, (exponent <= -_BIAS).select(0, _scaled(digits, raised))
    )

    # Where a factor is zero, infinite or NaN, only the other's sign matters.
    is_normal = [(e > -_BIAS) & (e <= _BIAS) for e in (x_exponent, y_exponent)]
    left, right = (
        flag.select(v.like(1).generic("copysign", v), v).cast(f32)
        for flag, v in zip(is_normal, (a, b), strict=True)
    )
    special = (left * right).cast(f64)
    return (is_normal[0] & is_normal[1]).select(size.generic("copysign", special), special)


def _long_division(a: Vec, b: Vec) -> Vec:
    k, defined = a.k, a.k.constant(False, boolean)
    gap = (b.generic("ctlz", defined).cast(i32) - a.generic("ctlz", defined).cast(i32)).maximum(0)
    rest, part, quotient = k.variable(a), k.variable(b << gap.cast(b.dtype)), k.variable(a.like(0))
    with k.loop(0, k.symbol(gap, 0, 64) + 1):
        fits = rest.value >= part.value
        rest.value = fits.select(rest.value - part.value, rest.value)
        quotient.value = quotient.value << 1 | fits.cast(a.dtype)
        part.value = part.value >> 1
    return quotient.value


def _is_ordinary(x: Vec) -> Vec:
    return (abs(x) > 0) & (abs(x) < math.inf)


def _split(x: Vec) -> tuple[Vec, Vec]:
    """The 53 digits of a normal float64, and the exponent of the first."""
    bits, one = x.bitcast(u64), 1 << _FRACTION_BITS
    return bits & one - 1 | one, ((bits >> _FRACTION_BITS).cast(i32) & _SPECIAL_EXPONENT) - _BIAS


def _halves(x: Vec) -> tuple[Vec, Vec]:
    return x >> 32, x.cast(u32).cast(u64)


def _scaled(x: Vec, exponent: Vec) -> Vec:
    return (x.bitcast(i64) + (exponent.cast(i64) << _FRACTION_BITS)).bitcast(f64)


def _rounded(digits: Vec, rest: Vec, exponent: Vec) -> Vec:
    """`digits * 2**exponent`, and a little more if there is a rest, as float32."""
    marked = digits.cast(u32) << 1 | rest.cast(boolean).cast(u32)
    return _scaled(marked.cast(f64), exponent - 1).cast(f32)
