"""Activations and other functions of one tensor, on floats and on quantized integers."""

from __future__ import annotations

import math

import numpy as np

from ranvier.formats.recipes import elementary, fixed_point, tables
from ranvier.formats.recipes.quantization import (
    Bounds,
    Encoding,
    activate,
    affine,
    centered,
    dequantize,
    is_quantized,
    multiply_shift,
    requantize,
    rescale,
    single,
    split_multiplier,
    tabulate,
)
from ranvier.formats.recipes.tables import Function, through_floats
from ranvier.graph.types import i16, i32, integer_range, is_float
from ranvier.ops.tensor import Tensor


def relu(x: Tensor, bounds: Bounds, output: Encoding) -> Tensor:
    if not is_quantized(x):
        return activate(x, bounds)
    return requantize(x, output, bounds)


def leaky_relu(x: Tensor, alpha: float, output: Encoding) -> Tensor:
    if is_float(x.dtype):
        return x.where(x.compare(">", 0), x * alpha)
    slope = affine(x)[0] * alpha / affine(output)[0]

    def stored(values: Tensor) -> Tensor:
        steps = centered(values)
        below = rescale(steps, abs(slope)) * (-1 if slope < 0 else 1)
        above = rescale(steps, _ratio(x, output))
        return _store(above.where(steps.compare(">=", 0), below), output)

    return tabulate(x, stored) if x.dtype.itemsize == 1 else stored(x)


def absolute(x: Tensor, output: Encoding) -> Tensor:
    if not is_quantized(x):
        return x.unary("abs")
    return rescale(centered(x).unary("abs"), _ratio(x, output), output)


def logistic(x: Tensor, output: Encoding) -> Tensor:
    if x.dtype == i16:
        return tabulate(x, tables.logistic16).quantized_as(output.quantization)
    if is_float(x.dtype):
        return x.unary("sigmoid")
    # Each step rounds to float32 as LiteRT's does, in case an entry is nearly a tie.
    return through_floats(x, lambda real: 1 / (1 + (-real).unary("exp")), output)


def tanh(x: Tensor, output: Encoding) -> Tensor:
    if x.dtype == i16:
        return tabulate(x, tables.tanh16).quantized_as(output.quantization)
    if is_float(x.dtype):
        return x.unary("tanh")
    return through_floats(x, lambda real: tables.by_c_library("tanhf", real), output)


def elu(x: Tensor, output: Encoding, alpha: float = 1.0) -> Tensor:
    return through_floats(x, lambda real: elementary.elu(real, alpha), output)


def exp(x: Tensor, output: Encoding) -> Tensor:
    return through_floats(x, lambda real: real.unary("exp"), output)


def gelu(x: Tensor, output: Encoding, *, approximate: bool) -> Tensor:
    """A table takes LiteRT's own float32 steps, since 16-bit entries show their last bits."""
    if is_float(x.dtype):
        return elementary.gelu(x, approximate=approximate)

    def by_tanh(real: Tensor) -> Tensor:
        inner = (real + 0.044715 * real * real * real) * math.sqrt(2 / math.pi)
        return 0.5 * real * (1 + tables.by_c_library("tanhf", inner))

    def by_erfc(real: Tensor) -> Tensor:
        return 0.5 * real * tables.by_c_library("erfcf", real * -math.sqrt(0.5))

    return through_floats(x, by_tanh if approximate else by_erfc, output)


def log(x: Tensor, output: Encoding) -> Tensor:
    """Quantized, anything without a logarithm gives the least value."""
    if is_float(x.dtype):
        return x.unary("log")
    scale, zero_point = affine(output)
    least = (integer_range(output.dtype)[0] - zero_point) * scale
    return _on_positives(x, lambda real: real.unary("log"), least, output)


def _on_positives(x: Tensor, function: Function, otherwise: float, output: Encoding) -> Tensor:
    def defined(real: Tensor) -> Tensor:
        return function(real).where(real.compare(">", 0), otherwise)

    return through_floats(x, defined, output)


def sqrt(x: Tensor, output: Encoding) -> Tensor:
    """A quantized result is truncated, not rounded."""
    if is_float(x.dtype):
        return x.unary("sqrt")

    def stored(values: Tensor) -> Tensor:
        steps = dequantize(values).unary("sqrt") / affine(output)[0]
        return _store(steps.clamp(high=1 << 16).cast(i32), output)

    return tabulate(x, stored)


def rsqrt(x: Tensor, output: Encoding) -> Tensor:
    """Quantized, anything that is not positive gives the greatest value."""
    if is_float(x.dtype):
        return elementary.rsqrt(x)
    scale, most = affine(output)[0], integer_range(output.dtype)[1]
    if x.dtype == i16:
        return _on_positives(x, elementary.rsqrt, most * scale, output)
    precision = 20
    multiplier, shift = split_multiplier(1 / single(single(affine(x)[0] ** 0.5) * scale))

    def stored(values: Tensor) -> Tensor:
        steps = centered(values)
        root, root_shift = fixed_point.inverse_sqrt(steps)
        fine = multiply_shift(steps.like(1), root, root_shift - precision)
        result = multiply_shift(fine, fine.like(multiplier), fine.like(shift + precision), output)
        return result.where(steps.compare(">", 0), most).quantized_as(output.quantization)

    return tabulate(x, stored)


def hard_swish(x: Tensor, output: Encoding) -> Tensor:
    """`x * relu6(x + 3) / 6`."""
    if is_float(x.dtype):
        return x * (x * (1 / 6) + 0.5).clamp(0, 1)
    if x.dtype == i16:
        return through_floats(x, lambda real: hard_swish(real, Encoding.of(real)), output)
    return tabulate(x, lambda values: _hard_swish_of_bytes(values, output))


def _hard_swish_of_bytes(x: Tensor, output: Encoding) -> Tensor:
    fine, fine_scale = (centered(x) << 7).cast(i16), affine(x)[0] / (1 << 7)
    # The gate is first -1 to 1, for inputs of -3 to 3, and then 0 to 1.
    multiplier, exponent = _short_multiplier(single(fine_scale / (3 / (1 << 15))))
    if exponent > 0:
        raised = fixed_point.shift_left(fine, min(exponent - 1, 15))
        gate = fixed_point.shift_left(fixed_point.multiply(raised, multiplier), 1).cast(i32)
    else:
        gate = fixed_point.shift_right(fixed_point.multiply(fine, multiplier).cast(i32), -exponent)
    gate = gate + (1 << 15) >> 1

    multiplier, exponent = _short_multiplier(single(fine_scale / affine(output)[0]))
    gated = gate * fixed_point.multiply(fine, multiplier).cast(i32) / (1 << 15)
    if exponent > 0:
        return _store(gated << min(exponent, 15), output)
    return _store(fixed_point.shift_right(gated, -exponent), output)


def _short_multiplier(real: float) -> tuple[int, int]:
    """A 16-bit fraction and an exponent."""
    multiplier, shift = map(int, split_multiplier(real))
    return min(multiplier + (1 << 15) >> 16, np.iinfo(i16).max), 31 - shift


def _ratio(x: Tensor, output: Encoding) -> float:
    return affine(x)[0] / affine(output)[0]


def _store(steps: Tensor, output: Encoding) -> Tensor:
    """Add the zero point to int32 steps, and saturate."""
    stored = (steps + affine(output)[1]).clamp(*integer_range(output.dtype))
    return stored.cast(output.dtype).quantized_as(output.quantization)
