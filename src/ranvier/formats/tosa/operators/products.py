"""Convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ranvier import ops
from ranvier.formats.recipes.transposed import convolve_transposed
from ranvier.formats.recipes.volume import Slide, convolve, window
from ranvier.formats.tosa.elements import BLOCK_SCALED
from ranvier.formats.tosa.operators.numbers import check_accumulator, shifted, zero_point
from ranvier.formats.tosa.operators.signatures import FLOAT8S, FLOATS, pairs
from ranvier.formats.tosa.operators.table import TosaOperator, operator
from ranvier.formats.tosa.operators.windows import slides
from ranvier.graph import dims
from ranvier.graph.types import f32, i16, i64, is_float
from ranvier.ops.tensor import Tensor

ProductT = TypeVar("ProductT", bound=ops.Product)

_FLOAT8_PRODUCTS = "f8E4M3FN,f8E4M3FN,f16 f8E5M2,f8E5M2,f16"
_CONVOLUTIONS = (
    f"i8,i8,i32 i8,i4,i32 i16,i8,i48 {_FLOAT8_PRODUCTS} f16,f16,f16 bf16,bf16,bf16 f32,f32,f32"
)
_MATRIX_PRODUCTS = (
    f"i8,i8,i32 i16,i16,i48 {_FLOAT8_PRODUCTS} f16,f16,f16 f16,f16,f32 bf16,bf16,f32 f32,f32,f32"
)
_NARROW = f"{FLOAT8S} f16 bf16 {BLOCK_SCALED}"
_WIDE_SUMS = pairs(f"{FLOAT8S} {FLOATS} {BLOCK_SCALED}", f"{_NARROW} f32", "f32")
_MIXED_CONVOLUTIONS = f"{pairs(_NARROW, _NARROW, 'f16')} {_WIDE_SUMS}"
_PLANAR = "T:4 W:4 O:1 Tz:1 Wz:1 -> O:4"
_MATRICES = "T:3 W:3 Tz:1 Wz:1 -> O:3"
# It allows a less accurate algorithm, and does not ask for one.
_ALLOWANCE = ("local_bound",)


def _factors(
    op: TosaOperator,
    kind: Callable[..., ProductT],
    x: Tensor,
    weights: Tensor,
    zeros: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor, ProductT]:
    """The operands and the operator for the wide sums. The zero points are the last operands."""
    x_zero = zero_point(op, zeros[0], -2, "input")
    weight_zero = zero_point(op, zeros[1], -1, "weight")
    if not isinstance(x_zero, int) or not isinstance(weight_zero, int):
        x, weights = shifted(x.cast(i16), x_zero, -1), shifted(weights.cast(i16), weight_zero, -1)
        x_zero = weight_zero = 0
    if is_float(x.dtype) and is_float(weights.dtype) and x.dtype != weights.dtype:
        x, weights = x.cast(f32), weights.cast(f32)
    is_wide = op.result_dtype == i64
    return x, weights, kind(input_zero_point=x_zero, weight_zero_point=weight_zero, wide=is_wide)


def biased(op: TosaOperator, sums: Tensor, bias: Tensor) -> Tensor:
    (have,), want = bias.shape, sums.shape[-1]
    if have != want:
        because = f"the bias has {have} elements, but must have one, or one per channel ({want})"
        op.require(dims.one_or_equals(have, want), because=because)
        if isinstance(have, int) and have != 1:
            op.equal(want, have, because=because)
            sums = sums.reshape(*sums.shape[:-1], have)
        else:
            bias = bias.broadcast_to(want)
    if is_float(sums.dtype) != is_float(bias.dtype):
        bias.type.expect_dtype(sums.dtype)
    return (sums + bias.cast(sums.dtype)).cast(op.result_dtype)


@operator("conv2d", _PLANAR, _CONVOLUTIONS, draft=_MIXED_CONVOLUTIONS, no_effect=_ALLOWANCE)
@operator(
    "conv3d",
    "T:5 W:5 O:1 Tz:1 Wz:1 -> O:5",
    _CONVOLUTIONS,
    draft=_MIXED_CONVOLUTIONS,
    no_effect=_ALLOWANCE,
)
def convolution(
    op: TosaOperator, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor
) -> Tensor:
    moves = slides(op, x, weights.shape[1:-1], is_dilated=True)
    check_accumulator(op, for_16_bits="i48")
    x, weights, product = _factors(op, ops.Conv2d, x, weights, zeros)
    return biased(op, convolve(x, weights, moves, product), bias)


@operator(
    "depthwise_conv2d",
    _PLANAR,
    _CONVOLUTIONS,
    draft="f8E4M3FN,f8E4M3FN,f32 f8E5M2,f8E5M2,f32",
    no_effect=_ALLOWANCE,
)
def depthwise(op: TosaOperator, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor) -> Tensor:
    moves = window(*slides(op, x, weights.shape[:2], is_dilated=True))
    check_accumulator(op, for_16_bits="i48")
    x, weights, product = _factors(op, partial(ops.DepthwiseConv2d, moves), x, weights, zeros)
    return biased(op, x.apply(product, weights), bias)


@operator(
    "transpose_conv2d", _PLANAR, _CONVOLUTIONS, draft=_MIXED_CONVOLUTIONS, no_effect=_ALLOWANCE
)
def transposed(
    op: TosaOperator, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor
) -> Tensor:
    padding, strides = op.integers("out_pad", 4), op.integers("stride", 2, least=1)
    moves = []
    for axis, stride in enumerate(strides):
        before, after = padding[2 * axis : 2 * axis + 2]
        size = weights.shape[axis + 1]
        because = f"out_pad {list(padding)} must crop less than the window's extent of {size}"
        op.require(size > -min(before, after), because=because)
        moves.append(Slide(stride, 1, -before, -after))
    check_accumulator(op, for_16_bits="i48")
    x, weights, product = _factors(op, ops.Conv2d, x, weights, zeros)
    result = biased(op, convolve_transposed(x, weights, moves, product), bias)
    if "out_shape" in op.attributes:
        _expect_old_shape(op, result)
    return result


def _expect_old_shape(op: TosaOperator, result: Tensor) -> None:
    """Before 1.0 an attribute repeated the shape, with a negative number for an unknown extent."""
    stated = op.several("out_shape", int)
    op.require(len(stated) == result.rank, because="out_shape must have four extents")
    # A resized batch is not what the attribute is about.
    for extent, wanted in zip(result.shape[1:], stated[1:], strict=True):
        if wanted >= 0:
            op.equal(extent, wanted, because=f"the result must have the out_shape {stated}")


@operator("fully_connected", "T:2 W:2 O:1 T:1 W:1 -> O:2", _CONVOLUTIONS)
def fully_connected(
    op: TosaOperator, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor
) -> Tensor:
    x, weights, product = _factors(op, ops.MatMul, x, weights, zeros)
    return biased(op, x.apply(product, weights.transpose(1, 0)), bias)


@operator("matmul", _MATRICES, _MATRIX_PRODUCTS, draft=pairs(FLOAT8S, FLOAT8S, "f16 f32"))
def matmul(op: TosaOperator, a: Tensor, b: Tensor, *zeros: Tensor) -> Tensor:
    batch = op.equal(a.shape[0], b.shape[0], because="the batches must agree")
    a, b, product = _factors(op, ops.MatMul, a, b, zeros)
    sums = a.apply(product, b)
    return sums.reshape(batch, *sums.shape[1:]).cast(op.result_dtype)


@operator(
    "matmul_t",
    _MATRICES,
    draft=f"i8,i8,i32 i16,i16,i48 f16,f16,f16 {pairs(_NARROW, _NARROW, 'bf16')} {_WIDE_SUMS}",
)
def matmul_t(op: TosaOperator, a: Tensor, b: Tensor, *zeros: Tensor) -> Tensor:
    batch, count = a.shape[0], b.shape[0]
    because = f"there are {count} right-hand matrices, but must be one, or one per item ({batch})"
    if isinstance(count, int) and count != 1:
        batch = op.equal(batch, count, because=because)
    op.require(dims.one_or_equals(count, batch), because=because)
    a, b, product = _factors(op, ops.MatMul, a, b.transpose(0, 2, 1), zeros)
    sums = a.apply(product, b)
    return sums.reshape(batch, *sums.shape[1:]).cast(op.result_dtype)
