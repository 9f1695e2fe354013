"""3×3 convolutions by Winograd's method: 16 products for four pixels, or 36 for sixteen.

A block of patches is transformed, multiplied as one matrix product for each point by the ordinary
kernel, and transformed back, all while it is in cache. Integers lose nothing: their weights are
made 4 or 576 times too large, which clears the transform's fractions, and 16 bits still hold both
operands.

The transforms turn an infinity into NaN, and can overflow where the plain sum would not. So a patch
with a result that is not finite is done again, directly, from the plain weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ranvier.backends.llvm.body import Body, Tile
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.gemm import GemmKernel, Range
from ranvier.backends.llvm.families.normed import NormedKernel
from ranvier.backends.llvm.families.reduce import fold_lanes
from ranvier.backends.llvm.families.rescale import arithmetic_mode, rescale
from ranvier.backends.llvm.families.winograd_transforms import (
    SMALL,
    Line,
    Transforms,
    transforms_for,
)
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import nest, sweep, unflatten
from ranvier.backends.llvm.machine_ops import NormedGemm, Winograd
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import DType, f64, i16, u8
from ranvier.ops.movement import concrete
from ranvier.schedule.expression import Access, AnchorResult, Expression

_LINE_BYTES = 64
_COLUMNS_PER_PATCH = 12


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
    def transforms(self) -> Transforms:
        return transforms_for(self.op.side, self.op.product.dot.sums)

    @property
    def patches(self) -> Shape:
        return self.shape[0], *(dims.ceil_divide(n, self.op.side) for n in self.shape[1:3])

    @property
    def work(self) -> Dim:
        return self.columns // self._width if self._shares_panels else dims.product(self.patches)

    @property
    def granule(self) -> int:
        return 1 if self._shares_panels else self.op.product.rows

    @property
    def columns(self) -> int:
        """The output channels, padded to whole vectors."""
        (columns,) = concrete((self.op.product.columns,))
        return columns

    @property
    def scratch(self) -> int:
        return sum(self._scratch_parts)

    @cached_property
    def callees(self) -> tuple[Family, ...]:
        product, (before, after) = self.op.product, self._pitches
        x = Access(1, product.dot.inputs, (before, self.channels, 1))
        weights = Access(2, self.weights.dtype, self.weights.strides[:-1])
        stored = Access(3, product.dot.sums, (after, self.columns, 1))
        sums = Expression((AnchorResult(product.dot.sums),), stored)
        rows = dims.product(self.patches) if self._shares_panels else self.op.block
        operands = (self.transforms.points,), (rows,), (self.channels,), x, weights, None, sums
        split: Literal["panels", "rows"] = "panels" if self._shares_panels else "rows"
        if isinstance(product, NormedGemm):
            normed = NormedKernel(product, self.lanes, *operands, split, ragged=split == "rows")
            return (replace(normed, scratch_slot=4),)
        return (GemmKernel(product, self.lanes, *operands, split),)

    def emit(self, body: Body) -> None:
        k, dot, (product,) = body.k, self.op.product.dot, self.callees
        start = body.pointer(self.scratch_slot, u8) + body.share * self.scratch
        inputs, sums, results, spare = (start + sum(self._scratch_parts[:i]) for i in range(4))
        words = k.stack(k.word, 5)
        for slot, address in enumerate((inputs, body.pointer(self.weights.slot, u8), sums, spare)):
            (words + (1 + slot)).store_pointer(address)
        inputs, sums = inputs.of(dot.inputs), sums.of(dot.sums)
        results = results.of(i16 if self.op.rescale else dot.sums)
        begin, end = body.begin, body.end
        channels: Range = 0, self.shape[3]
        if self._shares_panels:
            channels = begin * self._width, (end - begin) * self._width
            begin, end = 0, dims.product(self.patches)
        # Each block reads all the weights, so none should be much smaller than the others.
        blocks = dims.maximum(dims.ceil_divide(end - begin, self.op.block), 1)
        block = k.let(self._in_tiles(dims.ceil_divide(end - begin, blocks)), low=1)
        with (
            arithmetic_mode(k, dot, self.op.rescale),
            k.loop(begin, end, block, runs=True) as first,
        ):
            count = k.let(dims.minimum(end - first, block))
            with k.loop(0, count, runs=True) as i:
                self._gather(body, self._corner(body, first + i), inputs + i * self.channels)
            rows = count if isinstance(product, NormedKernel) else self._in_tiles(count)
            part = (body.begin, body.end) if self._shares_panels else (0, rows)
            k.call(k.function(product.name), words, *part, 0)
            with k.loop(0, count, runs=True) as i:
                corner = self._corner(body, first + i)
                self._finish(body, corner, sums + i * self.columns, results, channels)

    @property
    def _width(self) -> int:
        return self.op.product.vectors * self.lanes

    @property
    def _shares_panels(self) -> bool:
        """Whether threads each transform all of a few patches, to read only part of the weights."""
        patches = dims.product(self.patches)
        if not isinstance(patches, int) or self.op.rescale or self.shape[3] % self._width != 0:
            return False
        return patches <= self.op.block and self.columns >= _COLUMNS_PER_PATCH * patches

    @property
    def _pitches(self) -> tuple[int, int]:
        """The elements that one point takes before and after the products."""
        dot, block = self.op.product.dot, self.op.block
        return _staggered(block * self.channels, dot.inputs), _staggered(
            block * self.columns, dot.sums
        )

    @property
    def _scratch_parts(self) -> list[int]:
        """The bytes of the points, their sums, one patch's results, and the product's own."""
        dot, points, (product,) = self.op.product.dot, self.transforms.points, self.callees
        before, after = self._pitches
        return [
            points * before * dot.inputs.itemsize,
            points * after * dot.sums.itemsize,
            _staggered(self.op.side**2 * self.columns * dot.sums.itemsize, u8),
            product.scratch if isinstance(product, NormedKernel) else 0,
        ]

    def _in_tiles(self, patches: Dim) -> Dim:
        return dims.ceil_divide(patches, self.op.product.rows) * self.op.product.rows

    def _corner(self, body: Body, patch: Dim) -> Shape:
        image, row, column = (body.k.let(i) for i in unflatten(patch, self.patches))
        return image, self.op.side * row, self.op.side * column

    def _both_ways(
        self, k: Kernel, transform: Callable[[Line], Line], load: Callable[[Dim, Dim], Vec]
    ) -> Iterator[tuple[Dim, Line]]:
        """Each row of a transformed square. A large one does not fit in registers."""
        span = range(self.transforms.span)
        if self.transforms is SMALL:
            columns = [transform([load(y, x) for y in span]) for x in span]
            yield from enumerate(transform(row) for row in zip(*columns, strict=True))
            return
        with k.loop(0, len(span)) as x:
            column = transform([load(y, x) for y in span])
            lanes = column[0].lanes
            halfway = k.stack(column[0].dtype, len(column) * len(span) * lanes)
            for y, value in enumerate(column):
                (halfway + (y * len(span) + x) * lanes).store(value)
        with k.loop(0, len(column)) as row:
            line = [(halfway + (row * len(span) + x) * lanes).load(lanes) for x in span]
            yield row, transform(line)

    def _gather(self, body: Body, corner: Shape, points: Ptr) -> None:
        k, (image, row, column), transforms = body.k, corner, self.transforms
        for channel, lanes in sweep(k, self.channels, k.target.lanes(points.dtype)):

            def load(y: Dim, x: Dim, channel: Dim = channel, lanes: int = lanes) -> Vec:
                return body.at(self.x, [image, row + y, column + x, channel]).load(lanes)

            for y, line in self._both_ways(k, transforms.to_points, load):
                for x, value in enumerate(line):
                    (points + ((transforms.span * y + x) * self._pitches[0] + channel)).store(value)

    def _finish(
        self, body: Body, corner: Shape, points: Ptr, results: Ptr, channels: Range
    ) -> None:
        """`channels` has the first and their count."""
        k, (image, row, column), side = body.k, corner, self.op.side
        (_, height, width, _), (lowest, count) = self.shape, channels
        # It becomes NaN in some lane unless all results are finite.
        spoiled = k.variable(k.constant(0, points.dtype, self.lanes))
        padded = dims.ceil_divide(count, self.lanes) * self.lanes
        for done, lanes in sweep(k, padded, self.lanes * (2 if self.op.rescale else 1)):
            channel = lowest + done
            for y, line in self._results(body, points, channel, lanes):
                if self.plain_weights:
                    spoiled.value = sum(line[1:], line[0]).multiply_add(0, spoiled.value)
                for x, result in enumerate(line):
                    (results + ((side * y + x) * self.columns + channel)).store(result)
        if self.plain_weights:
            with k.when(k.target.any(spoiled.value.is_nan())):
                self._convolve_directly(body, corner, results, self.plain_weights)
        high, wide = (
            side if extent % side == 0 else dims.minimum(extent - start, side)
            for extent, start in ((height, row), (width, column))
        )
        with nest(k, [(0, high), (0, wide)]) as (down, across):
            start = results + (side * down + across) * self.columns + lowest
            first = [image, row + down, column + across, lowest]
            body.write_tile(self.epilogue, Tile.stored(start, 1, count, lambda _: first))

    def _results(
        self, body: Body, points: Ptr, channel: Dim, lanes: int
    ) -> Iterator[tuple[Dim, Line]]:
        """Each row of the patch's pixels, in one vector of channels or a rescaled pair."""
        parameters, transforms = body.at(self.parameters, [0, channel]), self.transforms

        def biased(done: int, size: int = self.lanes) -> Iterator[tuple[Dim, Line]]:
            def load(y: Dim, x: Dim) -> Vec:
                point = (transforms.span * y + x) * self._pitches[1]
                return (points + (point + channel + done)).load(size)

            bias = (parameters + done).load(size)
            for y, line in self._both_ways(body.k, transforms.from_points, load):
                yield y, [(s if s.is_float else transforms.divided(s)) + bias for s in line]

        if not (plan := self.op.rescale):
            yield from biased(0)
            return
        if transforms is not SMALL:
            for y, line in biased(0, lanes):
                pairs = (sums.split(self.lanes) for sums in line)
                yield y, [rescale(plan, pair, parameters, self.columns) for pair in pairs]
            return
        vectors = [[line for _, line in biased(done)] for done in range(0, lanes, self.lanes)]
        for y, lines in enumerate(zip(*vectors, strict=True)):
            pixels = zip(*lines, strict=True)
            yield y, [rescale(plan, p, parameters, self.columns).part(0, lanes) for p in pixels]

    def _convolve_directly(self, body: Body, corner: Shape, results: Ptr, weights: Access) -> None:
        k, (image, row, column), lanes = body.k, corner, body.k.target.lanes(f64)
        side = self.op.side
        with nest(k, [(0, self.shape[3]), (0, side), (0, side)]) as (output, y, x):
            total = k.variable(k.constant(0, f64, lanes))
            with nest(k, [(0, 3), (0, 3)]) as (down, across):
                pixel = body.at(self.x, [image, row + y + down, column + x + across, 0])
                tap = body.at(weights, [output, down, across, 0])
                for channel, count in sweep(k, self.channels, lanes):
                    a, b = ((p + channel).load(count).cast(f64).padded(lanes) for p in (pixel, tap))
                    total.value = a.multiply_add(b, total.value)
            result = fold_lanes("add", total.value).cast(results.dtype)
            bias = body.at(self.parameters, [0, output]).load()
            (results + ((side * y + x) * self.columns + output)).store(result + bias)


def _staggered(elements: int, dtype: DType) -> int:
    """An odd number of cache lines, so that parts this far apart fall in different sets."""
    per_line = _LINE_BYTES // dtype.itemsize
    return (-(-elements // per_line) | 1) * per_line
