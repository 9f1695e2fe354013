"""L2 and local-response normalization, and layer normalization in integers."""

from __future__ import annotations

from ranvier import ops
from ranvier.formats.recipes import fixed_point
from ranvier.formats.recipes.pooling import pool2d
from ranvier.formats.recipes.quantization import (
    Encoding,
    affine,
    centered,
    multiply_shift,
    rescale,
    single,
)
from ranvier.graph import dims
from ranvier.graph.errors import ShapeError
from ranvier.graph.types import Quantization, i16, i32, i64, integer_range, is_float, u8
from ranvier.ops.tensor import Tensor

_SMALLEST_NORM = 1e-6
_UNIT_BITS = 7
# Layer normalization keeps this many more bits in its mean, and gives Q3.12.
_MEAN_BITS = 10
_LAYER_OUTPUT = Encoding(i16, Quantization.per_tensor(2.0**-12))


def l2_normalize(x: Tensor, axis: int = -1) -> Tensor:
    """A quantized result has the scale 1/128, and its zero in the middle of the type."""
    if is_float(x.dtype):
        return x / (x * x).reduce("add", [axis]).unary("sqrt").clamp(low=_SMALLEST_NORM)
    steps = centered(x)
    multiplier, shift = fixed_point.inverse_sqrt((steps * steps).reduce("add", [axis]))
    unit = Quantization.per_tensor(2.0**-_UNIT_BITS, 128 if x.dtype == u8 else 0)
    # The two types apply the output's scale at different points, and so round differently.
    if x.dtype == u8:
        return multiply_shift(steps << _UNIT_BITS, multiplier, shift, Encoding(u8, unit))
    return multiply_shift(steps, multiplier, shift - _UNIT_BITS, Encoding(x.dtype, unit))


def local_response_normalize(
    x: Tensor, axis: int, *, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    """`x / (bias + alpha * s) ** beta`, where `s` sums the squares within the radius."""
    if radius < 0:
        raise ShapeError(f"the radius cannot be negative, but is {radius}")
    lines = x.move_axis(axis, 0)
    depth, *others = lines.shape
    radius = min(radius, max(dims.range_of(depth)[1] - 1, 0))
    window = ops.Window(padding=((0, 0), (radius, radius)))
    squares = (lines * lines).reshape(1, 1, depth, dims.product(others))
    sums = pool2d(squares, "add", (1, 2 * radius + 1), window)
    nearby = sums.reshape(*lines.shape).move_axis(0, axis)
    return x * (nearby * alpha + bias).binary("pow", -beta)


def layer_normalize_integers(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Normalize rows of int16 to Q3.12, with int16 weights and an int32 bias."""
    count, wide, scale = x.shape[-1], x.cast(i32), affine(weights)[0]
    mean = ((wide.cast(i64).reduce("add", [-1]) << _MEAN_BITS) / count).cast(i32)
    squares = (wide * wide).cast(i64).reduce("add", [-1])
    one = 1 << 2 * _MEAN_BITS
    spread = squares * dims.floor_divide(one, count) - mean.cast(i64) * mean.cast(i64)
    variance = (spread / one).cast(i32)
    guard = min(max(1, int(single(10000 * scale))), integer_range(i32)[1])
    multiplier, shift = fixed_point.inverse_sqrt(variance.where(variance.compare(">=", 1), guard))
    normal = multiply_shift((wide << _MEAN_BITS) - mean, multiplier, shift)
    weighted = fixed_point.shift_right(normal * weights.cast(i32) + bias, _MEAN_BITS)
    return rescale(weighted, scale / affine(_LAYER_OUTPUT)[0], _LAYER_OUTPUT)
