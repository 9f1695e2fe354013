"""Brings an angle of any size to within a quarter turn of zero, keeping its sine.

This is Payne and Hanek's method. A float is `m * 2**e` for a whole `m`, and only the fraction of
`m * 2**e / (2 * pi)` matters. The first `e` binary digits of `1 / (2 * pi)` add whole turns, so
they are skipped, and `m` is multiplied in integers by the 192 that follow. That leaves 128 good
bits, and no float64 comes within `2**-64` of a turn to a zero of the sine or the cosine.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.graph.types import DType, f64, i64, u32, u64

# Long numbers are in digits of this many bits.
_BITS = 32
_MASK = (1 << _BITS) - 1
_WINDOW_DIGITS = 6
_QUARTER_TURN = 1 << 62


def reduce_large(angles: Vec, quarter_turns: int, source: DType) -> Vec:
    """Angles with the sines of `angles + quarter_turns * pi / 2`, one lane at a time.

    They are float64, converted from `source`. Lanes under `2**20` or not finite give nonsense.
    """
    k = angles.k
    digits = _turns_per_radian(np.finfo(source).maxexp // _BITS + _WINDOW_DIGITS + 1)
    table, lanes = k.stack(u32, len(digits)), k.stack(f64, angles.lanes)
    for position, digit in enumerate(digits):
        (table + position).store(digit)
    lanes.store(angles)
    with k.loop(0, angles.lanes) as lane:
        angle = (lanes + lane).load()
        size = abs(angle).clamp(2.0**20, float(np.finfo(source).max))
        high, low = _fraction_of_turn(size.is_nan().select(2.0**20, size), table)
        # The sine is odd, and the cosine even.
        if quarter_turns % 2 == 0:
            high = (angle < 0).select(high + 2 * _QUARTER_TURN, high)
        (lanes + lane).store(_radians(high + quarter_turns * _QUARTER_TURN, low))
    return lanes.load(angles.lanes)


def _fraction_of_turn(angle: Vec, table: Ptr) -> tuple[Vec, Vec]:
    """Its first 64 bits, and its next."""
    bits = angle.bitcast(u64)
    upper, lower = (bits >> _BITS & 0xFFFFF) | 0x100000, bits & _MASK
    # The exponent of the last place, counted from the table's leading zeros.
    skipped = (bits >> 52) - (1075 - _BITS)
    first, shift = table + angle.k.symbol(skipped >> 5), skipped & _BITS - 1
    stored = [(first + i).load().cast(u64) for i in range(_WINDOW_DIGITS + 1)]
    window = [(stored[i] << _BITS | stored[i + 1]) << shift >> _BITS for i in range(_WINDOW_DIGITS)]
    digits: list[Vec] = []
    carry = bits.like(0)
    for i in reversed(range(_WINDOW_DIGITS - 1)):
        product = lower * window[i]
        column = (product & _MASK) + upper * window[i + 1] + carry
        carry = (column >> _BITS) + (product >> _BITS)
        digits.insert(0, column & _MASK)
    return digits[0] << _BITS | digits[1], digits[2] << _BITS | digits[3]


def _radians(high: Vec, low: Vec) -> Vec:
    """The distance from the nearest half turn, negated if that is an odd one."""
    is_odd = (high + _QUARTER_TURN).bitcast(i64) < 0
    whole, fraction = (high << 1).bitcast(i64) >> 1, (low >> 11).bitcast(i64)
    rest = (whole.cast(f64) + fraction.cast(f64) * 2.0**-53) * (math.tau * 2.0**-64)
    return is_odd.select(-rest, rest)


@cache
def _turns_per_radian(count: int) -> tuple[int, ...]:
    """This many digits of `1 / (2 * pi)`, from the zero before the point, by Machin's formula."""
    one = 1 << _BITS * (count + 1)

    def arc_cotangent(x: int) -> int:
        terms = range(one.bit_length() // 4)
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in terms)

    pi = 16 * arc_cotangent(5) - 4 * arc_cotangent(239)
    inverse = (one << _BITS * (count - 1)) // (2 * pi)
    return tuple(inverse >> _BITS * place & _MASK for place in reversed(range(count)))
