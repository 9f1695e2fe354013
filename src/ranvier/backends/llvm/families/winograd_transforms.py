"""The transforms of Winograd's F(2×2, 3×3) and F(4×4, 3×3), each along one axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ranvier.backends.llvm.codegen.values import Vec
from ranvier.graph.types import Array, DType, is_float

Line = Sequence[Vec]
# The large patch is sampled at 0, ±A, ±B and infinity. These lose fewer bits than 1 and 2.
_A, _B = 0.625, 1.5


class Transforms(NamedTuple):
    """A patch has `side` outputs along each axis, from two more inputs and as many points."""

    side: int
    # Takes three taps to the points, times `divisor`.
    taps: Array
    divisor: int
    to_points: Callable[[Line], Line]
    from_points: Callable[[Line], Line]
    # For integers: the most that `to_points` multiplies a magnitude by.
    input_gain: int = 1

    @property
    def span(self) -> int:
        return self.side + 2

    @property
    def points(self) -> int:
        return self.span**2

    @property
    def gains(self) -> tuple[int, int, int]:
        """How much larger the integer inputs, weights and sums of a patch can get."""
        weight_gain = int(np.abs(self.taps).sum(1).max())
        return self.input_gain**2, weight_gain**2, 1 << self._excess_bits

    def divided(self, sums: Vec) -> Vec:
        """Integer sums without the divisor. Its odd part has an inverse, however they wrapped."""
        odd = self.divisor**2 >> self._excess_bits
        return (sums * pow(odd, -1, 1 << 32) if odd > 1 else sums) >> self._excess_bits

    @property
    def _excess_bits(self) -> int:
        return 2 * ((self.divisor & -self.divisor).bit_length() - 1)


def _to_four(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _from_four(m: Line) -> Line:
    return m[0] + m[1] + m[2], m[1] - m[2] - m[3]


def _to_six(d: Line) -> Line:
    def end(e: Line) -> Vec:
        return e[0].multiply_add((_A * _B) ** 2, e[2].multiply_add(-(_A**2 + _B**2), e[4]))

    def pair(point: float, other: float) -> Line:
        even, odd = d[2].multiply_add(-(other**2), d[4]), d[1].multiply_add(-(other**2), d[3])
        return odd.multiply_add(point, even), odd.multiply_add(-point, even)

    return end(d), *pair(_A, _B), *pair(_B, _A), end(d[1:])


def _from_six(m: Line) -> Line:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        odd_a.multiply_add(_A, odd_b * _B),
        even_a.multiply_add(_A**2, even_b * _B**2),
        odd_a.multiply_add(_A**3, odd_b.multiply_add(_B**3, m[5])),
    )


def _to_six_whole(d: Line) -> Line:
    """At 0, ±1, ±2 and infinity, which keep everything an integer."""
    even, odd = d[4] - d[2], d[3] - d[1]
    near_even, near_odd, far_odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2), odd + odd
    first, last = (d[0] - d[2] << 2) + even, d[5] - d[3] - (odd << 2)
    return first, near_even + near_odd, near_even - near_odd, even + far_odd, even - far_odd, last


def _from_six_whole(m: Line) -> Line:
    even_1, odd_1, even_2, odd_2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_1 + even_2,
        odd_1 + (odd_2 << 1),
        even_1 + (even_2 << 2),
        odd_1 + (odd_2 + m[5] << 3),
    )


def _taps_to_six() -> Array:
    points = 0, _A, -_A, _B, -_B
    rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*rows, [0, 0, 1]])


_TAPS_TO_FOUR = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
# It only adds, and an input reaches no output whose window lacks it, even as rounding error.
SMALL = Transforms(2, _TAPS_TO_FOUR, 2, _to_four, _from_four, input_gain=2)
# Its rounding error is several times as large, and spreads over the patch. Only floats allow that.
LARGE = Transforms(4, _taps_to_six(), 1, _to_six, _from_six)
# The last point's weights are an eighth of their due, to fit 16 bits. Its sums make up for that.
_TAPS_TO_SIX_WHOLE = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 3]]
)
LARGE_WHOLE = Transforms(4, _TAPS_TO_SIX_WHOLE, 24, _to_six_whole, _from_six_whole, input_gain=10)


def transforms_for(side: int, dtype: DType) -> Transforms:
    return SMALL if side == SMALL.side else LARGE if is_float(dtype) else LARGE_WHOLE
