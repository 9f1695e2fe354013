"""3×3 convolutions as `Winograd`, with their weights transformed."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.families.winograd_transforms import (
    LARGE,
    LARGE_WHOLE,
    SMALL,
    Transforms,
    transforms_for,
)
from ranvier.backends.llvm.lowering.arithmetics import (
    Arithmetic,
    Floats,
    Integers,
    constant_channels,
)
from ranvier.backends.llvm.lowering.layers import ProductLayer, in_order
from ranvier.backends.llvm.lowering.normed import NormedFloats, in_floats, row_cycles
from ranvier.backends.llvm.lowering.tiles import Size, choose_tile
from ranvier.backends.llvm.machine_ops import Gemm, Winograd
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.facts import Facts
from ranvier.graph.ir import Node
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, TensorType, f32, is_float
from ranvier.ops.linear import Padding
from ranvier.ops.movement import concrete
from ranvier.ops.tensor import Tensor

_LEAST_CHANNELS = 16
# Transformed weights take more room, which a smaller gain is not worth.
_LEAST_GAIN = 1.15
_LEAST_PIXELS = 7 * 7
# The cycles that it takes to transform one vector of a point, either way.
_PER_POINT = {SMALL.side: 2.0, LARGE.side: 3.0}
_MEMORY_BYTES_PER_CYCLE = 6
# An image of open size is taken to have so many patches that their edges and weights cost nothing.
_MANY_PIXELS = 1 << 10
# Weights that stream past this many tiles arrive in time.
_LEAST_STREAMING_TILES = 5
_FILTERS_AT_ONCE = 1 << 13


@dataclass(frozen=True)
class TransformFilters(Op):
    """(outputs, 3, 3, inputs) as (points, inputs, outputs). Integers are not divided."""

    side: int
    dtype: DType
    zero_point: int

    def infer(self, facts: Facts, weights: TensorType) -> TensorType:
        outputs, _, _, inputs = weights.shape
        return TensorType(
            self.dtype, (transforms_for(self.side, self.dtype).points, inputs, outputs)
        )

    def reference(self, weights: Array) -> Array:
        transforms, (outputs, _, _, inputs) = transforms_for(self.side, self.dtype), weights.shape
        taps = transforms.taps / (transforms.divisor if is_float(self.dtype) else 1)
        both_ways, step = np.kron(taps, taps), max(_FILTERS_AT_ONCE // outputs, 1)
        points = np.empty((transforms.points, inputs, outputs), self.dtype)
        for first in range(0, inputs, step):
            some = weights[..., first : first + step].transpose(1, 2, 3, 0)
            by_tap = some.astype(float, order="C").reshape(9, -1) - self.zero_point
            points[:, first : first + step] = (both_ways @ by_tap).reshape(len(points), -1, outputs)
        return points


@dataclass(frozen=True)
class WinogradConvolution(ProductLayer):
    op: ops.Conv2d
    transforms: Transforms

    @classmethod
    def offer(cls, arithmetic: Arithmetic) -> WinogradConvolution | None:
        conv, target = arithmetic.nodes[0], arithmetic.target
        op = conv.op
        # A processor without float vectors is a DSP, whose direct products are the faster.
        if not isinstance(op, ops.Conv2d) or not target.has_vectors_of([f32]):
            return None
        if not constant_channels(conv) or not target.tuning.expands_weights:
            return None
        outputs, height, width, depth = concrete(conv.inputs[1].shape)
        is_plain = (height, width) == (3, 3) and op.window.stride == op.window.dilation == (1, 1)
        has_channels = min(outputs, depth) >= max(_LEAST_CHANNELS, target.lanes(f32))
        if not (is_plain and has_channels):
            return None
        if isinstance(arithmetic, Integers):
            return cls._for_integers(arithmetic, op)
        if not isinstance(arithmetic, Floats) or not arithmetic.has_room(*SMALL.gains):
            return None
        ways = [cls(in_floats(arithmetic), op, transforms) for transforms in (SMALL, LARGE)]
        if isinstance(arithmetic, NormedFloats) and arithmetic.pays(depth, outputs):
            ways.append(cls(arithmetic, op, SMALL))
        best = min(ways, key=cls._cycles)
        direct = math.prod(_extents(conv)) * row_cycles(arithmetic, 9 * depth, outputs)
        return best if direct >= _LEAST_GAIN * best._cycles() else None

    @classmethod
    def _for_integers(cls, direct: Integers, op: ops.Conv2d) -> WinogradConvolution | None:
        """The large patch saves more than it costs to multiply 16 bits in place of bytes."""
        conv, wide = direct.nodes[0], direct.in_16_bits()
        if (dims.product(conv.output.shape[1:3]) < _LEAST_PIXELS) is True or wide is None:
            return None
        ways = (cls(wide, op, way) for way in (SMALL, LARGE_WHOLE) if wide.has_room(*way.gains))
        best = min(ways, key=cls._cycles, default=None)
        if best is None or direct.dot == wide.dot:
            return best
        outputs, _, _, depth = concrete(conv.inputs[1].shape)
        cycles = math.prod(_extents(conv)) * _row_cycles(direct, 9 * depth, outputs)
        return best if cycles >= _LEAST_GAIN * best._cycles() else None

    @property
    def padding(self) -> Padding:
        (top, bottom), (left, right) = self.op.window.padding
        (_, height, width, _), side = self.nodes[0].output.shape, self.transforms.side
        return (top, bottom + -height % side), (left, right + -width % side)

    def lower(self, x: Tensor, *weights: Tensor) -> Tensor:
        arithmetic, (_, height, width, _) = self.arithmetic, self.nodes[0].output.shape
        dot, side, (filters,) = arithmetic.dot, self.transforms.side, weights
        points = filters.apply(TransformFilters(side, dot.weights, self.op.weight_zero_point))
        (channels,), lanes = concrete(points.shape[2:]), arithmetic.target.lanes(dot.sums)
        # To the pairing of columns, all of them are one panel.
        order = arithmetic.column_order(channels, -(-channels // lanes))
        patches = dims.ceil_divide(height, side) * dims.ceil_divide(width, side)
        product, packed = self._product(in_order(points, order), patches)
        block = self._block(product, points, patches)
        op = Winograd(product, side, block, (height, width, channels), arithmetic.rescale)
        given = arithmetic.parameters
        parameters = np.zeros((1, channels), dot.sums) if given is None else given
        ordered = in_order(x.like(parameters, parameters.dtype), order)
        return x.apply(op, packed, ordered, *(weights if is_float(dot.sums) else ()))

    def _cycles(self) -> float:
        """The weights are read from memory once, while the products go on."""
        arithmetic, transforms, conv = self.arithmetic, self.transforms, self.nodes[0]
        outputs, _, _, depth = concrete(conv.inputs[1].shape)
        rows = transforms.points * math.prod(-(-n // transforms.side) for n in _extents(conv))
        vectors = (depth + outputs) / arithmetic.target.lanes(f32)
        weight_bytes = transforms.points * depth * outputs * self._weight_size
        waiting = weight_bytes / _MEMORY_BYTES_PER_CYCLE
        products = max(rows * _row_cycles(arithmetic, depth, outputs), waiting)
        return products + rows * vectors * _PER_POINT[transforms.side]

    @property
    def _weight_size(self) -> int:
        arithmetic = self.arithmetic
        dot = arithmetic.method.dot if isinstance(arithmetic, NormedFloats) else arithmetic.dot
        return dot.weights.itemsize

    def _product(self, points: Tensor, patches: Dim) -> tuple[Gemm, Tensor]:
        if isinstance(self.arithmetic, NormedFloats):
            return self.arithmetic.product(points, patches, 1)
        target, dot, (_, depth, columns) = self.arithmetic.target, self.arithmetic.dot, points.shape
        size = Size(patches, patches, columns, dims.ceil_divide(depth, dot.group))
        rows, vectors = choose_tile(target, dot, size, paired=False)
        product = Gemm(dot, columns, 1, rows, vectors, cache_bytes=target.tuning.cache_bytes)
        return product, dot.packed(points.unsqueeze(1), vectors * target.lanes(dot.sums))

    def _block(self, product: Gemm, points: Tensor, patches: Dim) -> int:
        """The most patches at a time: few if the weights stay in cache, or else all that fit."""
        (count, depth, columns), dot = concrete(points.shape), product.dot
        tiles = 2
        if count * depth * columns * self._weight_size > product.cache_bytes // 2:
            patch_bytes = count * (depth * dot.inputs.itemsize + columns * dot.sums.itemsize)
            tiles = max(product.cache_bytes // (patch_bytes * product.rows), _LEAST_STREAMING_TILES)
        needed = dims.range_of(dims.ceil_divide(patches, product.rows))[1]
        return product.rows * max(min(tiles, needed), 1)


def _row_cycles(arithmetic: Arithmetic, depth: int, columns: int) -> float:
    if not isinstance(arithmetic, Integers):
        return row_cycles(arithmetic, depth, columns)
    dot = arithmetic.dot
    vectors = -(-columns // arithmetic.target.lanes(dot.sums))
    return depth / dot.group * vectors / 2 * (1 + dot.temporaries / 3)


def _extents(conv: Node[Op]) -> list[int]:
    return [n if isinstance(n, int) else _MANY_PIXELS for n in conv.output.shape[1:3]]
