"""Float 3×3 convolutions by Winograd's F(2×2, 3×3): 16 products for four pixels, not 36.

A block of 4×4 patches is transformed, multiplied as 16 matrix products by the ordinary kernel,
and transformed back, all while it is in cache. The transforms only add, so little accuracy goes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ranvier.codegen.values import Ptr, Vec
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import Array, f32
from ranvier.kernels.call import Call
from ranvier.kernels.expression import Access, AnchorResult, Expression
from ranvier.kernels.families.gemm import GemmKernel
from ranvier.kernels.family import Family
from ranvier.kernels.loops import sweep, unflatten
from ranvier.kernels.machine_ops import Winograd

POINTS = 16
# Keeps the rows of a block from falling in the same sets of the cache.
_STAGGER = 16
_WEIGHTS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])

Line = Sequence[Vec]


def transform_weights(weights: Array) -> Array:
    """(outputs, 3, 3, inputs) as (points, inputs, outputs)."""
    points = np.einsum("ay,bx,oyxi->abio", _WEIGHTS, _WEIGHTS, weights, optimize=True)
    return np.asarray(points.reshape(POINTS, *points.shape[2:]), f32)


def _transform_input(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _transform_output(m: Line) -> Line:
    return m[0] + m[1] + m[2], m[1] - m[2] - m[3]


def _both_ways(transform: Callable[[Line], Line], load: Callable[[int, int], Vec]) -> list[Line]:
    columns = [transform([load(y, x) for y in range(4)]) for x in range(4)]
    return [transform(row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class WinogradKernel(Family):
    """`shape` is the output's. Each thread has `scratch` floats of its own in `scratch_slot`."""

    op: Winograd
    lanes: int
    shape: Shape
    channels: int
    x: Access
    weights: Access
    bias: Access
    epilogue: Expression
    scratch_slot: int

    @property
    def patches(self) -> Shape:
        return self.shape[0], *(dims.ceil_divide(extent, 2) for extent in self.shape[1:3])

    @property
    def work(self) -> Dim:
        return dims.product(self.patches)

    @property
    def granule(self) -> int:
        return self.op.product.rows

    @property
    def pitches(self) -> tuple[int, int]:
        """The floats that one patch takes before and after the products."""
        return POINTS * self.channels + _STAGGER, POINTS * dims.typical(self.shape[3]) + _STAGGER

    @property
    def scratch(self) -> int:
        return self.op.block * sum(self.pitches)

    @cached_property
    def callees(self) -> tuple[Family, ...]:
        x = Access(1, f32, (self.channels, self.pitches[0], 1))
        weights = Access(2, f32, self.weights.strides[:-1])
        sums = Expression((AnchorResult(f32),), Access(3, f32, (self.shape[3], self.pitches[1], 1)))
        shapes = (POINTS,), (self.op.block,), (self.channels,)
        return (GemmKernel(self.op.product, self.lanes, *shapes, x, weights, None, sums, "rows"),)

    def emit(self, call: Call) -> None:
        k, block = call.k, self.op.block
        inputs = call.pointer(self.scratch_slot, f32) + call.share * self.scratch
        sums, words = inputs + block * self.pitches[0], k.stack(k.word, 4)
        for slot, address in enumerate((inputs, call.pointer(self.weights.slot, f32), sums), 1):
            (words + slot).store_pointer(address)
        with k.target.float_mode(k), k.loop(call.begin, call.end, block, runs=True) as first:
            count = k.let(dims.minimum(call.end - first, block))
            with k.loop(0, count, runs=True) as i:
                self._gather(call, self._corner(call, first + i), inputs + i * self.pitches[0])
            rows = dims.ceil_divide(count, self.granule) * self.granule
            k.call(k.function(self.callees[0].name), words, 0, rows, 0)
            with k.loop(0, count, runs=True) as i:
                self._scatter(call, self._corner(call, first + i), sums + i * self.pitches[1])

    def _corner(self, call: Call, patch: Dim) -> Shape:
        image, row, column = (call.k.let(i) for i in unflatten(patch, self.patches))
        return image, 2 * row, 2 * column

    def _gather(self, call: Call, corner: Shape, points: Ptr) -> None:
        image, row, column = corner
        for channel, lanes in sweep(call.k, self.channels, self.lanes):

            def load(y: int, x: int, channel: Dim = channel, lanes: int = lanes) -> Vec:
                return call.at(self.x, [image, row + y, column + x, channel]).load(lanes)

            for y, line in enumerate(_both_ways(_transform_input, load)):
                for x, value in enumerate(line):
                    (points + ((4 * y + x) * self.channels + channel)).store(value)

    def _scatter(self, call: Call, corner: Shape, points: Ptr) -> None:
        k, (image, row, column), (_, height, width, outputs) = call.k, corner, self.shape
        for channel, lanes in sweep(k, outputs, self.lanes):
            bias = call.at(self.bias, [channel]).load(lanes)

            def load(y: int, x: int, channel: Dim = channel, lanes: int = lanes) -> Vec:
                return (points + ((4 * y + x) * outputs + channel)).load(lanes)

            for y, line in enumerate(_both_ways(_transform_output, load)):
                for x, value in enumerate(line):
                    has_row = y == 0 or height % 2 == 0 or row + y < height
                    has_column = x == 0 or width % 2 == 0 or column + x < width
                    with k.when(has_row), k.when(has_column):
                        place = [image, row + y, column + x, channel]
                        call.write(self.epilogue, place, 3, lanes, value + bias)
