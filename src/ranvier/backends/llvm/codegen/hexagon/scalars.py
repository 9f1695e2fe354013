"""The scalar arithmetic that Hexagon has no instruction for, and LLVM would call a library for.

Each float routine computes a few bits more than it needs, in integers, notes in the lowest whether
anything was left over, and lets a conversion do the one rounding. So results are IEEE's, except
that a subnormal float64 counts as zero.
"""

from __future__ import annotations

import math

import numpy as np

from ranvier.backends.llvm.codegen.values import Vec
from ranvier.graph.types import boolean, f32, f64, i32, i64, u32, u64

_FRACTION_BITS, _EXPONENT_MASK, _BIAS = 52, 2047, 1023


def divide_integers(a: Vec, b: Vec) -> Vec:
    """The quotient, truncated. The divisor is not zero."""
    signed, unsigned = (i64, u64) if a.bits > 32 else (i32, u32)
    if not a.is_signed:
        return _long_division(a.cast(unsigned), b.cast(unsigned)).cast(a.dtype)
    size = _long_division(abs(a.cast(signed)).cast(unsigned), abs(b.cast(signed)).cast(unsigned))
    return ((a ^ b) < 0).select(-size, size).cast(a.dtype)


def divide_floats(a: Vec, b: Vec) -> Vec:
    k, count = a.k, _digits_needed(a)
    (top, top_exponent), (bottom, bottom_exponent) = _split(a), _split(b)
    rest, quotient = k.variable(top), k.variable(top.like(0))
    with k.loop(0, count):
        fits = rest.value >= bottom
        rest.value = fits.select(rest.value - bottom, rest.value) << 1
        quotient.value = quotient.value << 1 | fits.cast(u64)
    size = _rounded(quotient.value, rest.value, top_exponent - bottom_exponent - (count - 1))
    divisor = _kind(b)
    is_zero, is_infinite = divisor.compare("==", 0), abs(divisor).compare("==", math.inf)
    inverse = is_zero.select(math.inf, is_infinite.select(0, divisor))
    return _of_kind(_kind(a) * inverse.generic("copysign", divisor), size).cast(a.dtype)


def square_root(x: Vec) -> Vec:
    k, count, (digits, exponent) = x.k, _digits_needed(x), _split(x)
    # The digits are taken two at a time from the top of a word, so the exponent must be even.
    unread = k.variable(digits << (10 + (exponent & 1)).cast(u64))
    rest, root = k.variable(digits.like(0)), k.variable(digits.like(0))
    with k.loop(0, count):
        have, trial = rest.value << 2 | unread.value >> 62, root.value << 2 | 1
        fits = have >= trial
        rest.value = fits.select(have - trial, have)
        root.value = root.value << 1 | fits.cast(u64)
        unread.value = unread.value << 2
    size, kind = _rounded(root.value, rest.value, (exponent >> 1) - (count - 1)), _kind(x)
    return _of_kind((kind < 0).select(math.nan, kind), size).cast(x.dtype)


def multiply_doubles(a: Vec, b: Vec) -> Vec:
    (x, x_exponent), (y, y_exponent) = _split(a), _split(b)
    (x_high, x_low), (y_high, y_low) = _halves(x << 10), _halves(y << 10)
    carry, lowest = _halves(x_low * y_low)
    carry, middle = _halves(x_high * y_low + x_low * y_high + carry)
    size = _rounded(x_high * y_high + carry, middle | lowest, x_exponent + y_exponent - 60)
    return _of_kind(_kind(a) * _kind(b), size)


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


def _digits_needed(x: Vec) -> int:
    """A leading digit that may be zero, those of the type, and one to round by."""
    return int(np.finfo(x.dtype).nmant) + 3


def _split(x: Vec) -> tuple[Vec, Vec]:
    """The 53 digits of the number as a normal float64, and the exponent of the first."""
    bits, one = x.cast(f64).bitcast(u64), 1 << _FRACTION_BITS
    return bits & one - 1 | one, ((bits >> _FRACTION_BITS).cast(i32) & _EXPONENT_MASK) - _BIAS


def _kind(x: Vec) -> Vec:
    """Zero, one, infinity or NaN, with the number's sign, as a float32."""
    exponent, narrow = _split(x)[1], x.cast(f32)
    is_normal = (exponent > -_BIAS) & (exponent <= _BIAS)
    return is_normal.select(narrow.like(1).generic("copysign", narrow), narrow)


def _of_kind(kind: Vec, size: Vec) -> Vec:
    """The size with the sign of a kind that is one, or else the kind itself."""
    wide = kind.cast(f64)
    return abs(kind).compare("==", 1).select(size.generic("copysign", wide), wide)


def _halves(x: Vec) -> tuple[Vec, Vec]:
    return x >> 32, x.cast(u32).cast(u64)


def _rounded(digits: Vec, rest: Vec, exponent: Vec) -> Vec:
    """`digits * 2**exponent`, and a little more if there is a rest, as a float64."""
    marked = (digits << 1 | rest.cast(boolean).cast(u64)).cast(i64).cast(f64)
    scaled = (marked.bitcast(i64) + ((exponent - 1).cast(i64) << _FRACTION_BITS)).bitcast(f64)
    final = _split(marked)[1] + exponent - 1
    return (final > _BIAS).select(math.inf, (final <= -_BIAS).select(0, scaled))
