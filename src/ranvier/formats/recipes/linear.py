"""Convolutions and matrix products: float and quantized."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from ranvier import ops
from ranvier.formats.recipes.quantization import (
    UNBOUNDED,
    Bounds,
    Encoding,
    activate,
    affine,
    rescale,
)
from ranvier.formats.recipes.windows import check_padding
from ranvier.graph.errors import ModelError, ShapeError, UnsupportedError
from ranvier.graph.types import Array, f32, f64, i16, i32, i64, is_float
from ranvier.ops import Rounding, Window
from ranvier.ops.tensor import Tensor

ProductT = TypeVar("ProductT", bound=ops.Product)


def conv2d(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    output: Encoding,
    activation: Bounds = UNBOUNDED,
) -> Tensor:
    """Weights are (outputs, height, width, inputs per group). The shapes imply the groups."""
    return layer(convolution(x, weights, window), x, weights, bias, output, activation)


def convolution(x: Tensor, weights: Tensor, window: Window) -> ops.Conv2d:
    """The operator, with as many groups as the weights' depth goes into the channels."""
    channels, depth = x.type.expect_rank(4)[3], weights.type.expect_rank(4)[3]
    check_padding(x, window)
    if isinstance(channels, int) and isinstance(depth, int) and 0 < depth < channels:
        return ops.Conv2d(window, groups=channels // depth)
    return ops.Conv2d(window)


def depthwise_conv2d(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    output: Encoding,
    activation: Bounds = UNBOUNDED,
) -> Tensor:
    """Weights are (1, height, width, outputs). The shapes imply the depth multiplier."""
    op, weights = depthwise(x, weights, window)
    return layer(op, x, weights, bias, output, activation)


def depthwise(x: Tensor, weights: Tensor, window: Window) -> tuple[ops.DepthwiseConv2d, Tensor]:
    """The operator, and the weights as (height, width, channels, multiplier)."""
    check_padding(x, window)
    _, height, width, outputs = weights.type.expect_rank(4)
    channels = x.type.expect_rank(4)[3]
    if not isinstance(channels, int):
        channels = outputs
    x.builder.facts.require(
        channels != 0 and outputs % channels == 0,
        because=f"the input's {channels} channels must divide the weights' {outputs}",
    )
    by_channel = weights.reshape(height, width, channels, outputs // channels)
    return ops.DepthwiseConv2d(window), by_channel


def as_rows(x: Tensor, weights: Tensor) -> Tensor:
    """The input as a matrix with as many columns as the weights, which are (outputs, inputs)."""
    _, depth = weights.type.expect_rank(2)
    if x.rank and x.shape[-1] == depth:
        return x if x.rank == 2 else x.reshape(x.type.with_extent(x.rank - 1, 1).size, depth)
    if isinstance(size := x.type.size, int) and (depth == 0 or size % depth != 0):
        raise ShapeError(f"the input is {x.type}, but the weights take rows of {depth} features")
    return x.reshape(-1, depth)


def fully_connected(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    output: Encoding,
    activation: Bounds = UNBOUNDED,
    rounding: Rounding = Rounding.DOUBLE,
) -> Tensor:
    """Weights are (outputs, inputs). The input is flattened to rows; the result is a matrix."""
    rows = as_rows(x, weights)
    return layer(ops.MatMul(), rows, weights.transpose(1, 0), bias, output, activation, rounding)


def batch_matmul(a: Tensor, b: Tensor, output: Encoding) -> Tensor:
    """(..., rows, depth) times (..., depth, columns). An int32 result is the plain sums."""
    if output.dtype == i32:
        return a.apply(ops.MatMul(), b)
    return layer(ops.MatMul(), a, b, None, output)


def layer(
    op: ops.Product,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    output: Encoding,
    activation: Bounds = UNBOUNDED,
    rounding: Rounding = Rounding.DOUBLE,
) -> Tensor:
    """Any product, then bias, rescaling and activation. Weights may have a scale per output."""
    if is_float(x.dtype) and is_float(weights.dtype):
        weights = weights.cast(x.dtype)
    sums = x.apply(with_zero_points(op, x, weights, bias), weights)
    return finish(sums, x, weights, bias, output, activation, rounding)


def with_zero_points(op: ProductT, x: Tensor, weights: Tensor, bias: Tensor | None) -> ProductT:
    """The operator, told of its operands' zero points and of how wide its sums must be."""
    if is_float(x.dtype):
        # As LiteRT does while it runs a model.
        return replace(op, may_flush=True)
    # 16-bit activations sum in 64 bits, unless a 32-bit bias beside narrower weights says not to.
    wide = x.dtype == i16 and (bias is None or bias.dtype == i64 or weights.dtype == i16)
    return replace(
        op, input_zero_point=affine(x)[1], weight_zero_point=weight_zero_point(weights), wide=wide
    )


def finish(
    sums: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    output: Encoding,
    activation: Bounds = UNBOUNDED,
    rounding: Rounding = Rounding.DOUBLE,
) -> Tensor:
    """The rest of a `layer`, given the sums of products of `x` and the weights."""
    sums = add_bias(sums, bias)
    if is_float(sums.dtype):
        return activate(sums, activation).cast(output.dtype)
    real = output_multipliers(x, weights, output)
    return rescale(sums, per_output(real, sums), output, activation, rounding)


def add_bias(sums: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return sums
    if not is_float(sums.dtype):
        bias.type.expect_dtype(i32, i64)
    outputs = sums.builder.facts.equal(
        bias.type.size, sums.shape[-1], because="there must be a bias for each output channel"
    )
    return sums + bias.reshape(outputs).cast(sums.dtype)


def weight_scales(weights: Tensor) -> Array:
    """One float32 scale, or a vector with one for each output channel."""
    if weights.quantization is None:
        raise ModelError(f"weights of type {weights.dtype} must be quantized, but have no scale")
    return np.array(weights.quantization.scales, f32).squeeze()


def weight_zero_point(weights: Tensor) -> int:
    zero_points = set(weights.quantization.zero_points if weights.quantization else [0])
    if len(zero_points) > 1:
        raise UnsupportedError(
            "the weights have a different zero point for each channel",
            remedy="quantize the weights symmetrically",
        )
    return zero_points.pop()


def output_multipliers(x: Tensor, weights: Tensor, output: Encoding) -> Array:
    """What turns sums of products into steps of the output."""
    return np.asarray(weight_scales(weights).astype(f64) * affine(x)[0] / affine(output)[0])


def per_output(values: Array, sums: Tensor) -> Array:
    """The values, once it is clear that there is one, or one for each output channel."""
    if values.ndim:
        sums.builder.facts.equal(
            len(values), sums.shape[-1], because="weights need a scale for each output channel"
        )
    return values
