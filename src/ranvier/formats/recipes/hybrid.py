"""Dynamic-range arithmetic: float activations are quantized as they come, to meet 8-bit weights.

The order of the float32 multiplications is LiteRT's. It matters, because the next layer rounds
its input again, and a last bit can become a whole step there.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import linear
from ranvier.formats.recipes.extremes import range_with_zero
from ranvier.formats.recipes.packed import LEAST_PACKED_WEIGHTS, exact_product, stays_packed
from ranvier.formats.recipes.quantization import UNBOUNDED, Bounds, activate
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import f32, f64, i8, i16, integer_range, is_float, is_integer, u8
from ranvier.ops import Window
from ranvier.ops.tensor import Tensor

_LEAST, _MOST = integer_range(i8)
# With so many rows, time goes on the products and not on reading the weights.
_MANY_ROWS = 16


class Rows(NamedTuple):
    """Nearly `steps * scale`. The steps are int8, or int16 once a zero point is taken off."""

    steps: Tensor
    scale: Tensor


def applies(x: Tensor, weights: Tensor) -> bool:
    return is_float(x.dtype) and is_integer(weights.dtype)


def quantize_rows(x: Tensor, asymmetric: bool, first_axis: int = 1) -> Rows:
    """Quantize with a scale that is shared along all the axes from this one on."""
    return (_asymmetric if asymmetric else _symmetric)(x.cast(f32), first_axis)


def _symmetric(x: Tensor, first_axis: int) -> Rows:
    reach = x.unary("abs").reduce("max", range(first_axis, x.rank))
    reach = reach.where(reach.compare(">", 0), _MOST)
    steps = (x * (_MOST / reach)).unary("round_away").clamp(-_MOST, _MOST)
    return Rows(steps.cast(i8), reach / _MOST)


def _asymmetric(x: Tensor, first_axis: int) -> Rows:
    low, high = range_with_zero(x, first_axis)
    scale = ((high - low).cast(f64) / (_MOST - _LEAST)).where(high.compare(">", low), 1)
    # The zero point comes from whichever end loses less precision.
    below, above = low.cast(f64) / scale, high.cast(f64) / scale
    is_low_nearer = (-_LEAST - below).compare("<", _MOST + above)
    zero_point = (_LEAST - below).where(is_low_nearer, _MOST - above)
    zero_point = zero_point.clamp(_LEAST, _MOST).unary("round_away").cast(f32)
    scale = scale.cast(f32)
    stored = ((x * (1 / scale)).unary("round_away") + zero_point).cast(i8)
    return Rows(stored.cast(i16) - zero_point.cast(i8).cast(i16), scale)


def scaled_product(op: ops.Product, rows: Rows, weights: Tensor) -> Tensor:
    return scale_sums(rows.steps.apply(op, signed(weights)), rows, weights)


def scale_sums(sums: Tensor, rows: Rows, weights: Tensor) -> Tensor:
    return sums.cast(f32) * (rows.scale * linear.per_output(linear.weight_scales(weights), sums))


def signed(weights: Tensor) -> Tensor:
    """Old converters wrote signed weights, but called them uint8."""
    expect_symmetric(weights)
    return weights.cast(i8) if weights.dtype == u8 else weights


def expect_symmetric(weights: Tensor) -> None:
    if weights.quantization and any(weights.quantization.zero_points):
        raise UnsupportedError(
            "the layer has a float input, and integer weights whose zero point is not 0",
            remedy="quantize the weights symmetrically",
        )


def fully_connected(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    activation: Bounds = UNBOUNDED,
    asymmetric: bool = False,
    bits: int = 8,
) -> Tensor:
    rows = quantize_rows(linear.as_rows(x, weights), asymmetric)
    is_light = (weights.type.size < LEAST_PACKED_WEIGHTS) is True
    has_many_rows = (rows.steps.shape[0] >= _MANY_ROWS) is True
    if stays_packed(weights, bits) and not (is_light and has_many_rows):
        sums = scale_sums(exact_product(rows.steps, signed(weights), bits), rows, weights)
    else:
        sums = scaled_product(ops.MatMul(), rows, weights.transpose(1, 0))
    return activate(linear.add_bias(sums, bias), activation)


def conv2d(
    x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    """The input is symmetric only if there is one group and all the weights have one scale."""
    op, scales = linear.convolution(x, weights, window), linear.weight_scales(weights)
    if op.groups == 1 and np.all(scales == scales.flat[0]):
        result = scaled_product(op, quantize_rows(x, asymmetric=False), weights)
    else:
        rows = quantize_rows(x, asymmetric=True)
        sums = rows.steps.apply(op, signed(weights))
        result = sums.cast(f32) * linear.per_output(scales, sums) * rows.scale
    return activate(linear.add_bias(result, bias), activation)


def depthwise_conv2d(
    x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, activation: Bounds = UNBOUNDED
) -> Tensor:
    op, weights = linear.depthwise(x, weights, window)
    sums = scaled_product(op, quantize_rows(x, asymmetric=True), weights)
    return activate(linear.add_bias(sums, bias), activation)
