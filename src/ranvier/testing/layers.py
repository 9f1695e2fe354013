"""Seeded graphs that put each kernel family through awkward sizes: 1, primes, one past a vector.

graph, sizes, inputs = CASES["convolution"](seed)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranvier import ops
from ranvier.graph import dims
from ranvier.graph.builder import Builder
from ranvier.graph.ir import Graph
from ranvier.graph.op import Op
from ranvier.graph.types import (
    Array,
    DType,
    TensorType,
    f32,
    i8,
    i16,
    i32,
    integer_range,
    is_float,
    u8,
)
from ranvier.ops.attending import attend
from ranvier.ops.attention import Operands
from ranvier.ops.tensor import Tensor

CHANNELS = 1, 2, 3, 5, 8, 9, 16, 17, 24, 31, 33, 48, 65
EXTENTS = 1, 2, 3, 5, 7, 9, 13, 17
SAME = ops.Window(padding=((1, 1), (1, 1)))


class Case(NamedTuple):
    graph: Graph
    sizes: dict[str, int]
    inputs: list[Array]


class Maker:
    def __init__(self, seed: int) -> None:
        self.random, self.builder = np.random.default_rng(seed), Builder()
        self.sizes: dict[str, int] = {}
        self.inputs: list[Array] = []
        self.symbolic = seed % 3 == 2

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def array(self, dtype: DType, *shape: Any) -> Array:
        if is_float(dtype):
            return self.random.normal(size=shape).astype(dtype)
        low, high = (0, 1) if dtype.kind == "b" else integer_range(dtype)
        return self.random.integers(low, high, shape, endpoint=True).astype(dtype)

    def input(self, dtype: DType, *shape: Any, free: Sequence[int] = ()) -> Tensor:
        """The axes in `free` are symbols in every third case."""
        declared = list(shape)
        for axis in free if self.symbolic else ():
            declared[axis] = dims.symbol(name := f"n{len(self.sizes)}")
            self.sizes[name] = shape[axis]
        self.inputs.append(self.array(dtype, *shape))
        return Tensor(self.builder, self.builder.input(TensorType(dtype, tuple(declared))))

    def weights(self, x: Tensor, *shape: Any) -> tuple[Tensor, int]:
        """Weights that suit the input, and their zero point. A few arrive at run time."""
        dtype = i8 if x.dtype == i16 else x.dtype
        zero_point = int(self.random.integers(100, 156)) if dtype == u8 else 0
        if self.pick(*range(6)) == 0:
            return self.input(dtype, *shape), zero_point
        data = self.array(dtype, *shape)
        # Small weights let a target use byte products that could otherwise saturate.
        return x.like(data // self.pick(1, 2) if dtype == i8 else data, dtype), zero_point

    def product(self, kind: Callable[..., Op], x: Tensor, shape: Any, **attributes: Any) -> Tensor:
        weights, zero_point = self.weights(x, *shape)
        own = int(self.array(x.dtype)) if x.dtype.itemsize == 1 else 0
        op = kind(
            input_zero_point=own, weight_zero_point=zero_point, wide=x.dtype == i16, **attributes
        )
        sums = x.apply(op, weights)
        return self.finish_layer(sums, x.dtype, weights.type.size // sums.shape[-1])

    def finish_layer(self, sums: Tensor, dtype: DType, depth: Any) -> Tensor:
        channels: Any = sums.shape[-1]
        if is_float(dtype):
            return ((sums + self.array(f32, channels)) * float(depth**-0.5)).clamp(
                self.pick(0, -np.inf), 6
            )
        if self.pick(*range(8)) == 0:
            return sums
        spread = 6000 * depth**0.5 * (256 if dtype == i16 else 1)
        count = self.pick(1, channels)
        scales = self.random.uniform(20, 200, count) * (256 if dtype == i16 else 1) / spread
        fraction, exponent = np.frexp(scales)
        bits = 15 if dtype == i16 else 31
        rounding = ops.Rounding.SINGLE if dtype == i16 else self.pick(*ops.Rounding)
        multiplier = scales if rounding is ops.Rounding.REAL else (fraction * 2**bits).astype(i32)
        zero_point, (low, high) = int(self.array(dtype)) // 2, integer_range(dtype)
        op = ops.Requantize(rounding, dtype, zero_point, (self.pick(low, zero_point), high))
        biased: Tensor = sums + self.random.integers(-spread, spread, channels)
        return biased.apply(
            op, sums.like(multiplier, multiplier.dtype), sums.like(bits - exponent, i32)
        )

    def window(self, size: Sequence[int]) -> tuple[ops.Window, list[int]]:
        """A window, and the extents of an image that it fits."""
        stride = self.pick((1, 1), (1, 1), (2, 2), (1, 3))
        dilation = self.pick((1, 1), (1, 1), (1, 1), (2, 2))
        padding: Any = tuple((self.pick(0, n // 2), self.pick(0, n // 2)) for n in size)
        least = [(n - 1) * d + 1 - sum(p) for n, d, p in zip(size, dilation, padding, strict=True)]
        return ops.Window(stride, dilation, padding), [
            max(n, 1) - 1 + self.pick(*EXTENTS) for n in least
        ]

    def image(self, extents: Sequence[int], channels: int, dtype: DType | None = None) -> Tensor:
        dtype = dtype or self.pick(f32, f32, i8, i8, u8, i16)
        return self.input(dtype, self.pick(1, 1, 2), *extents, channels, free=(0, 1, 2))

    def case(self, *outputs: Tensor) -> Case:
        return Case(self.builder.finish([y.value for y in outputs]), self.sizes, self.inputs)


def convolution(seed: int) -> Case:
    make = Maker(seed)
    size = make.pick((1, 1), (3, 3), (3, 3), (1, 7), (2, 3))
    window, extents = make.window(size)
    groups, depth, outputs = make.pick(1, 1, 1, 1, 3), make.pick(*CHANNELS), make.pick(*CHANNELS)
    x = make.image(extents, groups * depth)
    return make.case(
        make.product(ops.Conv2d, x, (groups * outputs, *size, depth), window=window, groups=groups)
    )


def winograd(seed: int) -> Case:
    make = Maker(seed)
    depth, outputs = make.pick(16, 17, 40), make.pick(16, 23, 33)
    x = make.image((make.pick(8, 11), make.pick(10, 13)), depth, (f32, i8, f32, u8)[seed % 4])
    return make.case(make.product(ops.Conv2d, x, (outputs, 3, 3, depth), window=SAME))


def activation(seed: int) -> Case:
    """A layer whose epilogue has a long function, and an operand that differs from row to row."""
    make = Maker(seed)
    depth, outputs = make.pick(3, 16, 24), make.pick(*CHANNELS)
    x = make.image((make.pick(1, 8, 9), make.pick(5, 9, 12)), depth, make.pick(f32, i8, u8))
    kind, shape, attributes = make.pick(
        (ops.Conv2d, (outputs, 3, 3, depth), {"window": SAME}),
        (ops.Conv2d, (outputs, 1, 1, depth), {}),
        (ops.DepthwiseConv2d, (3, 3, depth, 1), {"window": SAME}),
    )
    y = make.product(kind, x, shape, **attributes).cast(x.dtype)
    if x.dtype == f32:
        y = y.unary(make.pick("sigmoid", "tanh"))
    else:
        y = y.apply(ops.Table(), make.array(x.dtype, 256))
    return make.case(y + x.slice(3, 0, 1))


def depthwise(seed: int) -> Case:
    make = Maker(seed)
    size, channels = (
        make.pick((3, 3), (3, 3), (5, 5), (1, 11), (2, 1), (1, 1)),
        make.pick(*CHANNELS),
    )
    window, extents = make.window(size)
    shape = *size, channels, make.pick(1, 1, 1, 2)
    return make.case(
        make.product(ops.DepthwiseConv2d, make.image(extents, channels), shape, window=window)
    )


def pool(seed: int) -> Case:
    make = Maker(seed)
    size = make.pick((2, 2), (3, 3), (1, 13), (4, 5))
    window, extents = make.window(size)
    combine = make.pick("max", "add")
    x = make.image(extents, make.pick(*CHANNELS), make.pick(f32, i32) if combine == "add" else None)
    return make.case(x.apply(ops.Pool2d(combine, size, window)))


def matrix_product(seed: int) -> Case:
    make = Maker(seed)
    depth, columns, batch = (
        make.pick(*CHANNELS, 129),
        make.pick(*CHANNELS, 131),
        make.pick((), (3,)),
    )
    x = make.input(make.pick(f32, i8, u8, i16), *batch, make.pick(*EXTENTS), depth, free=(-2,))
    if make.pick(0, 0, 1):
        other = make.input(x.dtype, *batch, make.pick(*CHANNELS), depth, free=(-2,))
        return make.case(x.apply(ops.MatMul(), other.move_axis(-1, -2)))
    return make.case(make.product(ops.MatMul, x, (depth, columns)))


def block_product(seed: int) -> Case:
    make = Maker(seed)
    bits, block = make.pick(2, 4, 4, 8), make.pick(4, 16, 32, 32, 32, 48, 128)
    depth, columns = make.pick(1, 2, 3) * block - make.pick(0, 0, 3), make.pick(*CHANNELS, 96)
    rows, dtype = make.pick(*EXTENTS, 64, 70), make.pick(f32, f32, f32, f32, i8, i16)
    x = make.input(dtype, *make.pick((), (2,)), rows, depth, free=(-2,))
    grid = columns, -(-depth // block)
    shape = *grid, block * bits // 8
    is_given = make.pick(*range(10)) == 0
    codes = make.input(u8, *shape) if is_given else x.like(make.array(u8, *shape), u8)
    scales = make.array(f32, *grid) / 2**bits
    # Scales that fit 16 bits are stored in them.
    upper_halves = (scales.view(i32) & ~0xFFFF).view(f32)
    tables = [x.like(make.pick(scales, upper_halves, scales.astype(np.float16)), f32)]
    if (kind := make.pick(None, None, u8, u8, f32)) is not None:
        tables.append(x.like(make.random.uniform(0, 2**bits, grid), kind))
    op = ops.BlockMatMul(bits, block, narrows=dtype == f32 and make.pick(True, True, False))
    y = x.apply(op, codes, *tables)
    return make.case(make.pick(y, y + make.array(f32, columns), y * (y / 64).unary("sigmoid")))


def bottleneck(seed: int) -> Case:
    """Layers large enough to run as a pipeline, with a residual sum."""
    make = Maker(seed)
    stride, size, wide = make.pick(1, 1, 2), make.pick(3, 3, 5), make.pick(72, 88)
    x = make.input(make.pick(f32, i8, u8), 1, make.pick(29, 37), make.pick(23, 28), 8, free=(1, 2))
    window = ops.Window((stride, stride), padding=((size // 2, size // 2),) * 2)
    y = x
    for kind, shape, attributes in (
        (ops.Conv2d, (wide, 1, 1, 8), {}),
        (ops.DepthwiseConv2d, (size, size, wide, 1), {"window": window}),
        (ops.Conv2d, (8, 1, 1, wide), {}),
    ):
        y = make.product(kind, y, shape, **attributes).cast(x.dtype)
    return make.case(y + x if stride == 1 else y)


def attention(seed: int) -> Case:
    """Scores large enough that the heads are taken one by one."""
    make = Maker(seed)
    batch, heads, length, size = (
        make.pick(1, 2),
        make.pick(5, 7),
        make.pick(71, 80),
        make.pick(8, 20),
    )
    x = make.input(f32, batch, length, heads * size, free=(0, 1))
    split = (*x.shape[:2], heads, size)
    q, k, v = (
        (x * make.array(f32, heads * size)).reshape(*split).transpose(0, 2, 1, 3) for _ in range(3)
    )
    mask = x.slice(2, 0, 1).reshape(x.shape[0], 1, 1, x.shape[1])
    scores = q.apply(ops.MatMul(), k.move_axis(2, 3)) * size**-0.5 + mask
    return make.case(scores.apply(ops.Softmax()).apply(ops.MatMul(), v).transpose(0, 2, 1, 3))


def fused_attention(seed: int) -> Case:
    """Heads that are read in place from one projection, with a window and a bias."""
    make = Maker(seed)
    length, shared, group = make.pick(2, 41, 100), make.pick(1, 2), make.pick(1, 3)
    size, heads = make.pick(8, 22, 64), shared * group
    x = make.input(f32, make.pick(1, 2), length, heads + 2 * shared, size, free=(0, 1))
    parts = (0, heads), (heads, shared), (heads + shared, shared)
    given = Operands(*(x.slice(2, *part).move_axis(2, 1) for part in parts))
    places = x.iota(x.shape[1]).unsqueeze(1)
    bias = make.pick(None, (places - x.iota(x.shape[1])).cast(f32) * -0.1)
    given = given._replace(first=make.pick(None, places - 20), end=places + 1, bias=bias)
    return make.case(attend(ops.Attention(size**-0.5, outside=make.pick(None, -np.inf)), given))


def quantized_sum(seed: int) -> Case:
    """Every pair of bytes, through the arithmetic of TFLite's ADD."""
    make = Maker(seed)
    dtype, scales = make.pick(i8, u8), make.random.uniform(0.01, 0.1, 3)
    x, y = make.input(dtype, 256, 1), make.input(dtype, 256)
    make.inputs = [np.arange(256).astype(dtype).reshape(array.shape) for array in make.inputs]

    def scaled(value: Tensor, scale: float, *attributes: Any) -> Tensor:
        fraction, exponent = np.frexp(scale)
        return value.apply(
            ops.Requantize(ops.Rounding.DOUBLE, *attributes), int(fraction * 2**31), 31 - exponent
        )

    common = 2 * scales[:2].max()
    a, b = (
        scaled((v.cast(i32) - int(make.array(dtype))) << 20, s / common, i32)
        for v, s in zip((x, y), scales, strict=False)
    )
    return make.case(scaled(a + b, common / scales[2] / 2**20, dtype, int(make.array(dtype))))


def reduction(seed: int) -> Case:
    make = Maker(seed)
    shape = make.pick(*EXTENTS), make.pick(*CHANNELS), make.pick(*CHANNELS)
    x, axis = make.input(make.pick(f32, i8, i32), *shape, free=(0, 2)), make.pick(0, 1, 2)
    return make.case(
        x.reduce(make.pick("add", "max", "min"), make.pick([axis], [0, 2], [1, 2])),
        x.apply(ops.ArgReduce(make.pick("max", "min"), axis)),
        x.apply(ops.Accumulate("add", axis)),
        *x.apply_many(ops.TopK(min(shape[2], make.pick(1, 4, 30)))),
    )


def rows(seed: int) -> Case:
    make = Maker(seed)
    x = make.input(f32, make.pick(*EXTENTS), make.pick(*CHANNELS, 257), free=(0, 1))
    return make.case((x * 5).apply(ops.Softmax()), x.apply(ops.Normalize(1e-3)) * 2 + 1)


def float_edges(seed: int) -> Case:
    """NaN and infinity under small windows, a sum longer than a block, and huge angles."""
    make = Maker(seed)
    depth, outputs = ((1, 1), (16, 16), (3, 2))[seed % 3]
    image = make.input(f32, 1, 8, 31, depth)
    make.inputs[0].flat[make.random.integers(8 * 31 * depth, size=3)] = np.nan, np.inf, -np.inf
    x = make.input(f32, make.pick(1, 3, 11), 4200, free=(0,))
    return make.case(
        image.apply(ops.Conv2d(SAME), make.array(f32, outputs, 3, 3, depth)),
        x.apply(ops.MatMul(), make.array(f32, 4200, 19)),
        x.reduce("add", [1]),
        (x.slice(1, 0, 20) * make.pick(1e10, 1e30)).unary(make.pick("sin", "cos")),
    )


def table(seed: int) -> Case:
    make = Maker(seed)
    x = make.input(make.pick(i8, u8, u8, i16), make.pick(*EXTENTS), make.pick(*CHANNELS), free=(0,))
    dtype = make.pick(i8, u8, i8, f32)
    return make.case(x.apply(ops.Table(), x.like(make.array(dtype, 256**x.dtype.itemsize), dtype)))


def movement(seed: int) -> Case:
    make = Maker(seed)
    shape = make.pick(*EXTENTS) + 1, make.pick(*CHANNELS), make.pick(*CHANNELS)
    x = make.input(make.pick(f32, i8, i16), *shape, free=(1,))
    indices = make.random.integers(0, shape[2], make.pick(*CHANNELS))
    return make.case(
        x.transpose(*make.random.permutation(3)),
        x.concat([x.flip(2), x + x], make.pick(0, 1, 2)),
        x.pad([(1, 0), (0, 2), (3, 1)], 7, make.pick("constant", "reflect", "edge", "wrap")),
        x.gather(indices, 2),
        x.transpose(0, 2, 1) * make.array(x.dtype, shape[0], 1, 1),
        x * make.array(x.dtype, shape[2]),
        x.slice(2, 0, (shape[2] + 1) // 2, 2),
    )


CASES = {
    make.__name__: make
    for make in (
        convolution,
        winograd,
        activation,
        depthwise,
        pool,
        matrix_product,
        block_product,
        bottleneck,
        attention,
        fused_attention,
        quantized_sum,
        reduction,
        rows,
        float_edges,
        table,
        movement,
    )
}
