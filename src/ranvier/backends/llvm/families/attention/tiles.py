"""Attention for many queries at once, each in a lane of its own.

Keys and values are then read a scalar at a time, where they lie, so they need no packing, and the
softmax never has to combine lanes. Only the queries and the results are turned round.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from ranvier.backends.llvm.codegen.kernel import Variable
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.attention.problem import BLOCK, Rows, as_floats, weight
from ranvier.backends.llvm.families.turn import turned
from ranvier.backends.llvm.loops import cover, sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import boolean, f32, i32
from ranvier.schedule.expression import Access

# Beside a penalty this large, no score that float32 can tell apart from it has any weight.
_HOPELESS = -1e30
_LARGEST_SQUARE = 8


def tile_shape(target: Target) -> tuple[int, int]:
    """The vectors of queries, and the keys or columns of values, whose sums fill the registers."""
    if target.vector_bytes >= 64:
        return 2, 8
    return (4, 4) if target.registers >= 32 else (3, 4) if target.vector_bytes >= 32 else (2, 4)


def tile_height(target: Target) -> int:
    return tile_shape(target)[0] * target.lanes(f32)


class Tiles:
    """A tile for each head of the group. Lanes past `count` repeat the last query."""

    def __init__(self, rows: Rows, first: Dim, count: Dim, height: int) -> None:
        k, problem = rows.k, rows.problem
        self.rows, self.k, self.problem = rows, k, problem
        self.first, self.count, self.height = first, count, height
        self._starts, self._across = range(0, height, rows.lanes), tile_shape(k.target)[1]
        # The results take the queries' place, when they have been turned back.
        self._queries = k.stack(f32, max(problem.depth, problem.width) * height)
        self._sums = k.stack(f32, problem.width * height)
        # A block's last step may reach back into the one before.
        self._scores = k.stack(f32, (BLOCK + self._across) * height) + self._across * height
        self._bounds = k.stack(i32, 2 * height)
        self._turned = {
            access: k.stack(f32, BLOCK * height)
            for access in (problem.operands.mask, problem.operands.bias)
            if access and access.strides[2] != 0
        }
        outside = problem.op.outside
        self._skips = problem.has_spans and (outside is None or outside <= _HOPELESS)
        self._is_sound = k.variable(k.holds(True))

    def run(self) -> Vec:
        """Whether the results stand. Rows that meet NaN or hide every key need more care."""
        low, high = self._find_spans()
        if self._skips and self.problem.op.outside is not None:
            self._expect_finite([(0, low), (high, self.problem.keys)])
        with self.k.loop(0, self.problem.group) as member:
            self._head(self.rows.first_head + member, low, high)
        return self._is_sound.value

    def _row(self, lane: Dim) -> Dim:
        return self.first + dims.minimum(lane, self.count - 1)

    def _find_spans(self) -> tuple[Dim, Dim]:
        """Note each row's span, and give the keys that some row needs."""
        k, keys = self.k, self.problem.keys
        if not self.problem.has_spans:
            return 0, keys
        low, high = k.variable(k.index(keys).cast(i32)), k.variable(k.constant(0, i32))
        with k.loop(0, self.height) as lane:
            first, end = self.rows.span(self._row(lane))
            (self._bounds + lane).store(first)
            (self._bounds + (self.height + lane)).store(end)
            low.value, high.value = low.value.minimum(first), high.value.maximum(end)
        if not self._skips:
            return 0, keys
        return k.symbol(low.value.minimum(high.value)), k.symbol(high.value)

    def _expect_finite(self, ranges: Sequence[tuple[Dim, Dim]]) -> None:
        """Keys that are merely penalized can be skipped only if they would spoil nothing."""
        k, rows, problem = self.k, self.rows, self.problem
        parts = [
            (start, column, min(rows.lanes, width - column))
            for start, width in ((rows.key, problem.depth), (rows.value, problem.width))
            for column in range(0, width, rows.lanes)
        ]
        squares = k.variable(k.constant(0, f32, rows.lanes))
        for first, end in ranges:
            with k.loop(first, end) as key:
                total = squares.value.like(0)
                for start, column, lanes in parts:
                    x = as_floats((start(key) + column).load(lanes)).padded(rows.lanes)
                    total = x.multiply_add(x, total)
                squares.value = squares.value + total
        self._expect(squares.value < math.inf)

    def _expect(self, holds: Vec) -> None:
        self._is_sound.value = self._is_sound.value & ~self.k.target.any(~holds)

    def _head(self, head: Dim, low: Dim, high: Dim) -> None:
        k, rows, problem, height = self.k, self.rows, self.problem, self.height

        def query(lane: Dim, column: Dim, lanes: int) -> Vec:
            return (rows.query(head, self._row(lane)) + column).load(lanes)

        self._turn(height, problem.depth, query, self._queries, height)
        with k.loop(0, problem.width * height, rows.lanes) as place:
            (self._sums + place).store(k.constant(0, f32, rows.lanes))
        peaks, totals = (
            [k.variable(x.splat(rows.lanes)) for _ in self._starts] for x in rows.start(head)
        )
        with k.when(~k.holds(low >= high)), k.loop(low // BLOCK * BLOCK, high, BLOCK) as block:
            start, stop = k.let(dims.maximum(block, low)), k.let(dims.minimum(block + BLOCK, high))
            self._multiply_keys(start, stop)
            old = [peak.value for peak in peaks]
            self._score(head, start, stop, peaks)
            shrinks = [weight(was, peak.value) for was, peak in zip(old, peaks, strict=True)]
            added = self._weigh(stop - start, [peak.value for peak in peaks])
            for total, shrink, more in zip(totals, shrinks, added, strict=True):
                total.value = total.value.multiply_add(shrink, more)
            self._add_values(start, stop, shrinks)
        self._check(peaks, totals)
        self._finish(head, totals)

    def _product(
        self, steps: Dim, vectors: Ptr, scalar: Callable[[Dim, int], Ptr], count: int
    ) -> list[list[Vec]]:
        """For each of `count` scalars, the sum over the steps of it times the step's vectors."""
        k, lanes = self.k, self.rows.lanes
        sums = [[k.variable(k.constant(0, f32, lanes)) for _ in self._starts] for _ in range(count)]
        with k.loop(0, steps, runs=True) as step:
            line = [(vectors + (step * self.height + v)).load(lanes) for v in self._starts]
            for i, totals in enumerate(sums):
                factor = scalar(step, i).load().splat(lanes)
                for total, vector in zip(totals, line, strict=True):
                    total.value = vector.multiply_add(factor, total.value)
        return [[total.value for total in totals] for totals in sums]

    def _as_floats(
        self, line: Callable[[Dim], Ptr], width: int, start: Dim, stop: Dim
    ) -> Callable[[Dim], Ptr]:
        """A block's keys or values. Narrow ones are widened here, not a scalar at a time."""
        if line(start).dtype == f32:
            return line
        block = self.k.stack(f32, (BLOCK + self._across) * width) + self._across * width
        with self.k.loop(start, stop, runs=True) as key:
            for column, lanes in sweep(self.k, width, self.rows.lanes):
                floats = as_floats((line(key) + column).load(lanes))
                (block + ((key - start) * width + column)).store(floats)
        return lambda key: block + (key - start) * width

    def _multiply_keys(self, start: Dim, stop: Dim) -> None:
        keys = self._as_floats(self.rows.key, self.problem.depth, start, stop)

        def element(first: Dim, column: Dim, i: int) -> Ptr:
            return keys(first + i) + column

        for key, count in cover(self.k, start, stop, self.problem.keys, self._across, True):
            sums = self._product(self.problem.depth, self._queries, partial(element, key), count)
            for i, line in enumerate(sums):
                for v, total in zip(self._starts, line, strict=True):
                    (self._scores + ((key + i - start) * self.height + v)).store(total)

    def _score(self, head: Dim, start: Dim, stop: Dim, peaks: list[Variable]) -> None:
        k, rows, lanes, height = self.k, self.rows, self.rows.lanes, self.height

        def line(access: Access, lane: Dim, key: Dim, count: int) -> Vec:
            return rows.extra(access, head, self._row(lane), start + key, count).cast(f32)

        def extra(key: Dim, v: int, access: Access) -> Vec:
            if access not in self._turned:
                return rows.extra(access, head, 0, start + key).splat(lanes)
            found = (self._turned[access] + (key * height + v)).load(lanes)
            return found.cast(boolean) if access.dtype == boolean else found

        for access, block in self._turned.items():
            self._turn(height, stop - start, partial(line, access), block, height)
        bounds = [[(self._bounds + (v + i)).load(lanes) for i in (0, height)] for v in self._starts]
        with k.loop(0, stop - start, runs=True) as key:
            position = k.index(start + key).cast(i32)
            for v, peak, (first, end) in zip(self._starts, peaks, bounds, strict=True):
                place = self._scores + (key * height + v)
                is_inside = (first <= position) & (end > position)
                spanned = is_inside if self.problem.has_spans else None
                score = rows.score(place.load(lanes), partial(extra, key, v), spanned)
                place.store(score)
                peak.value = peak.value.maximum(score)

    def _weigh(self, keys: Dim, peaks: list[Vec]) -> list[Vec]:
        """Turn the scores into weights, and give their sums."""
        k, lanes = self.k, self.rows.lanes
        totals = [k.variable(k.constant(0, f32, lanes)) for _ in peaks]
        with k.loop(0, keys, runs=True) as key:
            for v, peak, total in zip(self._starts, peaks, totals, strict=True):
                place = self._scores + (key * self.height + v)
                share = weight(place.load(lanes), peak)
                place.store(share)
                total.value = total.value + share
        return [total.value for total in totals]

    def _add_values(self, start: Dim, stop: Dim, shrinks: list[Vec]) -> None:
        values = self._as_floats(self.rows.value, self.problem.width, start, stop)

        def element(first: Dim, key: Dim, i: int) -> Ptr:
            return values(start + key) + (first + i)

        for column, count in sweep(self.k, self.problem.width, self._across):
            sums = self._product(stop - start, self._scores, partial(element, column), count)
            for i, line in enumerate(sums):
                for v, shrink, more in zip(self._starts, shrinks, line, strict=True):
                    place = self._sums + ((column + i) * self.height + v)
                    place.store(place.load(more.lanes).multiply_add(shrink, more))

    def _check(self, peaks: list[Variable], totals: list[Variable]) -> None:
        k, op, lanes = self.k, self.problem.op, self.rows.lanes
        if self._skips and op.outside is not None and op.outside > -math.inf:
            for peak in peaks:
                self._expect(peak.value > op.outside / 2)
        if op.zeroes == "undefined":
            for total in totals:
                self._expect(~total.value.is_nan())
        if self._skips and op.outside is None:
            # A value that one row can see, and that is not finite, has spoilt the others too.
            is_spoilt = k.variable(k.constant(False, boolean, lanes))
            with k.loop(0, self.problem.width * self.height, lanes) as place:
                is_spoilt.value = is_spoilt.value | (self._sums + place).load(lanes).is_nan()
            self._expect(~is_spoilt.value)

    def _finish(self, head: Dim, totals: list[Variable]) -> None:
        k, height, width = self.k, self.height, self.problem.width

        def sums(column: Dim, lane: Dim, lanes: int) -> Vec:
            return (self._sums + (column * height + lane)).load(lanes)

        self._turn(width, height, sums, self._queries, width)
        stored = k.stack(f32, height)
        for v, total in zip(self._starts, totals, strict=True):
            (stored + v).store(total.value)
        with k.loop(0, self.count, runs=True) as lane:
            total_weight = (stored + lane).load()
            self.rows.finish(head, self.first + lane, self._queries + lane * width, total_weight)

    def _turn(
        self, lines: int, columns: Dim, load: Callable[[Dim, Dim, int], Vec], to: Ptr, pitch: int
    ) -> None:
        """Store a matrix transposed. `load` gives some elements from a line and a column on."""
        k, side = self.k, min(self.rows.lanes, _LARGEST_SQUARE)
        for line, count in sweep(k, lines, side):
            for column, lanes in sweep(k, columns, side):
                square = [load(line + i, column, lanes).padded(side) for i in range(count)]
                square += [square[0]] * (side - count)
                for i, part in enumerate(turned(square)[:lanes]):
                    (to + ((column + i) * pitch + line)).store(part.part(0, count))
