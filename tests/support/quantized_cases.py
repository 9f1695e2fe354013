"""Seeded graphs for the shortcuts of integer layers, in the style of `ranvier.testing.layers`."""

import numpy as np

from ranvier import ops
from ranvier.graph.types import f32, i8, i16, i32, i64, u8
from ranvier.testing.layers import CHANNELS, EXTENTS, SAME, Maker


def _layer(make, dtype, kinds=("conv", "conv", "matrix")):
    """An input, an operator's class, its attributes, and the shape of its weights."""
    depth, outputs, kind = make.pick(*CHANNELS, 131), make.pick(*CHANNELS), make.pick(*kinds)
    if kind == "matrix":
        x = make.input(dtype, make.pick(*EXTENTS), depth, free=(0,))
        return x, ops.MatMul, {}, (depth, outputs)
    size = make.pick((1, 1), (3, 3), (3, 3), (2, 5))
    window, extents = make.window(size)
    x = make.input(dtype, make.pick(1, 1, 2), *extents, depth, free=(1, 2))
    if kind == "depthwise":
        return x, ops.DepthwiseConv2d, {"window": window}, (*size, depth, 1)
    return x, ops.Conv2d, {"window": window}, (outputs, *size, depth)


def lifted_weights(seed):
    """Unsigned weights of the full range, with any zero point."""
    make = Maker(seed)
    x, kind, attributes, shape = _layer(make, u8)
    own, theirs = make.pick(0, 255, 77), make.pick(0, 255, 127, 129, 151)
    op = kind(input_zero_point=own, weight_zero_point=theirs, **attributes)
    sums = x.apply(op, make.array(u8, *shape))
    return make.case(make.finish_layer(sums, u8, np.prod(shape) // sums.shape[-1]))


def layer_with_ratio(seed):
    """ONNX's requantization. Some ratios are powers of two, which make ties."""
    make = Maker(seed)
    dtype = make.pick(i8, u8)
    x, kind, attributes, shape = _layer(make, dtype, ("conv", "depthwise", "matrix"))
    op = kind(input_zero_point=int(make.array(dtype)), **attributes)
    sums = x.apply(op, x.like(make.array(i8, *shape), i8))
    channels = sums.shape[-1]
    spread = 6000 * (np.prod(shape) / channels) ** 0.5
    bias = make.random.integers(-spread, spread, channels)
    if seed % 2:
        # A dead channel, whose sum does not fit 32 bits.
        bias[0], sums = make.pick(2**31 - 1, -(2**31)), sums.cast(i64)
    sums = make.pick(sums + bias, (sums + bias).clamp(0))
    ratio = make.random.uniform(20, 200, channels) / spread
    ratio[::2] = 2 ** np.round(np.log2(ratio[::2]))
    steps = (sums.cast(f32) * ratio.astype(f32)).unary("round_even")
    return make.case((steps + int(make.array(dtype))).cast(dtype))


def byte_depthwise(seed):
    """Followed by a layer that takes bytes, one that takes 16 bits, or a table."""
    make = Maker(seed)
    channels, width = make.pick(16, 24, 32, 65, 96, 144), make.pick(3, 3, 3, 2, 1)
    window, extents = make.window((3, width))
    x = make.input(i8, 1, extents[0], extents[1] + make.pick(0, 14), channels, free=(1, 2))
    y = make.product(ops.DepthwiseConv2d, x, (3, width, channels, 1), window=window)
    if y.dtype != i8 or seed % 4 == 0:
        return make.case(y)
    if seed % 4 == 1:
        return make.case(y.apply(ops.Table(), make.array(i8, 256)))
    kind, shape = make.pick((ops.Conv2d, (8, 1, 1)), (ops.DepthwiseConv2d, (1, 1)))
    return make.case(make.product(kind, y, (*shape, channels, 1)[:4]))


def run_time_zero_point(seed):
    make = Maker(seed)
    x, kind, attributes, shape = _layer(make, make.pick(i8, u8))
    zero = make.input(x.dtype, x.shape[0] if seed % 3 == 0 else 1, *[1] * (x.rank - 1))
    dtype, zero_point = make.pick((i8, 0), (i8, 0), (u8, 131))
    op = kind(weight_zero_point=zero_point, **attributes)
    weights = x.like(make.array(dtype, *shape), dtype)
    return make.case((x.cast(i16) - zero.cast(i16)).apply(op, weights))


def run_time_weights(seed):
    make = Maker(seed)
    batch, (rows, depth, columns) = make.pick((), (3,)), make.random.integers(16, 70, 3).tolist()
    a = make.input(make.pick(i8, u8), *batch, rows, depth, free=(-2,))
    b = make.input(make.pick(i8, u8), *make.pick((), batch), depth, columns, free=(-1,))
    own, theirs = (make.pick(0, int(make.array(x.dtype))) for x in (a, b))
    return make.case(a.apply(ops.MatMul(input_zero_point=own, weight_zero_point=theirs), b))


def large_patches(seed):
    """A 3×3 layer that is wide enough for Winograd's large patch to beat even bytes."""
    make = Maker(seed)
    depth, outputs = make.pick(64, 65, 80), make.pick(64, 70, 80)
    x = make.input(make.pick(i8, u8), 1, make.pick(16, 19), make.pick(15, 20), depth, free=(1, 2))
    return make.case(make.product(ops.Conv2d, x, (outputs, 3, 3, depth), window=SAME))


def tall_layer(seed):
    """Weights of nine bits, in several blocks, for few rows or for several strips of them."""
    make = Maker(seed)
    depth, outputs = make.pick(64, 132, 1500), make.pick(70, 200, 257)
    zeros = {"input_zero_point": make.pick(0, 255, 9), "weight_zero_point": make.pick(0, 255, 140)}
    if seed % 3:
        rows = make.pick(5, 7, 131, 193, 400)
        x = make.input(u8, rows, depth, free=(0,))
        sums = x.apply(ops.MatMul(**zeros), make.array(u8, depth, outputs))
    else:
        x = make.input(u8, 1, make.pick(4, 31), make.pick(9, 23), depth // 8 * 4, free=(1, 2))
        sums = x.apply(ops.Conv2d(**zeros), make.array(u8, outputs, 2, 2, x.shape[3]))
    return make.case(make.finish_layer(sums, u8, 2 * depth))


def float_sum(seed):
    """Every pair of bytes, through ONNX's DequantizeLinear, Add and QuantizeLinear."""
    make = Maker(seed)
    dtype, scales = make.pick(i8, u8), make.random.uniform(0.01, 0.1, 3).astype(f32)
    x, y = make.input(dtype, 256, 1), make.input(dtype, 256)
    make.inputs = [np.arange(256).astype(dtype).reshape(array.shape) for array in make.inputs]
    a, b = (
        (v.cast(i32) - int(make.array(dtype))).cast(f32) * float(scale)
        for v, scale in zip((x, y), scales, strict=False)
    )
    total = make.pick(a + b, a - b).clamp(make.pick(0, -np.inf)) / float(scales[2])
    return make.case((total.unary("round_even") + int(make.array(dtype)) // 2).cast(dtype))


CASES = {
    make.__name__: make
    for make in (
        lifted_weights,
        byte_depthwise,
        layer_with_ratio,
        run_time_zero_point,
        run_time_weights,
        large_patches,
        tall_layer,
        float_sum,
    )
}
