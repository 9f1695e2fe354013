"""Quantizing, dequantizing, and the operators that take quantized tensors with their scales.

The rounding is ONNX Runtime's: in float32, with halves going to the even neighbour.
"""

from __future__ import annotations

import numpy as np

from ranvier.formats.onnx.blocked import remember
from ranvier.formats.onnx.operator import ANY_RANK, OnnxOperator, at_least, lowers
from ranvier.formats.onnx.operators.casts import NARROW_INTEGERS, bits_of, convert, unpacked
from ranvier.formats.onnx.operators.linear import multiply_integers
from ranvier.formats.onnx.operators.windows import convolve_integers
from ranvier.formats.onnx.scaled import Scaled, biased, dequantized
from ranvier.formats.recipes.elementary import widened
from ranvier.formats.recipes.extremes import range_with_zero
from ranvier.graph import dims
from ranvier.graph.types import DType, f32, i32, i64, is_float, is_integer, u8
from ranvier.ops.tensor import Tensor


def along(parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against the tensor."""
    if parameter.type.size == 1:
        return parameter.reshape()
    if block:
        return parameter.gather(x.iota(x.shape[x.axis(axis)]) / block, axis)
    if parameter.rank == 1:
        return parameter.reshape(*parameter.shape, *[1] * (x.rank - 1 - x.axis(axis)))
    return parameter


def _parameters(op: OnnxOperator) -> tuple[Tensor, Tensor | None]:
    layout = op[0], op.integer("axis", 1), op.integer("block_size", 0)
    zero = op.optional(2)
    return along(op[1], *layout), along(unpacked(zero), *layout) if zero else None


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(op: OnnxOperator) -> Tensor:
    scale, zero = _parameters(op)
    dtype = op.dtype("output_dtype", scale.dtype)
    steps = unpacked(op[0])
    result = dequantize(op, steps, scale, zero).cast(dtype)
    remember(op, result, steps, bits_of(op[0].dtype), zero and unpacked(op[2]))
    return result


def dequantize(op: OnnxOperator, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """float32, from parameters that broadcast against the tensor."""
    scale, zero = scale.cast(f32), zero or x.like(0)
    if not is_integer(x.dtype):
        return (x.cast(f32) - zero.cast(f32)) * scale
    if scale.constant is None or zero.constant is None:
        return (x.cast(i32) - zero.cast(i32)).cast(f32) * scale
    op.builder.facts.broadcast(scale.shape, zero.shape)
    scales, zero_points = np.broadcast_arrays(scale.constant, zero.constant)
    return dequantized(op, Scaled(x, scales, zero_points))


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(op: OnnxOperator) -> Tensor:
    scale, zero = _parameters(op)
    op.no_effect("saturate")  # Integers always do.
    dtype = op.dtype("output_dtype", op[2].dtype if zero else u8)
    return quantize(op, op[0], scale, zero, dtype)


def quantize(
    op: OnnxOperator, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType
) -> Tensor:
    scaled, scale = op.scope.scaled.get(x.value), scale.cast(f32)
    precision = op.dtype("precision", f32)
    if scaled and scale.constant is not None and scale.rank == 0 and precision == f32:
        if _is_unchanged(scaled, scale, zero or scale.like(0), dtype):
            return scaled.integers
        are_sums = scaled.integers.dtype in (i32, i64) and not scaled.zero_point.any()
        if are_sums and not is_float(dtype):
            # A product's sums are scaled once, by the ratio.
            ratio = scaled.scale / scale.constant
            return _stored(scaled.integers.cast(f32) * ratio, zero, dtype)
    steps = widened(x.cast(precision) / scale.cast(precision))
    if is_float(dtype):
        shifted = steps + zero.cast(f32) if zero else steps
        return convert(shifted, dtype, op.flag("saturate", True))
    return _stored(steps, zero, dtype)


def _is_unchanged(scaled: Scaled, scale: Tensor, zero: Tensor, dtype: DType) -> bool:
    same = np.all(scaled.scale == scale.constant) and np.all(scaled.zero_point == zero.constant)
    return bool(same) and scaled.integers.dtype == dtype


def _stored(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    whole = steps.unary("round_even")
    whole = whole + zero.cast(whole.dtype) if zero else whole
    if dtype.name in NARROW_INTEGERS:
        whole = whole.clamp(*NARROW_INTEGERS[dtype.name])
    return convert(whole, dtype)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize_linear(op: OnnxOperator) -> list[Tensor]:
    return list(quantize_dynamically(op[0]))


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 over the tensor's own range, with its scale and zero point."""
    low, high = (end.reshape() for end in range_with_zero(x, 0))
    scale = ((high - low) / 255).where(high.compare("!=", low), 1)
    zero = _stored(-low / scale, None, u8)
    return _stored(x / scale, zero, u8), scale, zero


def _optional_along(op: OnnxOperator, position: int, x: Tensor, axis: int) -> Tensor | None:
    parameter = op.optional(position)
    return along(parameter, x, axis) if parameter else None


@lowers("MatMulInteger", ranks=[at_least(1), at_least(1)])
def integer_product(op: OnnxOperator) -> Tensor:
    a, b = op[0], op[1]
    return multiply_integers(a, b, _optional_along(op, 2, a, -2), _optional_along(op, 3, b, -1))


@lowers("ConvInteger", ranks=[at_least(3), at_least(3)])
def integer_convolution(op: OnnxOperator) -> Tensor:
    x, weights = op[0], op[1]
    zero_points = _optional_along(op, 2, x, 1), _optional_along(op, 3, weights, 0)
    return convolve_integers(op, (x, weights), zero_points)


def _requantized(sums: Tensor, x_scale: Tensor, weight_scale: Tensor, op: OnnxOperator) -> Tensor:
    """The end of QLinearConv and QLinearMatMul, whose inputs 6 and 7 describe the result."""
    ratio = x_scale.cast(f32) * weight_scale.cast(f32) / along(op[6], sums, -2).cast(f32)
    return _stored(sums.cast(f32) * ratio, along(op[7], sums, -2), op[7].dtype)


@lowers("QLinearMatMul", ranks=[at_least(1), ANY_RANK, ANY_RANK, at_least(1)])
def quantized_product(op: OnnxOperator) -> Tensor:
    # A vector is a matrix until the end, so that the scales find their rows and columns.
    a = op[0].unsqueeze(0) if op[0].rank == 1 else op[0]
    b = op[3].unsqueeze(1) if op[3].rank == 1 else op[3]
    sums = multiply_integers(a, b, along(op[2], a, -2), along(op[5], b, -1))
    result = _requantized(sums, along(op[1], a, -2), along(op[4], b, -1), op)
    return result.squeeze(*(axis for axis, x in ((-2, op[0]), (-1, op[3])) if x.rank == 1))


@lowers("QLinearConv", ranks=[at_least(3), ANY_RANK, ANY_RANK, at_least(3)])
def quantized_convolution(op: OnnxOperator) -> Tensor:
    x, weights = op[0], op[3]
    sums = convolve_integers(op, (x, weights), (op[2].reshape(), along(op[5], weights, 0)))
    if bias := op.optional(8):
        sums = biased(sums, along(bias, sums, 1), dims.product(weights.shape[1:]))
    return _requantized(sums, op[1].reshape(), along(op[4], sums, 1), op)
