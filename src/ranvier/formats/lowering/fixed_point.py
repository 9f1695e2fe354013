"""gemmlowp's fixed-point functions, on int16 or int32 tensors.

A number with `n` integer bits is stored times `2**(width - 1 - n)`. A product has the integer
bits of both factors. On constants these functions fold, which is how tables are made.
"""

from __future__ import annotations

import math

from ranvier import ops
from ranvier.graph.types import i32, integer_range
from ranvier.ops.tensor import Operand, Tensor

_NEWTON_STEPS = 3


def _fraction_bits(x: Tensor, integer_bits: int = 0) -> int:
    return 8 * x.dtype.itemsize - 1 - integer_bits


def _stored(x: Tensor, real: float, integer_bits: int = 0) -> int:
    """A real constant in the type of `x`. One itself saturates."""
    return min(round(real * 2 ** _fraction_bits(x, integer_bits)), integer_range(x.dtype)[1])


def multiply(a: Tensor, b: Operand) -> Tensor:
    """The saturating, rounding, doubling high half of a product."""
    op = ops.Requantize(ops.Rounding.SINGLE, a.dtype)
    return a.cast(i32).apply(op, a.like(b).cast(i32), _fraction_bits(a))


def shift_right(x: Tensor, count: Tensor | int) -> Tensor:
    """Divide by a power of two, rounding halves away from zero."""
    mask = (x.like(1) << count) - 1
    threshold = (mask >> 1) + x.compare("<", 0).cast(x.dtype)
    return (x >> count) + (x & mask).compare(">", threshold).cast(x.dtype)


def shift_left(x: Tensor, count: int) -> Tensor:
    """Multiply by a power of two, saturating."""
    op = ops.Requantize(ops.Rounding.SINGLE, x.dtype)
    return x.cast(i32).apply(op, 1 << count, 0)


def exp_of_negative(x: Tensor, integer_bits: int) -> Tensor:
    """`exp(x)` for `x <= 0`, with no integer bits."""
    fraction_bits = _fraction_bits(x, integer_bits)
    quarter = 1 << fraction_bits - 2
    part = (x & quarter - 1) - quarter
    result = _exp_of_last_quarter(shift_left(part, integer_bits))
    # Each bit of the whole quarters that remain contributes its own factor.
    quarters = part - x
    for power in range(-2, min(integer_bits, 5)):
        is_set = (quarters & 1 << fraction_bits + power).compare("!=", 0)
        result = multiply(result, _stored(x, math.exp(-(2.0**power)))).where(is_set, result)
    if integer_bits > 5:
        result = result.where(x.compare(">=", _stored(x, -32, integer_bits)), 0)
    return result.where(x.compare("!=", 0), _stored(x, 1))


def _exp_of_last_quarter(a: Tensor) -> Tensor:
    """`exp(a)` for `-1/4 <= a < 0`, by Taylor's series round -1/8."""
    x = a + _stored(a, 1 / 8)
    square = multiply(x, x)
    higher = shift_right(multiply(square, square), 2) + multiply(square, x)
    series = x + shift_right(multiply(higher, _stored(a, 1 / 3)) + square, 1)
    middle = _stored(a, math.exp(-1 / 8))
    return multiply(series, middle).clamp(high=_stored(a, 1) - middle) + middle


def _two_over_one_plus(x: Tensor) -> Tensor:
    """`2 / (1 + x)` for `0 <= x <= 1`, with two integer bits, by Newton's method."""
    half_denominator = (x >> 1) + _stored(x, 1 / 2)
    estimate = multiply(half_denominator, _stored(x, -32 / 17, 2)) + _stored(x, 48 / 17, 2)
    for _ in range(_NEWTON_STEPS):
        error = _stored(x, 1, 2) - multiply(half_denominator, estimate)
        estimate = estimate + shift_left(multiply(estimate, error), 2)
    return estimate


def one_over_one_plus(x: Tensor) -> Tensor:
    """`1 / (1 + x)` for `0 <= x <= 1`, with no integer bits."""
    return shift_left(_two_over_one_plus(x), 1)


def reciprocal(x: Tensor, integer_bits: int) -> tuple[Tensor, Tensor]:
    """`(fraction, exponent)` such that `1 / x` is `fraction / 2**exponent`, for a positive int32."""
    zeros = x.unary("clz")
    excess = (x << zeros) & integer_range(i32)[1]
    return one_over_one_plus(excess), integer_bits - zeros


def logistic(x: Tensor, integer_bits: int) -> Tensor:
    """`1 / (1 + exp(-x))`, with no integer bits."""
    upper = one_over_one_plus(exp_of_negative(-x.unary("abs"), integer_bits))
    result = upper.where(x.compare(">", 0), _stored(x, 1) - upper)
    return result.where(x.compare("!=", 0), _stored(x, 1 / 2))


def tanh(x: Tensor, integer_bits: int) -> Tensor:
    """The hyperbolic tangent, with no integer bits."""
    # One more integer bit doubles the argument.
    decay = exp_of_negative(-x.unary("abs"), integer_bits + 1)
    return shift_left(_two_over_one_plus(decay) - _stored(x, 1, 2), 2) * x.unary("sign")
