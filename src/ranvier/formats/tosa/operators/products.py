"""Convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ranvier import ops
from ranvier.formats.recipes.transposed import convolve_transposed
from ranvier.formats.recipes.volume import Slide, convolve, window
from ranvier.formats.tosa.operators.numbers import check_accumulator, shifted, zero_point
from ranvier.formats.tosa.operators.table import Site, operator
from ranvier.formats.tosa.operators.windows import slides
from ranvier.graph import dims
from ranvier.graph.types import i16, i64, is_float
from ranvier.ops.tensor import Tensor

ProductT = TypeVar("ProductT", bound=ops.Product)

_FLOAT8_PRODUCTS = "f8E4M3FN,f8E4M3FN,f16 f8E5M2,f8E5M2,f16"
_CONVOLUTIONS = (
    f"i8,i8,i32 i8,i4,i32 i16,i8,i48 {_FLOAT8_PRODUCTS} f16,f16,f16 bf16,bf16,bf16 f32,f32,f32"
)
_MATRIX_PRODUCTS = (
    f"i8,i8,i32 i16,i16,i48 {_FLOAT8_PRODUCTS} f16,f16,f16 f16,f16,f32 bf16,bf16,f32 f32,f32,f32"
)
_PLANAR = "T:4 W:4 O:1 T:1 W:1 -> O:4"


def _factors(
    site: Site, kind: Callable[..., ProductT], x: Tensor, weights: Tensor, zeros: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor, ProductT]:
    """The operands and the operator for the wide sums. The zero points are the last operands."""
    x_zero = zero_point(site, zeros[0], -2, "input")
    weight_zero = zero_point(site, zeros[1], -1, "weight")
    if not isinstance(x_zero, int) or not isinstance(weight_zero, int):
        x, weights = shifted(x.cast(i16), x_zero, -1), shifted(weights.cast(i16), weight_zero, -1)
        x_zero = weight_zero = 0
    is_wide = site.result_dtype == i64
    return x, weights, kind(input_zero_point=x_zero, weight_zero_point=weight_zero, wide=is_wide)


def _biased(site: Site, sums: Tensor, bias: Tensor) -> Tensor:
    check_accumulator(site, for_16_bits="i48")
    (have,), want = bias.shape, sums.shape[-1]
    if have != want:
        because = f"the bias has {have} elements, but must have one, or one per channel ({want})"
        site.require(dims.one_or_equals(have, want), because=because)
        if isinstance(have, int) and have != 1:
            site.equal(want, have, because=because)
            sums = sums.reshape(*sums.shape[:-1], have)
        else:
            bias = bias.broadcast_to(want)
    if is_float(sums.dtype) != is_float(bias.dtype):
        bias.type.expect_dtype(sums.dtype)
    return (sums + bias.cast(sums.dtype)).cast(site.result_dtype)


@operator("conv2d", _PLANAR, _CONVOLUTIONS)
@operator("conv3d", "T:5 W:5 O:1 T:1 W:1 -> O:5", _CONVOLUTIONS)
def convolution(site: Site, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor) -> Tensor:
    moves = slides(site, x, weights.shape[1:-1], is_dilated=True)
    x, weights, op = _factors(site, ops.Conv2d, x, weights, zeros)
    return _biased(site, convolve(x, weights, moves, op), bias)


@operator("depthwise_conv2d", _PLANAR, _CONVOLUTIONS)
def depthwise(site: Site, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor) -> Tensor:
    moves = window(*slides(site, x, weights.shape[:2], is_dilated=True))
    x, weights, op = _factors(site, partial(ops.DepthwiseConv2d, moves), x, weights, zeros)
    return _biased(site, x.apply(op, weights), bias)


@operator("transpose_conv2d", _PLANAR, _CONVOLUTIONS)
def transposed(site: Site, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor) -> Tensor:
    padding, strides = site.integers("out_pad", 4), site.integers("stride", 2, least=1)
    moves = []
    for axis, stride in enumerate(strides):
        before, after = padding[2 * axis : 2 * axis + 2]
        size = weights.shape[axis + 1]
        because = f"out_pad {list(padding)} must crop less than the window's extent of {size}"
        site.require(size > -min(before, after), because=because)
        moves.append(Slide(stride, 1, -before, -after))
    x, weights, op = _factors(site, ops.Conv2d, x, weights, zeros)
    return _biased(site, convolve_transposed(x, weights, moves, op), bias)


@operator("fully_connected", "T:2 W:2 O:1 T:1 W:1 -> O:2", _CONVOLUTIONS)
def fully_connected(site: Site, x: Tensor, weights: Tensor, bias: Tensor, *zeros: Tensor) -> Tensor:
    x, weights, op = _factors(site, ops.MatMul, x, weights, zeros)
    return _biased(site, x.apply(op, weights.transpose(1, 0)), bias)


@operator("matmul", "T:3 W:3 T:1 W:1 -> O:3", _MATRIX_PRODUCTS)
def matmul(site: Site, a: Tensor, b: Tensor, *zeros: Tensor) -> Tensor:
    batch = site.equal(a.shape[0], b.shape[0], because="the batches must agree")
    a, b, op = _factors(site, ops.MatMul, a, b, zeros)
    sums = a.apply(op, b)
    return sums.reshape(batch, *sums.shape[1:]).cast(site.result_dtype)
