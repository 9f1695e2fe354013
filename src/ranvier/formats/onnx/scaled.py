"""Keeps a QDQ model on integers.

Each float that is `(integers - zero_point) * scale` is remembered as such. A product of two of
them multiplies the integers, and is another; so is anything that only moves one. When that is
quantized again, nothing reads the floats, and they go as dead code.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier.formats.onnx.operator import OnnxOperator
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import Array, f32, i8, i16, i32, i64, u8
from ranvier.ops.tensor import Tensor

# These pick elements of their first operand, so they commute with a positive scale.
_MOVES = frozenset([
    "DepthToSpace", "Expand", "Flatten", "Gather", "GlobalMaxPool", "MaxPool", "Reshape", "Slice",
    "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
])  # fmt: skip
# A byte less its zero point, the product of two, and what int32 holds.
_LARGEST_FACTOR = 255
_LARGEST_TERM = _LARGEST_FACTOR**2
_LARGEST_SUM = (1 << 31) - 1


class Scaled(NamedTuple):
    """The float32 scale and the zero point are constants that broadcast against the integers."""

    integers: Tensor
    scale: Array
    zero_point: Array

    @property
    def is_uniform(self) -> bool:
        return self.scale.size == 1

    def varies_only_along(self, axis: int) -> bool:
        extents = (1,) * (self.integers.rank - self.scale.ndim) + self.scale.shape
        return bool(self.scale.size == extents[axis])


def dequantized(op: OnnxOperator, scaled: Scaled) -> Tensor:
    """The floats, whose integers later operators can find."""
    integers = scaled.integers
    if scaled.zero_point.any():
        integers = integers.cast(i32) - scaled.zero_point.astype(i32)
    result = integers.cast(f32) * scaled.scale
    op.scope.scaled[result.value] = scaled
    return result


def factors(op: OnnxOperator, weight_axis: int, depth: Dim) -> tuple[Scaled, Scaled] | None:
    """The first two operands as 8-bit integers, if their scales can move outside a product.

    The sums, each of `depth` terms, must also fit int32.
    """
    x, weights = (op.scope.scaled.get(op[position].value) for position in (0, 1))
    if x is None or weights is None or not {x.integers.dtype, weights.integers.dtype} <= {i8, u8}:
        return None
    if not (x.is_uniform and weights.varies_only_along(weight_axis)):
        return None
    is_short = op.builder.assume(dims.at_least(_LARGEST_SUM // _LARGEST_TERM, depth))
    return (x, weights) if is_short or _sums_fit(weights, weight_axis) else None


def _sums_fit(weights: Scaled, axis: int) -> bool:
    """Whether these very weights keep every sum within int32."""
    if (data := weights.integers.constant) is None:
        return False
    magnitudes = np.abs(data.astype(i16) - weights.zero_point.astype(i16))
    others = tuple(other for other in range(data.ndim) if other != axis % data.ndim)
    return int(magnitudes.sum(others, i64).max(initial=0)) * _LARGEST_FACTOR <= _LARGEST_SUM


def biased(sums: Tensor, bias: Tensor, depth: Dim) -> Tensor:
    """Sums of `depth` terms plus an int32 bias, as int64 unless that is sure to fit int32."""
    room = _LARGEST_SUM - dims.range_of(depth)[1] * _LARGEST_TERM
    if bias.constant is not None and int(np.abs(bias.constant.astype(i64)).max(initial=0)) <= room:
        return sums + bias
    return sums.cast(i64) + bias.cast(i64)


def centred(x: Tensor, zero_point: Tensor | Array | None) -> tuple[Tensor, int]:
    """The tensor and one constant zero point, which is all that a core product takes."""
    if zero_point is None:
        return x, 0
    zero = x.like(zero_point)
    if zero.constant is not None and len(np.unique(zero.constant)) == 1:
        return x, int(zero.constant.flat[0])
    return x.cast(i16) - zero.cast(i16), 0


def rescaled(
    op: OnnxOperator, sums: Tensor, scale: Array, bias: Tensor | None, axis: int, depth: Dim
) -> Tensor:
    """int32 sums of `depth` terms as floats, plus a bias along a negative axis."""

    def along(x: Tensor) -> Tensor:
        return x.reshape(*x.shape, *[1] * (-axis - 1))

    scale = scale.reshape(-1, *[1] * (-axis - 1)) if scale.size > 1 else scale.reshape(())
    found = op.scope.scaled.get(bias.value) if bias else None
    if found and _can_join_sums(found, scale):
        sums, bias = biased(sums, along(found.integers), depth), None
    result = dequantized(op, Scaled(sums, scale, np.zeros((), i32)))
    return result + along(bias) if bias else result


def _can_join_sums(bias: Scaled, scale: Array) -> bool:
    if bias.integers.dtype != i32 or bias.zero_point.any():
        return False
    comparable = bias.is_uniform or scale.size in (1, bias.scale.size)
    return comparable and np.allclose(bias.scale.ravel(), scale.ravel(), rtol=1e-6, atol=0)


def _pads_with_zero(op: OnnxOperator) -> bool:
    """In the opsets whose amounts and value are operands."""
    if len(op.given) < 2:
        return False
    fill = op.optional(2)
    return fill is None or (fill.constant is not None and not fill.constant.any())


def lower_on_integers(op: OnnxOperator) -> list[Tensor] | None:
    """The operator's results, if it can work on the integers behind its first operand."""
    first = op.operand(0)
    scaled = op.scope.scaled.get(first.value) if isinstance(first, Tensor) else None
    if scaled is None or not (scaled.scale > 0).all():
        return None
    if op.name == "Relu":
        integers = scaled.integers.binary("max", scaled.zero_point)
        return [dequantized(op, scaled._replace(integers=integers))]
    picks = op.name == "Resize" and op.attributes.get("mode", "nearest") == "nearest"
    picks &= op.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    if op.name == "Pad" and scaled.is_uniform and _pads_with_zero(op):
        scale, zero_point = scaled.scale.reshape(()), scaled.zero_point.reshape(())
        fill = scaled.integers.like(zero_point)
        padded = op.lower_as("Pad", scaled.integers, op[1], fill, op.optional(3))
        return [dequantized(op, Scaled(padded, scale, zero_point))]
    if not scaled.is_uniform or not (picks or op.name in _MOVES):
        return None
    if op.name == "Squeeze" and not scaled.integers.type.is_static and not op.axes(1):
        return None  # Its rank may depend on data.
    moved = op.with_operands([scaled.integers, *op.given[1:]]).tensors()
    scale, zero_point = scaled.scale.reshape(()), scaled.zero_point.reshape(())
    # A pool's second result holds positions.
    count = len(moved) if op.name == "Split" else 1
    return [dequantized(op, Scaled(x, scale, zero_point)) for x in moved[:count]] + moved[count:]
