"""MediaPipe's custom layers."""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.formats.recipes import windows
from ranvier.formats.recipes.quantization import UNBOUNDED, activate
from ranvier.formats.tflite import schema
from ranvier.formats.tflite.layers import transposed_2d
from ranvier.formats.tflite.operator import FLOAT, TfliteOperator, custom
from ranvier.graph.errors import UnsupportedError
from ranvier.graph.types import i32
from ranvier.ops.tensor import Tensor

_SAME = 1
# Whatever the file has in these, the kernel works out afresh.
_COMPUTED = [name for name in schema.STRUCTURES["PoolParams"].split() if "computed" in name]


@custom("Convolution2DTransposeBias", options="TransposeConvParams", types=FLOAT)
def convolution_transpose_bias(op: TfliteOperator) -> Tensor:
    x, weights = op.input(0), op.input(1)
    strides, same = (op.options.stride_h, op.options.stride_w), op.code("padding", 3) == _SAME
    axes = zip(x.type.expect_rank(4)[1:3], weights.type.expect_rank(4)[1:3], strides, strict=True)
    extents = [n * stride if same else (n - 1) * stride + size for n, size, stride in axes]
    return transposed_2d(op, x, weights, op.optional(2), extents, strides, same, UNBOUNDED)


def _tiling(op: TfliteOperator) -> tuple[bool, int, int]:
    """Whether the padding is SAME, and the height and width of windows that do not overlap."""
    stride_h, stride_w = op.options.stride_h, op.options.stride_w
    height, width = op.options.filter_height, op.options.filter_width
    if (stride_h, stride_w) != (height, width) or min(height, width) < 1:
        raise UnsupportedError(
            f"windows of {height}×{width} at strides {stride_h}×{stride_w} overlap or have gaps",
            remedy="export the model with strides that equal the window",
        )
    return op.code("padding", 3) == _SAME, height, width


@custom("MaxPoolingWithArgmax2D", options="PoolParams", types=FLOAT, no_effect=_COMPUTED)
def max_pooling_with_argmax(op: TfliteOperator) -> list[Tensor]:
    """The second result is each maximum's place in its window, counted along the rows."""
    x, (same, height, width) = op.input(0), _tiling(op)
    window = windows.window(x, (height, width), (height, width), same=same)
    padded = x.pad([(0, 0), *window.padding, (0, 0)], -np.inf)
    n, rows, columns, channels = padded.shape
    rows, columns = rows // height, columns // width
    tiled = padded.slice(1, 0, rows * height).slice(2, 0, columns * width)
    tiles = tiled.reshape(n, rows, height, columns, width, channels).transpose(0, 1, 3, 2, 4, 5)
    tiles = tiles.reshape(n, rows, columns, height * width, channels)
    places = tiles.apply(ops.ArgReduce("max", 3)).squeeze(3)
    return [
        activate(tiles.reduce("max", [3], keep=False), op.activation),
        places.cast(op.result(1).dtype),
    ]


@custom("MaxUnpooling2D", options="PoolParams", types=FLOAT, no_effect=_COMPUTED)
def max_unpooling(op: TfliteOperator) -> Tensor:
    x, (_, height, width) = op.input(0), _tiling(op)
    n, rows, columns, channels = x.type.expect_rank(4)
    values, places = (
        t.reshape(n, rows, 1, columns, 1, channels) for t in (x, op.input(1).cast(i32))
    )
    is_place = places.compare("==", x.iota(height * width).reshape(height, 1, width, 1))
    return values.where(is_place, 0).reshape(n, rows * height, columns * width, channels)
