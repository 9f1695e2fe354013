"""Convolutions, matrix products, pools and resizing."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier import ops
from ranvier.formats.recipes import blockwise, hybrid, linear, pooling, resize, volume, windows
from ranvier.formats.recipes.packed import LEAST_PACKED_WEIGHTS, exact_product, stays_packed
from ranvier.formats.recipes.quantization import Bounds, activate, affine
from ranvier.formats.recipes.transposed import convolve_transposed
from ranvier.formats.recipes.volume import Slide
from ranvier.formats.tflite import schema
from ranvier.formats.tflite.operator import FLOAT, QUANTIZED, TfliteOperator, builtin, details_of
from ranvier.formats.tflite.weights import activation_dilation, bits_of, in_blocks, weights_of
from ranvier.graph.dims import Dim
from ranvier.graph.types import i8, i16, i32, is_float
from ranvier.ops import Rounding, Window
from ranvier.ops.tensor import Tensor

LAYER = f"{QUANTIZED}, hybrid"
# Converters set this on layers of every type, but only one that quantizes its input reads it.
_HYBRID_ONLY = ["asymmetric_quantize_inputs"]
# Shuffled weights lie in blocks of this many outputs and inputs.
_SHUFFLED_BLOCK = 4, 16


def _bias(op: TfliteOperator, position: int, outputs: Dim) -> Tensor | None:
    """A missing bias may still have a type, which sets the width of 16-bit sums."""
    bias = op.optional(position)
    is_narrow = op.options.quantized_bias_type == schema.TENSOR_TYPES.index("int32")
    if bias is None and is_narrow and op.output.dtype == i16:
        return op.input(0).like(0, i32).broadcast_to(outputs)
    return bias


def _window(
    op: TfliteOperator, size: tuple[Dim, Dim], dilation: tuple[int, int] = (1, 1)
) -> Window:
    """Without padding, a window that is a little too wide gives no positions, not an error.

    That is because LiteRT's count of positions rounds towards zero. Such an axis is padded to give
    one position, which `_trimmed` takes away.
    """
    x, stride = op.input(0), (op.options.stride_h, op.options.stride_w)
    if op.has_same_padding:
        return windows.window(x, size, stride, dilation, same=True)

    def padding(extent: Dim, taps: Dim, step: int, gap: int) -> tuple[Dim, Dim]:
        short = (taps - 1) * gap + 1 - extent
        return 0, short if isinstance(short, int) and 0 < short < 2 * step else 0

    rows, columns = map(padding, x.type.expect_rank(4)[1:3], size, stride, dilation)
    return Window(stride, dilation, (rows, columns))


def _trimmed(op: TfliteOperator, window: Window, result: Tensor) -> Tensor:
    for axis, (_, after) in enumerate(window.padding, 1):
        if after != 0 and not op.has_same_padding:
            result = result.slice(axis, 0, 0)
    return result


def _filter_window(op: TfliteOperator) -> Window:
    _, height, width, _ = op.input(1).type.expect_rank(4)
    return _window(op, (height, width), (op.options.dilation_h, op.options.dilation_w))


@builtin("CONV_2D", options="Conv2D", types=LAYER)
def conv_2d(op: TfliteOperator) -> Tensor:
    x, window, weights = op.input(0), _filter_window(op), weights_of(op, 1, output_axis=0)
    bias = _bias(op, 2, weights.shape[0])
    if hybrid.applies(x, weights):
        result = hybrid.conv2d(x, weights, bias, window, op.activation)
    else:
        result = linear.conv2d(x, weights, bias, window, op.output, op.activation)
    return _trimmed(op, window, result)


# The shapes give the multiplier, as in LiteRT: some converters wrote a wrong one.
@builtin(
    "DEPTHWISE_CONV_2D", options="DepthwiseConv2D", types=LAYER, no_effect=["depth_multiplier"]
)
def depthwise_conv_2d(op: TfliteOperator) -> Tensor:
    x, weights, bias = op.input(0), weights_of(op, 1, output_axis=3), op.optional(2)
    window = _filter_window(op)
    if hybrid.applies(x, weights):
        result = hybrid.depthwise_conv2d(x, weights, bias, window, op.activation)
    else:
        result = linear.depthwise_conv2d(x, weights, bias, window, op.output, op.activation)
    return _trimmed(op, window, result)


@builtin("FULLY_CONNECTED", options="FullyConnected", types=LAYER, no_effect=_HYBRID_ONLY)
def fully_connected(op: TfliteOperator) -> Tensor | list[Tensor]:
    x, weights, options = op.input(0), weights_of(op, 1, output_axis=0), op.options
    bias = _bias(op, 2, weights.type.expect_rank(2)[0])
    if op.code("weights_format", 2):
        result = linear.fully_connected(x, _unshuffled(weights), bias, op.output, op.activation)
        # The second output is the kernel's scratch space.
        return [result, x]
    if options.quant_spec:
        rows, dilation = linear.as_rows(x, weights), activation_dilation(op)
        sums = blockwise.product_of_four_and_two_bits(rows, weights, dilation)
        result = activate(linear.add_bias(sums, bias), op.activation)
    elif matrix := in_blocks(op, 1):
        # The older form, which has no block shape, always quantizes its input asymmetrically.
        asymmetric = options.asymmetric_quantize_inputs or not op.attributes[details_of(1)].shape
        result = blockwise.fully_connected(x, matrix, bias, op.output, op.activation, asymmetric)
    elif is_float(x.dtype) and (matrix := op.frame.dequantized.get(weights.value)):
        sums = matrix.multiply(linear.as_rows(x, weights))
        result = linear.finish(sums, x, weights, bias, op.output, op.activation)
    elif hybrid.applies(x, weights):
        asymmetric = options.asymmetric_quantize_inputs
        result = hybrid.fully_connected(x, weights, bias, op.activation, asymmetric, bits_of(op, 1))
    else:
        # Only the reference kernel for dense bytes rounds the real product.
        is_real = weights.dtype != i16 and not op.declared(1).sparsity
        rounding = Rounding.REAL if is_real else Rounding.DOUBLE
        ending = bias, op.output, op.activation, rounding
        if packed := _packed_sums(x, weights, bits_of(op, 1)):
            result = linear.finish(packed, x, weights, *ending)
        else:
            result = linear.fully_connected(x, weights, *ending)
    return result.reshape(*x.shape[:-1], result.shape[-1]) if options.keep_num_dims else result


def _packed_sums(x: Tensor, weights: Tensor, bits: int) -> Tensor | None:
    """The sums of an int8 layer whose weights are many enough to be worth keeping packed."""
    is_large = (weights.type.size >= LEAST_PACKED_WEIGHTS) is True
    if not (is_large and x.dtype == i8 and stays_packed(weights, bits)):
        return None
    if linear.weight_zero_point(weights):
        return None
    totals = weights.cast(i32).reduce("add", [1], keep=False)
    return exact_product(linear.as_rows(x, weights), weights, bits) - totals * affine(x)[1]


def _unshuffled(weights: Tensor) -> Tensor:
    (outputs, inputs), (rows, columns) = weights.shape, _SHUFFLED_BLOCK
    blocks = weights.reshape(outputs // rows, inputs // columns, rows, columns)
    ordered = blocks.transpose(0, 2, 1, 3).reshape(outputs, inputs)
    return ordered.binary("xor", 0x80).quantized_as(weights.quantization)


@builtin(
    "BATCH_MATMUL",
    options="BatchMatMul",
    types="float32, int8, int16, hybrid",
    no_effect=_HYBRID_ONLY,
)
def batch_matmul(op: TfliteOperator) -> Tensor:
    a, options = op.input(0), op.options
    b = weights_of(op, 1, output_axis=-2 if options.adj_y else -1)
    a = a.move_axis(-1, -2) if options.adj_x else a
    b = b.move_axis(-1, -2) if options.adj_y else b
    if hybrid.applies(a, b):
        rows = hybrid.quantize_rows(a, options.asymmetric_quantize_inputs, a.rank - 1)
        return hybrid.scaled_product(ops.MatMul(), rows, b)
    return linear.batch_matmul(a, b, op.output)


def _slides(
    extents: Sequence[Dim],
    size: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    same: bool,
) -> list[Slide]:
    axes = zip(extents, size, strides, dilations, strict=True)
    return [Slide(*axis[2:], *(windows.same_padding(*axis) if same else (0, 0))) for axis in axes]


def transposed_2d(
    op: TfliteOperator,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    extents: Sequence[Dim],
    strides: tuple[int, int],
    same: bool,
    activation: Bounds,
) -> Tensor:
    """The padding is that of the convolution which takes an image of these extents to `x`."""
    slides = _slides(extents, weights.type.expect_rank(4)[1:3], strides, (1, 1), same)
    if hybrid.applies(x, weights):
        rows = hybrid.quantize_rows(x, asymmetric=True)
        sums = convolve_transposed(rows.steps, weights, slides, extents=extents)
        return activate(linear.add_bias(hybrid.scale_sums(sums, rows, weights), bias), activation)
    product = linear.with_zero_points(ops.Conv2d(), x, weights, bias)
    sums = convolve_transposed(x, weights, slides, product, extents)
    return linear.finish(sums, x, weights, bias, op.output, activation)


@builtin("TRANSPOSE_CONV", options="TransposeConv", types=LAYER)
def transpose_conv(op: TfliteOperator) -> Tensor:
    # The batch in the output's shape is not read, so one baked in by the converter does no harm.
    _, *extents, outputs = op.sizes(0, count=4, low=0)
    weights, x, options = weights_of(op, 1, output_axis=0), op.input(2), op.options
    strides, same = (options.stride_h, options.stride_w), op.has_same_padding
    bias = _bias(op, 3, outputs)
    return transposed_2d(op, x, weights, bias, extents, strides, same, op.activation)


def _slides_3d(op: TfliteOperator, extents: Sequence[Dim], weights: Tensor) -> list[Slide]:
    options = op.options
    strides = options.stride_d, options.stride_h, options.stride_w
    dilations = options.dilation_d, options.dilation_h, options.dilation_w
    return _slides(extents, weights.shape[1:4], strides, dilations, op.has_same_padding)


@builtin("CONV_3D", options="Conv3D", types=FLOAT)
def conv_3d(op: TfliteOperator) -> Tensor:
    x, weights = op.input(0), op.input(1).transpose(4, 0, 1, 2, 3)
    sums = volume.convolve(x, weights, _slides_3d(op, x.type.expect_rank(5)[1:4], weights))
    return linear.finish(sums, x, weights, op.optional(2), op.output, op.activation)


@builtin("CONV_3D_TRANSPOSE", options="Conv3D", types=FLOAT)
def conv_3d_transpose(op: TfliteOperator) -> Tensor:
    extents, weights = op.sizes(0, count=5, low=0)[1:4], op.input(1).transpose(3, 0, 1, 2, 4)
    x, slides = op.input(2), _slides_3d(op, extents, weights)
    sums = convolve_transposed(x, weights, slides, extents=extents)
    return linear.finish(sums, x, weights, op.optional(3), op.output, op.activation)


_POOLS = {
    "AVERAGE_POOL_2D": pooling.average_pool,
    "MAX_POOL_2D": pooling.max_pool,
    "L2_POOL_2D": pooling.l2_pool,
}


@builtin("AVERAGE_POOL_2D", "MAX_POOL_2D", options="Pool2D", types=QUANTIZED)
@builtin("L2_POOL_2D", options="Pool2D", types=FLOAT)
def pool(op: TfliteOperator) -> Tensor:
    # The integers are pooled as they are, and the activation reads them as the output's.
    x, options = op.input(0).quantized_as(op.output.quantization), op.options
    size = options.filter_height, options.filter_width
    window = _window(op, size)
    return _trimmed(op, window, _POOLS[op.name](x, size, window, op.activation))


@builtin(
    "RESIZE_BILINEAR",
    options="ResizeBilinear",
    types=QUANTIZED,
    no_effect=["new_height", "new_width"],
)
@builtin("RESIZE_NEAREST_NEIGHBOR", options="ResizeNearestNeighbor", types=QUANTIZED)
def resize_image(op: TfliteOperator) -> Tensor:
    method = resize.bilinear if op.name == "RESIZE_BILINEAR" else resize.nearest
    (height, width), options = op.sizes(1, count=2, low=1), op.options
    return method(op.input(0), (height, width), options.align_corners, options.half_pixel_centers)
