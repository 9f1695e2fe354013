"""Operators whose steps depend on one another. Their operands are dense, in slots from 1."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import DType, boolean, f32, i32, u8


@dataclass(frozen=True)
class Accumulate(Family):
    combine: str
    dtype: DType
    outer: Dim
    length: Dim
    inner: Dim

    @property
    def work(self) -> Dim:
        return self.outer

    def emit(self, body: Body) -> None:
        k = body.k
        with k.loop(body.begin, body.end, runs=True) as block:
            for start, lanes in sweep(k, self.inner, k.target.lanes(self.dtype)):
                first = block * self.length * self.inner + start
                x, out = (body.pointer(slot, self.dtype) + first for slot in (1, 2))
                total = k.variable(x.load(lanes))
                out.store(total.value)
                with k.loop(1, self.length) as step:
                    term = (x + step * self.inner).load(lanes)
                    total.value = arithmetic.combine(self.combine, total.value, term)
                    (out + step * self.inner).store(total.value)


@dataclass(frozen=True)
class Scatter(Family):
    """The slots hold the indices, the updates, and the result, which starts as a copy."""

    combine: str
    dtype: DType
    index_type: DType
    extent: Dim
    updates: Dim
    row: Dim

    def emit(self, body: Body) -> None:
        k = body.k
        with k.loop(0, self.updates) as update:
            given = (body.pointer(1, self.index_type) + update).load()
            index = k.symbol(body.checked(given, self.extent))
            for start, lanes in sweep(k, self.row, k.target.lanes(self.dtype)):
                new = (body.pointer(2, self.dtype) + (update * self.row + start)).load(lanes)
                place = body.pointer(3, self.dtype) + (index * self.row + start)
                if self.combine != "replace":
                    new = arithmetic.combine(self.combine, place.load(lanes), new)
                place.store(new)


@dataclass(frozen=True)
class TopK(Family):
    """A heap of positions, kept in the result with the worst at its root, and then sorted."""

    dtype: DType
    rows: Dim
    columns: Dim
    k: Dim

    @property
    def work(self) -> Dim:
        return self.rows

    def emit(self, body: Body) -> None:
        k = body.k
        with k.loop(body.begin, body.end, runs=True) as row:
            x = body.pointer(1, self.dtype) + row * self.columns
            values = body.pointer(2, self.dtype) + row * self.k
            heap = body.pointer(3, i32) + row * self.k
            with k.loop(0, self.k) as step:
                place = self.k - 1 - step
                self._sink(x, heap, place, self.k, k.index(place).cast(i32))
            with k.loop(self.k, self.columns) as column:
                candidate = k.index(column).cast(i32)
                with k.when(self._precedes(x, candidate, heap.load())):
                    self._sink(x, heap, 0, self.k, candidate)
            with k.loop(0, self.k) as step:
                last = self.k - 1 - step
                worst = heap.load()
                self._sink(x, heap, 0, last, (heap + last).load())
                (heap + last).store(worst)
                (values + last).store((x + k.symbol(worst)).load())

    def _sink(self, x: Ptr, heap: Ptr, start: Dim, size: Dim, item: Vec) -> None:
        """Put the item at `start`, or below it if a child there is worse."""
        k = x.k
        hole = k.variable(k.index(start))
        with k.forever() as leave_if:
            parent = k.symbol(hole.value)
            leave_if(k.holds(2 * parent + 1 >= size))
            left, right = 2 * parent + 1, dims.minimum(2 * parent + 2, size - 1)
            right_is_worse = self._precedes(x, (heap + left).load(), (heap + right).load())
            child = right_is_worse.select(k.index(right), k.index(left))
            worse = (heap + k.symbol(child)).load()
            leave_if(~self._precedes(x, item, worse))
            (heap + parent).store(worse)
            hole.value = child
        (heap + k.symbol(hole.value)).store(item)

    def _precedes(self, x: Ptr, first: Vec, second: Vec) -> Vec:
        a, b = ((x + x.k.symbol(position)).load() for position in (first, second))
        a, b = (a.cast(u8), b.cast(u8)) if self.dtype == boolean else (a, b)
        above, below = a > b, a < b
        if a.is_float:
            above, below = above | (a.is_nan() & ~b.is_nan()), below | (b.is_nan() & ~a.is_nan())
        return above | (~below & (first < second))


@dataclass(frozen=True)
class Suppress(Family):
    """The slots hold boxes, scores, the threshold, the result, and room for a row's candidates."""

    rows: Dim
    boxes: Dim
    limit: Dim

    def emit(self, body: Body) -> None:
        k = body.k
        candidates, threshold = body.pointer(5, i32), body.pointer(3, f32).load()
        with k.loop(0, self.rows) as row:
            scores = body.pointer(2, f32) + row * self.boxes
            kept = body.pointer(4, i32) + row * self.limit
            count, best = k.variable(k.index(0)), k.variable(k.constant(-1, i32))
            best_score = k.variable(k.constant(-math.inf, f32))

            def offer(box: Vec, survives: Vec) -> None:
                score = (scores + k.symbol(box)).load()
                (candidates + k.symbol(count.value)).store(box)
                survives = survives & (score > -math.inf)
                count.value = count.value + survives.cast(k.word)
                wins = survives & (score > best_score.value)
                best.value = wins.select(box, best.value)
                best_score.value = wins.select(score, best_score.value)

            with k.loop(0, self.boxes) as box:
                offer(k.index(box).cast(i32), k.holds(True))
            with k.loop(0, self.limit) as place:
                chosen, remaining = best.value, k.symbol(count.value)
                (kept + place).store(chosen)
                count.value, best.value, best_score.value = 0, -1, -math.inf
                with k.loop(0, remaining) as position:
                    other = (candidates + position).load()
                    dropped = _overlap(body.pointer(1, f32), chosen, other) > threshold
                    offer(other, other.compare("!=", chosen) & ~dropped)


def _overlap(boxes: Ptr, first: Vec, second: Vec) -> Vec:
    """Intersection over union."""
    a, b = ((boxes + 4 * boxes.k.symbol(box)).load(4).split(2) for box in (first, second))

    def area(sides: Vec) -> Vec:
        return sides.part(0) * sides.part(1)

    shared = area((a[1].minimum(b[1]) - a[0].maximum(b[0])).maximum(0))
    area_a, area_b = area(a[1] - a[0]), area(b[1] - b[0])
    return ((area_a > 0) & (area_b > 0)).select(shared / (area_a + area_b - shared), 0)
