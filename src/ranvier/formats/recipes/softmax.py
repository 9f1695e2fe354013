"""Softmax and its logarithm, in floats and in fixed point."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import elementary, fixed_point, tables
from ranvier.formats.recipes.quantization import (
    Encoding,
    affine,
    multiply_shift,
    rescale,
    split_multiplier,
    tabulate,
)
from ranvier.graph import dims
from ranvier.graph.types import Quantization, f64, i8, i16, i32, i64, integer_range, is_float, u8
from ranvier.ops.tensor import Tensor

# The integer bits of a scaled distance from the row's largest element, and of a sum of powers.
_DISTANCE_BITS = 5
_SUM_BITS = 12


def softmax(x: Tensor, output: Encoding, beta: float = 1.0, axis: int = -1) -> Tensor:
    """A quantized result spans 0 to 1 with all the values of its type, whatever its scale says."""
    rows = x.move_axis(axis, -1)
    if is_float(x.dtype):
        result = (rows if beta == 1 else rows * beta).apply(ops.Softmax())
    elif x.dtype == i16:
        result = _softmax_of_int16(rows, beta)
    else:
        result = _softmax_of_bytes(rows, output, beta)
    return result.move_axis(-1, axis).quantized_as(output.quantization)


def log_softmax(x: Tensor, output: Encoding, beta: float = 1.0, axis: int = -1) -> Tensor:
    """A quantized result spans -16 to 0 with all the values of its type."""
    if is_float(x.dtype):
        return elementary.log_softmax(x if beta == 1 else x * beta, axis)
    x.type.expect_dtype(i8, u8)
    real, distances = _distance_multiplier(x, beta), _distances(x.move_axis(axis, -1))
    powers = tabulate(distances, lambda distance: _power(distance, real))
    log_sum = fixed_point.log(_sum_of_powers(powers), _SUM_BITS, _DISTANCE_BITS)
    # Past this distance, subtracting the logarithm would overflow.
    multiplier, shift = map(int, split_multiplier(real))
    limit = rescale(log_sum + np.iinfo(i32).min, 2.0**shift / max(multiplier, 1))
    differences = -distances.cast(i32)
    is_near = differences.compare(">", limit.clamp(low=-_farthest(real) - 1))
    steps = fixed_point.shift_right(rescale(differences, real) - log_sum, 31 - _DISTANCE_BITS - 4)
    least, most = integer_range(x.dtype)
    result = (steps + most).clamp(least, most).where(is_near, least).cast(x.dtype)
    return result.move_axis(-1, axis).quantized_as(output.quantization)


def _softmax_of_int16(x: Tensor, beta: float) -> Tensor:
    least, most = integer_range(i16)
    span = most - least
    exp = tables.fit(x, lambda real: real.unary("exp"), (10 / span, most), 2 / span, f64)
    inverse = tables.fit(x, lambda real: 1 / (1 + real), (1 / span, least), 2 / span, f64)

    differences = x.cast(i32) - x.reduce("max", [-1]).cast(i32)
    scaled = rescale(differences, affine(x)[0] * beta / (10 / span))
    powers = tables.interpolate((scaled + most).clamp(least, most), exp).cast(i32)
    total = powers.reduce("add", [-1])
    zeros = total.unary("clz")
    # The sum, shifted into [1, 2) with 16 bits of fraction.
    normal = (total << zeros - 1 >> 13) + 1 >> 1
    reciprocal = tables.interpolate((normal - (1 << 16) + least).clamp(least, most), inverse)
    op = ops.Requantize(ops.Rounding.SINGLE, i16, bounds=(0, most))
    return powers.apply(op, reciprocal.cast(i32), 31 - zeros)


def _softmax_of_bytes(x: Tensor, output: Encoding, beta: float) -> Tensor:
    real = _distance_multiplier(x, beta)
    powers = tabulate(_distances(x), lambda distance: _power(distance, real))
    fraction, exponent = fixed_point.reciprocal(_sum_of_powers(powers), _SUM_BITS)
    shift = exponent + (62 - 8 * output.dtype.itemsize)
    # A longer shift than Requantize takes would leave nothing.
    fraction = fraction.where(shift.compare("<=", 62), 0)
    least, _ = integer_range(output.dtype)
    unit = Encoding(output.dtype, Quantization.per_tensor(1.0, least))
    return multiply_shift(powers, fraction, shift, unit)


def _distances(x: Tensor) -> Tensor:
    """How far each byte is below the largest of its row. The subtraction wraps to the answer."""
    return (x.reduce("max", [-1]) - x).cast(u8)


def _distance_multiplier(x: Tensor, beta: float) -> float:
    return float(min(beta * affine(x)[0] * 2 ** (31 - _DISTANCE_BITS), 2**31 - 1))


def _farthest(real: float) -> int:
    """The largest distance that still fits its integer bits once scaled."""
    _, shift = split_multiplier(real)
    return (((1 << _DISTANCE_BITS) - 1) << 31 - _DISTANCE_BITS) >> max(31 - int(shift), 0)


def _power(distance: Tensor, real: float) -> Tensor:
    wide = distance.cast(i32)
    power = fixed_point.exp_of_negative(rescale(-wide, real), _DISTANCE_BITS)
    return power.where(wide.compare("<=", _farthest(real)), 0)


def _sum_of_powers(powers: Tensor) -> Tensor:
    terms = ((powers >> _SUM_BITS - 1) + 1) >> 1
    if dims.range_of(powers.shape[-1])[1] < 1 << _SUM_BITS:
        return terms.reduce("add", [-1])
    return terms.cast(i64).reduce("add", [-1]).clamp(high=np.iinfo(i32).max).cast(i32)
