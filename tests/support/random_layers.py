"""Seeded chains of quantized layers, with channel counts on both sides of any vector's length."""

import numpy as np

from ranvier import ops
from ranvier.graph.types import i8, i32, integer_range, u8
from tests.support.tracing import graph_of, typed

_CHANNELS = (1, 2, 3, 5, 8, 16, 24, 31, 32, 33, 64, 72, 96, 128, 130, 200)


def random_layers(seed, count=2):
    """A graph and its inputs."""
    dice = _Dice(seed)
    dtype = dice.pick(u8, i8)
    shape = dice.pick(1, 1, 2), dice.pick(1, 3, 6, 9), dice.pick(1, 4, 7, 12), dice.pick(*_CHANNELS)

    def chain(x):
        for _ in range(count):
            x = dice.pick(_convolution, _convolution, _depthwise, _depthwise, _dense, _pool, _join)(
                dice, x
            )
        return x

    return graph_of(chain, typed(*shape, dtype=dtype)), [dice.integers(shape, dtype)]


class _Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def integers(self, shape, dtype):
        return self.rng.integers(*integer_range(dtype), shape, dtype, endpoint=True)

    def window(self, x, *, dilated=True):
        size = self.pick((1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (5, 5), (4, 1))
        dilation = self.pick((1, 1), (1, 1), (2, 1), (1, 2)) if dilated else (1, 1)
        padding = []
        for extent, taps, gap in zip(x.shape[1:3], size, dilation, strict=True):
            reach = (taps - 1) * gap + 1
            total = max(self.pick(0, reach - 1), reach - extent)
            padding.append((total // 2, total - total // 2))
        return size, ops.Window(self.pick((1, 1), (1, 1), (2, 2), (1, 3)), dilation, tuple(padding))


def _product(dice, x, kind, shape, depth, **window):
    dtype = dice.pick(i8, x.dtype)
    zero_points = {
        "input_zero_point": int(dice.integers((), x.dtype)),
        "weight_zero_point": dice.pick(128, 97) if dtype == u8 else 0,
    }
    sums = x.apply(kind(**window, **zero_points), x.like(dice.integers(shape, dtype), dtype))
    channels = sums.shape[-1]
    sums = sums + dice.rng.integers(-5000, 5000, channels).astype(i32)
    scales = dice.pick(channels, 1)
    multiplier = dice.rng.integers(1 << 30, 1 << 31, scales)
    shift = 37 + depth.bit_length() // 2 + dice.rng.integers(dice.pick(-1, -1, -9), 2, scales)
    rounding, operands = dice.pick(*ops.Rounding), [x.like(multiplier, i32), x.like(shift, i32)]
    if rounding is ops.Rounding.REAL:
        operands[0] = x.like(np.ldexp(multiplier.astype(float), -shift), np.dtype(float))
    least, most = integer_range(x.dtype)
    zero_point = dice.pick(least, least + 120)
    bounds = dice.pick(None, (zero_point, most - 9))
    return sums.apply(ops.Requantize(rounding, x.dtype, zero_point, bounds), *operands)


def _convolution(dice, x):
    (height, width), window = dice.window(x)
    shape = dice.pick(*_CHANNELS), height, width, x.shape[3]
    return _product(dice, x, ops.Conv2d, shape, height * width * x.shape[3], window=window)


def _depthwise(dice, x):
    (height, width), window = dice.window(x)
    shape = height, width, x.shape[3], dice.pick(1, 1, 1, 2)
    return _product(dice, x, ops.DepthwiseConv2d, shape, height * width, window=window)


def _dense(dice, x):
    return _product(dice, x, ops.MatMul, (x.shape[3], dice.pick(*_CHANNELS)), x.shape[3])


def _pool(dice, x):
    size, window = dice.window(x, dilated=False)
    if dice.pick(True, False):
        return x.apply(ops.Pool2d("max", size, window))
    return (x.cast(i32).apply(ops.Pool2d("add", size, window)) / (size[0] * size[1])).cast(x.dtype)


def _join(dice, x):
    return x.concat([x.binary("max", 9)], dice.pick(1, 2, 3, 3))
