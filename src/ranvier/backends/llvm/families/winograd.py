"""3×3 convolutions by Winograd's F(2×2, 3×3): 16 products for four pixels, not 36.

A block of 4×4 patches is transformed, multiplied as 16 matrix products by the ordinary kernel,
and transformed back, all while it is in cache. The transforms only add, so floats lose little
accuracy. Integers lose none: their weights are made four times too large, which clears the
transform's fractions, and 16 bits still hold both operands.

The transforms turn an infinity into NaN, and can overflow where the plain sum would not. So a patch
with a result that is not finite is done again, directly, from the plain weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ranvier.backends.llvm.body import Body, Tile
from ranvier.backends.llvm.codegen.kernel import Variable
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.gemm import GemmKernel
from ranvier.backends.llvm.families.reduce import fold_lanes
from ranvier.backends.llvm.families.rescale import arithmetic_mode, rescale
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import nest, sweep, unflatten
from ranvier.backends.llvm.machine_ops import Winograd
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import f64, i16, u8
from ranvier.ops.movement import concrete
from ranvier.schedule.expression import Access, AnchorResult, Expression

POINTS = 16
# Keeps the rows of a block from falling in the same sets of the cache.
_STAGGER = 16
_ONE_WAY = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]])
# Takes a filter's nine taps to its points.
WEIGHT_TRANSFORM = np.kron(_ONE_WAY, _ONE_WAY)
# How far integer sums are shifted up.
SCALE_BITS = 2
# The most that the transforms multiply a magnitude by.
INPUT_GAIN, WEIGHT_GAIN = 4, 9

Line = Sequence[Vec]


def _transform_input(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _transform_output(m: Line) -> Line:
    return m[0] + m[1] + m[2], m[1] - m[2] - m[3]


def _both_ways(transform: Callable[[Line], Line], load: Callable[[int, int], Vec]) -> list[Line]:
    columns = [transform([load(y, x) for y in range(4)]) for x in range(4)]
    return [transform(row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class WinogradKernel(Family):
    """`shape` is the output's. Each thread has `scratch` bytes of its own in `scratch_slot`."""

    op: Winograd
    lanes: int
    shape: Shape
    channels: int
    x: Access
    weights: Access
    parameters: Access
    epilogue: Expression
    scratch_slot: int
    # For floats: (outputs, 3, 3, inputs).
    plain_weights: Access | None = None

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
    def columns(self) -> int:
        """The output channels, padded to whole vectors."""
        (columns,) = concrete((self.op.product.columns,))
        return columns

    @property
    def pitches(self) -> tuple[int, int]:
        """The elements that one patch takes before and after the products."""
        return POINTS * self.channels + 2 * _STAGGER, POINTS * self.columns + _STAGGER

    @property
    def scratch(self) -> int:
        dot, (before, after) = self.op.product.dot, self.pitches
        return self.op.block * (before * dot.inputs.itemsize + after * dot.sums.itemsize)

    @cached_property
    def callees(self) -> tuple[Family, ...]:
        dot = self.op.product.dot
        x = Access(1, dot.inputs, (self.channels, self.pitches[0], 1))
        weights = Access(2, dot.weights, self.weights.strides[:-1])
        stored = Access(3, dot.sums, (self.columns, self.pitches[1], 1))
        sums = Expression((AnchorResult(dot.sums),), stored)
        shapes = (POINTS,), (self.op.block,), (self.channels,)
        return (GemmKernel(self.op.product, self.lanes, *shapes, x, weights, None, sums, "rows"),)

    def emit(self, body: Body) -> None:
        k, block, dot = body.k, self.op.block, self.op.product.dot
        inputs = (body.pointer(self.scratch_slot, u8) + body.share * self.scratch).of(dot.inputs)
        sums, words = (inputs + block * self.pitches[0]).of(dot.sums), k.stack(k.word, 4)
        for slot, address in enumerate((inputs, body.pointer(self.weights.slot, u8), sums), 1):
            (words + slot).store_pointer(address)
        mode = arithmetic_mode(k, dot, self.op.rescale)
        with mode, k.loop(body.begin, body.end, block, runs=True) as first:
            count = k.let(dims.minimum(body.end - first, block))
            with k.loop(0, count, runs=True) as i:
                self._gather(body, self._corner(body, first + i), inputs + i * self.pitches[0])
            rows = dims.ceil_divide(count, self.granule) * self.granule
            k.call(k.function(self.callees[0].name), words, 0, rows, 0)
            with k.loop(0, count, runs=True) as i:
                self._finish(body, self._corner(body, first + i), sums + i * self.pitches[1])

    def _corner(self, body: Body, patch: Dim) -> Shape:
        image, row, column = (body.k.let(i) for i in unflatten(patch, self.patches))
        return image, 2 * row, 2 * column

    def _gather(self, body: Body, corner: Shape, points: Ptr) -> None:
        image, row, column = corner
        for channel, lanes in sweep(body.k, self.channels, body.k.target.lanes(points.dtype)):

            def load(y: int, x: int, channel: Dim = channel, lanes: int = lanes) -> Vec:
                return body.at(self.x, [image, row + y, column + x, channel]).load(lanes)

            for y, line in enumerate(_both_ways(_transform_input, load)):
                for x, value in enumerate(line):
                    (points + ((4 * y + x) * self.channels + channel)).store(value)

    def _finish(self, body: Body, corner: Shape, points: Ptr) -> None:
        k = body.k
        if self.plain_weights is None:
            self._scatter(body, corner, points, None)
            return
        is_direct = k.variable(k.holds(False))
        with k.forever() as leave_if:
            spoiled = k.variable(k.constant(0, points.dtype, self.lanes))
            self._scatter(body, corner, points, spoiled)
            leave_if(is_direct.value | ~k.target.any(spoiled.value.is_nan()))
            self._convolve_directly(body, corner, points, self.plain_weights)
            is_direct.value = True

    def _convolve_directly(self, body: Body, corner: Shape, points: Ptr, weights: Access) -> None:
        """Leave points that transform to the plain sums: each corner reaches only one pixel."""
        k, (image, row, column), lanes = body.k, corner, body.k.target.lanes(f64)
        with k.loop(0, POINTS * self.columns, self.lanes) as start:
            (points + start).store(k.constant(0, points.dtype, self.lanes))
        with nest(k, [(0, self.shape[3]), (0, 2), (0, 2)]) as (output, y, x):
            total = k.variable(k.constant(0, f64, lanes))
            with nest(k, [(0, 3), (0, 3)]) as (down, across):
                pixel = body.at(self.x, [image, row + y + down, column + x + across, 0])
                tap = body.at(weights, [output, down, across, 0])
                for channel, count in sweep(k, self.channels, lanes):
                    a, b = ((p + channel).load(count).cast(f64).padded(lanes) for p in (pixel, tap))
                    total.value = a.multiply_add(b, total.value)
            result = fold_lanes("add", total.value).cast(points.dtype)
            signed = k.holds(dims.equals(x, y)).select(result, -result)
            (points + ((12 * y + 3 * x) * self.columns + output)).store(signed)

    def _scatter(self, body: Body, corner: Shape, points: Ptr, spoiled: Variable | None) -> None:
        """`spoiled` becomes NaN in some lane unless all results are finite."""
        k, (image, row, column), (_, height, width, outputs) = body.k, corner, self.shape
        # Results that wait for the epilogue take the place of sums that have been read.
        waiting = points.of(i16) if self.op.rescale else points
        pitch = self.columns * points.dtype.itemsize // waiting.dtype.itemsize
        for channel, lanes in sweep(k, outputs, self.lanes * (2 if self.op.rescale else 1)):
            results = self._results(body, points, channel, lanes)
            if spoiled:
                a, b, c, d = floats = [*results]
                spoiled.value = (a + b + (c + d)).multiply_add(0, spoiled.value)
                results = iter(floats)
            for pixel, result in enumerate(results):
                y, x = divmod(pixel, 2)
                if body.defers(self.epilogue):
                    (waiting + (pixel * pitch + channel)).store(result)
                    continue
                has_row = y == 0 or height % 2 == 0 or row + y < height
                has_column = x == 0 or width % 2 == 0 or column + x < width
                with k.when(has_row), k.when(has_column):
                    place = [image, row + y, column + x, channel]
                    body.write(self.epilogue, place, 3, lanes, result.part(0, lanes))
        if body.defers(self.epilogue):
            inside = [(0, dims.minimum(height - row, 2)), (0, dims.minimum(width - column, 2))]
            with nest(k, inside) as (down, across):
                start = waiting + (2 * down + across) * pitch
                first = [image, row + down, column + across, 0]
                body.write_tile(self.epilogue, Tile.stored(start, 1, outputs, lambda _: first))

    def _results(self, body: Body, points: Ptr, channel: Dim, lanes: int) -> Iterator[Vec]:
        """The patch's four pixels, in the whole vectors that hold these channels."""
        parameters, vectors = body.at(self.parameters, [0, channel]), []
        for done in range(0, lanes, self.lanes):

            def load(y: int, x: int, first: Dim = channel + done) -> Vec:
                return (points + ((4 * y + x) * self.columns + first)).load(self.lanes)

            sums = [total for line in _both_ways(_transform_output, load) for total in line]
            bias = (parameters + done).load(self.lanes)
            vectors.append([(s if s.is_float else s >> SCALE_BITS) + bias for s in sums])
        for pixel in zip(*vectors, strict=True):
            plan = self.op.rescale
            yield rescale(plan, pixel, parameters, self.columns) if plan else pixel[0]
