"""Convolutions, matrix products and pools."""

from __future__ import annotations

from ranvier.formats.lowering import linear, pooling, windows
from ranvier.formats.tflite.operation import FLOAT, QUANTIZED, Operation, builtin
from ranvier.ops import Rounding, Window
from ranvier.ops.tensor import Tensor

SAME = 0


def _convolution_window(op: Operation) -> Window:
    options = op.options
    _, height, width, _ = op.input(1).type.expect_rank(4)
    stride = options.stride_h, options.stride_w
    dilation = options.dilation_h, options.dilation_w
    return windows.window(
        op.input(0), (height, width), stride, dilation, same=options.padding == SAME
    )


@builtin("CONV_2D", options="Conv2D", types=QUANTIZED)
def conv_2d(op: Operation) -> Tensor:
    x, weights, bias = op.input(0), op.input(1), op.optional(2)
    return linear.conv2d(x, weights, bias, _convolution_window(op), op.output, op.activation)


@builtin("DEPTHWISE_CONV_2D", options="DepthwiseConv2D", types=QUANTIZED)
def depthwise_conv_2d(op: Operation) -> Tensor:
    x, weights, bias = op.input(0), op.input(1), op.optional(2)
    window = _convolution_window(op)
    return linear.depthwise_conv2d(x, weights, bias, window, op.output, op.activation)


@builtin("FULLY_CONNECTED", options="FullyConnected", types=QUANTIZED)
def fully_connected(op: Operation) -> Tensor:
    x, weights, bias = op.input(0), op.input(1), op.optional(2)
    result = linear.fully_connected(x, weights, bias, op.output, op.activation, Rounding.REAL)
    return result.reshape(*x.shape[:-1], result.shape[-1]) if op.options.keep_num_dims else result


_POOLS = {
    "AVERAGE_POOL_2D": pooling.average_pool,
    "MAX_POOL_2D": pooling.max_pool,
    "L2_POOL_2D": pooling.l2_pool,
}


@builtin("AVERAGE_POOL_2D", "MAX_POOL_2D", options="Pool2D", types=QUANTIZED)
@builtin("L2_POOL_2D", options="Pool2D", types=FLOAT)
def pool(op: Operation) -> Tensor:
    # The integers are pooled as they are, and the activation reads them as the output's.
    x, options = op.input(0).quantized_as(op.output.quantization), op.options
    size, stride = (
        (options.filter_height, options.filter_width),
        (options.stride_h, options.stride_w),
    )
    window = windows.window(x, size, stride, same=options.padding == SAME)
    return _POOLS[op.name](x, size, window, op.activation)
