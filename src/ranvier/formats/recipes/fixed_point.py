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
    """`(fraction, exponent)` such that `1 / x` is `fraction / 2**exponent`, for int32 over 0."""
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


def inverse_sqrt(x: Tensor) -> tuple[Tensor, Tensor]:
    """`(multiplier, shift)` such that `1 / sqrt(x)` is `multiplier / 2**shift`, for int32.

    Anything below 2 counts as 1.
    """
    # Shifting by pairs of bits brings x into [2**27, 2**29), and moves the root by whole bits.
    pairs = (x.unary("clz") - 1 >> 1) - 1
    normal = (x << pairs * 2).where(pairs.compare(">=", 0), x >> 2)
    half = shift_right(normal >> 1, 1)
    root = x.like(_stored(x, 1, 3))
    for _ in range(5):
        cube = shift_left(multiply(multiply(root, root), root), 6)
        root = shift_left(multiply(root, _stored(x, 3 / 2, 3)) - multiply(half, cube), 3)
    exponent = 11 - pairs
    root = multiply(root, _stored(x, math.sqrt(1 / 2))) << (-exponent).clamp(low=0)
    is_large = x.compare(">", 1)
    return root.where(is_large, _stored(x, 1)), exponent.clamp(low=0).where(is_large, 0) + 31


def log(x: Tensor, integer_bits: int, result_bits: int) -> Tensor:
    """The natural logarithm of an int32 that is at least 1, with `result_bits` integer bits."""
    # x is r * 2**power, where the power is a whole number and an odd quarter, and r is near the
    # fourth root of a half. Of two candidates for r the smaller is right.
    sum_bits = result_bits + 1
    root_half, quarter = _stored(x, math.sqrt(1 / 2)), _stored(x, 1 / 4, sum_bits)
    zeros, lower_zeros = x.unary("clz"), multiply(x, root_half).unary("clz") - 1
    first = shift_left(multiply(x << zeros - 1, root_half), 1)
    second = (x << lower_zeros).where(lower_zeros.compare("<", zeros), _stored(x, 1))
    r = first.binary("min", second)
    first_power = (integer_bits - zeros << 31 - sum_bits) + quarter
    power = first_power.binary("max", (integer_bits - lower_zeros << 31 - sum_bits) - quarter)

    # A rational approximation of log(r) round that root.
    fourth_root = 2 ** (1 / 4)
    middle = _stored(x, 1 / fourth_root)
    p, q = (r - middle + 1 >> 1) + middle, (r - middle) * 2
    square = multiply(q, q)
    top = multiply(q, r) + multiply(multiply(q, square), _stored(x, 11 / 240 * fourth_root))
    series = q + _stored(x, 2 / fourth_root - fourth_root)
    series = series + multiply(square, _stored(x, fourth_root / 20))
    bottom = multiply(p, series) + multiply(q, _stored(x, fourth_root / 4))
    ratio = multiply(shift_right(top, sum_bits), one_over_one_plus(bottom))
    return shift_left(multiply(power, _stored(x, math.log(2))) + ratio, 1)
