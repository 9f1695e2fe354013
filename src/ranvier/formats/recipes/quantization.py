"""Between real numbers and stored integers: multipliers, rescaling and tables.

Scales are float32 values, but multipliers are worked out from them in float64, as the released
LiteRT does even where its published source reads as float32. The difference can reach a result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.graph.errors import ModelError, UnsupportedError
from ranvier.graph.types import (
    Array,
    DType,
    Quantization,
    f32,
    f64,
    i32,
    i64,
    integer_range,
    is_float,
    is_integer,
)
from ranvier.ops import Rounding
from ranvier.ops.elementwise import round_away
from ranvier.ops.tensor import Tensor


class Encoding(NamedTuple):
    """How a result is stored."""

    dtype: DType
    quantization: Quantization | None = None

    @classmethod
    def of(cls, x: Tensor) -> Encoding:
        return cls(x.dtype, x.quantization)


class Bounds(NamedTuple):
    """A fused activation: the real range that a result is held to."""

    low: float = -math.inf
    high: float = math.inf


UNBOUNDED = Bounds()
RELU = Bounds(0.0)
RELU1 = Bounds(-1.0, 1.0)
RELU6 = Bounds(0.0, 6.0)
# By the codes that TFLite and NNAPI share.
FUSED_ACTIVATIONS = (UNBOUNDED, RELU, RELU1, RELU6)
# Plain int32, for the steps inside an operator.
WIDE = Encoding(i32, Quantization.per_tensor(1.0))


def is_quantized(x: Tensor | Encoding) -> bool:
    """Whether the integers stand for real numbers. Those of 32 bits or more count as plain."""
    return x.quantization is not None and is_integer(x.dtype) and x.dtype.itemsize <= 2


def affine(x: Tensor | Encoding) -> tuple[float, int]:
    """The one scale and zero point of a tensor."""
    quantization = x.quantization
    if quantization is None or not is_integer(x.dtype):
        raise ModelError(f"an operand of type {x.dtype} must be quantized, but has no scale")
    if len(quantization.scales) != 1:
        raise UnsupportedError(
            "an operand has a scale for each channel, which only weights may have here",
            remedy="quantize activations per tensor",
        )
    least, most = integer_range(x.dtype)
    if not 0 < quantization.scale < math.inf or not least <= quantization.zero_point <= most:
        raise ModelError(
            f"{x.dtype} cannot have the scale {quantization.scale} "
            f"and the zero point {quantization.zero_point}"
        )
    return quantization.scale, quantization.zero_point


def single(value: float) -> float:
    """The nearest float32. Applied to a product or quotient, it gives float32 arithmetic's."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def split_multiplier(real: Array | float) -> tuple[Array, Array]:
    """int32 `(multiplier, shift)` such that `real` is nearly `multiplier / 2**shift`.

    The multiplier has 31 significant bits. Anything below `2**-32` becomes zero.
    """
    if not np.isfinite(real).all():
        raise ModelError("the quantization's scales give a multiplier that is not finite")
    fraction, exponent = np.frexp(np.asarray(real, f64))
    multiplier = round_away(fraction * (1 << 31))
    carried = multiplier == 1 << 31
    multiplier, exponent = np.where(carried, 1 << 30, multiplier), exponent + carried
    vanishes = exponent < -31
    shift = 31 - np.where(vanishes, 0, exponent)
    return np.where(vanishes, 0, multiplier).astype(i32), np.asarray(shift, i32)


def stored_range(output: Encoding, activation: Bounds) -> tuple[int, int]:
    """The integers that an activation leaves possible."""
    scale, zero_point = affine(output)
    least, most = integer_range(output.dtype)

    def stored(real: float) -> int:
        steps = min(max(single(real / scale), least - zero_point), most - zero_point)
        return zero_point + int(round_away(np.asarray(steps, f64)))

    return stored(activation.low), stored(activation.high)


def activate(x: Tensor, activation: Bounds) -> Tensor:
    """Clamp a tensor, quantized or not, to real bounds."""
    if activation == UNBOUNDED:
        return x
    return x.clamp(*(stored_range(Encoding.of(x), activation) if is_quantized(x) else activation))


def centered(x: Tensor) -> Tensor:
    """The stored integers less the zero point, as int32."""
    _, zero_point = affine(x)
    return x.cast(i32) - zero_point if zero_point else x.cast(i32)


def rescale(
    x: Tensor,
    real: Array | float,
    output: Encoding = WIDE,
    activation: Bounds = UNBOUNDED,
    rounding: Rounding = Rounding.DOUBLE,
) -> Tensor:
    """Store `x * real` as `output`, whose zero point is added but whose scale `real` includes.

    `x` is int32, or int64, for which DOUBLE means one rounding with a 16-bit multiplier.
    """
    multiplier, shift = split_multiplier(real)
    if rounding is Rounding.REAL:
        multiplier, shift = np.asarray(real, f64), np.zeros((), i32)
    elif rounding is Rounding.DOUBLE and x.dtype == i64:
        short = np.minimum((multiplier.astype(i64) + (1 << 15)) >> 16, (1 << 15) - 1)
        multiplier, shift, rounding = short.astype(i32), shift - 16, Rounding.SINGLE
    factor = x.like(multiplier, multiplier.dtype)
    return multiply_shift(x, factor, x.like(shift, i32), output, activation, rounding)


def multiply_shift(
    x: Tensor,
    multiplier: Tensor,
    shift: Tensor,
    output: Encoding = WIDE,
    activation: Bounds = UNBOUNDED,
    rounding: Rounding = Rounding.DOUBLE,
) -> Tensor:
    """`rescale`, for a multiplier that is split already and may be computed at run time."""
    bounds = stored_range(output, activation)
    narrower = None if bounds == integer_range(output.dtype) else bounds
    op = ops.Requantize(rounding, output.dtype, affine(output)[1], narrower)
    return x.apply(op, multiplier, shift).quantized_as(output.quantization)


def channel_parameters(x: Tensor | Encoding, rank: int) -> tuple[Array, Array]:
    """Scales and zero points that broadcast against a tensor of this rank."""
    quantization = x.quantization
    if quantization is None or quantization.axis is None:
        scale, zero_point = affine(x)
        return np.asarray(scale, f32), np.asarray(zero_point, i64)
    if not 0 <= quantization.axis < rank:
        raise ModelError(f"a tensor of {rank} dimensions has scales on axis {quantization.axis}")
    shape = (-1,) + (1,) * (rank - 1 - quantization.axis)
    scales, zero_points = np.array(quantization.scales, f32), np.array(quantization.zero_points)
    return scales.reshape(shape), zero_points.reshape(shape)


def dequantize(x: Tensor, dtype: DType = f32) -> Tensor:
    """The real numbers that a tensor stands for. Floats are only converted."""
    if is_float(x.dtype):
        return x.cast(dtype)
    scales, zero_points = channel_parameters(x, x.rank)
    steps = x.cast(i32) - zero_points if zero_points.any() else x
    return (steps.cast(f32) * scales).cast(dtype)


def quantize(x: Tensor, output: Encoding) -> Tensor:
    """Store floats, rounding halves away from zero."""
    scales, zero_points = channel_parameters(output, x.rank)
    steps = (x.cast(f32) / scales).unary("round_away")
    shifted = steps + zero_points if zero_points.any() else steps
    return shifted.cast(output.dtype).quantized_as(output.quantization)


def requantize(x: Tensor, output: Encoding, activation: Bounds = UNBOUNDED) -> Tensor:
    """The same real numbers in another encoding."""
    (scale, zero_point), (new_scale, new_zero_point) = affine(x), affine(output)
    least, new_least = integer_range(x.dtype)[0], integer_range(output.dtype)[0]
    same_steps = scale == new_scale and zero_point - least == new_zero_point - new_least
    if not same_steps or x.dtype.itemsize != output.dtype.itemsize:
        return rescale(centered(x), scale / new_scale, output, activation)
    if x.dtype != output.dtype:
        # Between signed and unsigned, only the top bit differs.
        x = x.cast(output.dtype).binary("xor", new_least or -least)
    return activate(x.quantized_as(output.quantization), activation)


_computing_wide_functions = ContextVar("computing_wide_functions", default=False)


@contextmanager
def without_wide_tables() -> Iterator[None]:
    """What is lowered in the block computes its 16-bit functions: slower, but 128 KiB smaller."""
    token = _computing_wide_functions.set(True)
    try:
        yield
    finally:
        _computing_wide_functions.reset(token)


def wants_table(x: Tensor) -> bool:
    return x.dtype.itemsize == 1 or not _computing_wide_functions.get()


def tabulate(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """An elementwise function of an 8- or 16-bit tensor, worked out now for every value."""
    least, most = integer_range(x.dtype)
    if x.dtype.itemsize > 2:
        raise ModelError(f"an operand must have 8 or 16 bits, but is {x.type}")
    if not wants_table(x):
        return function(x)
    table = function(x.like(np.arange(least, most + 1)).quantized_as(x.quantization))
    return x.apply(ops.Table(), table).quantized_as(table.quantization)
