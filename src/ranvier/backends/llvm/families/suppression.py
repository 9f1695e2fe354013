"""Non-maximum suppression. Boxes are kept side by side, so that one meets a vector of others."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen import elementary
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.ranking import Shortlist, keys_of
from ranvier.backends.llvm.families.reduce import fold_extreme
from ranvier.backends.llvm.family import Family
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import f32, i32, integer_range
from ranvier.ops.detection import Decay

# Lanes past the end of a list, on the widest target.
_SPARE = 16
# The first ranking takes this many more than twice the limit, and each later one this many times.
_FIRST_EXTRA = 64
_GROWTH = 8


class _Boxes(NamedTuple):
    top: Vec
    left: Vec
    bottom: Vec
    right: Vec

    @classmethod
    def at(cls, corners: Ptr) -> _Boxes:
        return cls(*((corners + side).load() for side in range(4)))

    @property
    def area(self) -> Vec:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: _Boxes) -> Vec:
        """Intersection over union."""
        height = self.bottom.minimum(other.bottom) - self.top.maximum(other.top)
        width = self.right.minimum(other.right) - self.left.maximum(other.left)
        shared, own, others = height.maximum(0) * width.maximum(0), self.area, other.area
        return ((own > 0) & (others > 0)).select(shared / (own + others - shared), 0)


class _Columns(NamedTuple):
    """A list of boxes, as an array for each side."""

    start: Ptr
    pitch: Dim

    def load(self, first: Dim, lanes: int = 1) -> _Boxes:
        return _Boxes(
            *((self.start + (side * self.pitch + first)).load(lanes) for side in range(4))
        )

    def store(self, first: Dim, box: _Boxes, lanes: int = 1) -> None:
        for side, edge in enumerate(box):
            (self.start + (side * self.pitch + first)).store(edge.splat(lanes))


@dataclass(frozen=True)
class Suppress(Family):
    """The slots hold boxes, scores, the threshold, the result, and the scratch.

    Candidates are taken best first, and only as many are ranked as it takes to reach the limit.
    """

    rows: Dim
    boxes: Dim
    limit: Dim

    @property
    def work(self) -> Dim:
        return self.rows

    @property
    def scratch(self) -> Dim:
        return 4 * f32.itemsize * self._pitch + Shortlist.nbytes(f32, self.boxes, self.boxes)

    @property
    def _pitch(self) -> Dim:
        return dims.minimum(self.limit, self.boxes) + _SPARE

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(f32)
        chosen = _Columns(body.scratch(5, self.scratch).of(f32), k.let(self._pitch))
        shortlist = Shortlist(chosen.start + 4 * chosen.pitch, f32, self.boxes, self.boxes)
        threshold, nothing = body.pointer(3, f32).load(), k.constant(-math.inf, f32)
        with k.loop(body.begin, body.end, runs=True) as row:
            scores = body.pointer(2, f32) + row * self.boxes
            result = body.pointer(4, i32) + row * self.limit
            kept, seen = k.variable(k.index(0)), k.variable(k.index(0))
            wanted = k.variable(k.index(2 * self.limit + _FIRST_EXTRA))

            def keys_at(start: Dim, count: int) -> Vec:
                return keys_of(nothing.maximum((scores + start).load(count)))

            with k.forever() as finish_if:
                order, ranked = shortlist.best(
                    keys_at, k.symbol(wanted.value), keys_of(nothing) - 1
                )
                with k.forever() as stop_if:
                    stop_if((seen.value >= k.index(ranked)) | (kept.value >= k.index(self.limit)))
                    number, end = (order + k.symbol(seen.value)).load(), k.symbol(kept.value)
                    box = _Boxes.at(body.pointer(1, f32) + 4 * k.symbol(number))
                    with k.when(~_is_covered(box, chosen, end, threshold)):
                        # The copies fill up the last vector.
                        chosen.store(end, box, lanes)
                        (result + end).store(number)
                        kept.value = kept.value + 1
                    seen.value = seen.value + 1
                finish_if((kept.value >= k.index(self.limit)) | (k.index(ranked) < wanted.value))
                wanted.value = wanted.value * _GROWTH
            _fill(result, k.symbol(kept.value), self.limit, -1)


def _is_covered(box: _Boxes, chosen: _Columns, count: Dim, threshold: Vec) -> Vec:
    k, lanes = threshold.k, threshold.k.target.lanes(f32)
    start = k.variable(k.index(0))
    with k.forever() as leave_if:
        leave_if(start.value >= k.index(count))
        leave_if(k.target.any(chosen.load(k.symbol(start.value), lanes).overlap(box) > threshold))
        start.value = start.value + lanes
    return start.value < k.index(count)


def _fill(row: Ptr, start: Dim, end: Dim, number: float) -> None:
    k, lanes = row.k, row.k.target.lanes(row.dtype)
    rest = k.let(start + (end - start) // lanes * lanes)
    with k.loop(start, rest, lanes) as place:
        (row + place).store(k.constant(number, row.dtype, lanes))
    with k.loop(rest, end) as place:
        (row + place).store(number)


class _Candidates(NamedTuple):
    boxes: _Columns
    scores: Ptr
    groups: Ptr
    numbers: Ptr


@dataclass(frozen=True)
class SoftSuppress(Family):
    """The slots hold the operator's six operands and two results, and the scratch."""

    decay: Decay
    rows: Dim
    boxes: Dim
    limit: Dim

    @property
    def work(self) -> Dim:
        return self.rows

    @property
    def scratch(self) -> Dim:
        return 7 * f32.itemsize * (self.boxes + _SPARE)

    def emit(self, body: Body) -> None:
        k, memory = body.k, body.scratch(9, self.scratch).of(f32)
        pitch = k.let(self.boxes + _SPARE)
        scores, groups, numbers = (memory + column * pitch for column in (4, 5, 6))
        listed = _Candidates(_Columns(memory, pitch), scores, groups.of(i32), numbers.of(i32))
        with k.loop(body.begin, body.end, runs=True) as row:
            count, kept = self._list(body, row, listed), k.variable(k.index(0))
            chosen = body.pointer(7, i32) + row * self.limit
            chosen_scores = body.pointer(8, f32) + row * self.limit
            with k.forever() as finish_if:
                finish_if(kept.value >= k.index(self.limit))
                score, place = _best(listed.scores, count)
                finish_if(score.compare("==", -math.inf))
                best, end = k.symbol(place), k.symbol(kept.value)
                (chosen + end).store((listed.numbers + best).load())
                (chosen_scores + end).store(score)
                (listed.scores + best).store(-math.inf)
                self._lower(body, listed, count, best)
                kept.value = kept.value + 1
            _fill(chosen, k.symbol(kept.value), self.limit, -1)
            _fill(chosen_scores, k.symbol(kept.value), self.limit, 0)

    def _list(self, body: Body, row: Dim, listed: _Candidates) -> Dim:
        """Gather the candidates, and say how many there are."""
        k, lanes = body.k, body.k.target.lanes(f32)
        count = k.variable(k.index(0))
        with k.loop(0, self.boxes) as number:
            score = (body.pointer(2, f32) + (row * self.boxes + number)).load()
            with k.when(score > -math.inf):
                end, corners = k.symbol(count.value), 4 * (row * self.boxes + number)
                listed.boxes.store(end, _Boxes.at(body.pointer(1, f32) + corners))
                (listed.scores + end).store(score)
                (listed.groups + end).store((body.pointer(3, i32) + number).load())
                (listed.numbers + end).store(k.index(number).cast(i32))
                count.value = count.value + 1
        end = k.symbol(count.value)
        (listed.scores + end).store(k.constant(-math.inf, f32, lanes))
        return end

    def _lower(self, body: Body, listed: _Candidates, count: Dim, best: Dim) -> None:
        k, lanes = body.k, body.k.target.lanes(f32)
        reach, cut, floor = (body.pointer(slot, f32).load() for slot in (4, 5, 6))
        box, group = listed.boxes.load(best), (listed.groups + best).load()
        with k.loop(0, count, lanes) as start:
            old, overlap = (
                (listed.scores + start).load(lanes),
                listed.boxes.load(start, lanes).overlap(box),
            )
            if self.decay == "gaussian":
                new = old * elementary.exp(overlap * reach * overlap)
            else:
                new = (overlap < reach).select(
                    old, old * (1 - overlap if self.decay == "linear" else 0)
                )
            new = ((overlap < cut) & (new >= floor)).select(new, -math.inf)
            is_rival = (listed.groups + start).load(lanes).compare("==", group)
            (listed.scores + start).store(is_rival.select(new, old))


def _best(scores: Ptr, count: Dim) -> tuple[Vec, Vec]:
    """The largest score, of which none is NaN, and where it first is."""
    k, lanes = scores.k, scores.k.target.lanes(f32)
    most, where = (
        k.variable(k.constant(-math.inf, f32, lanes)),
        k.variable(k.constant(0, i32, lanes)),
    )
    with k.loop(0, count, lanes) as start:
        x = (scores + start).load(lanes)
        where.value = (x > most.value).select(k.index(start).cast(i32), where.value)
        most.value = most.value.maximum(x)
    top, places = (
        fold_extreme("max", most.value),
        where.value + k.vector(np.arange(lanes, dtype=i32)),
    )
    return top, fold_extreme("min", (most.value < top).select(integer_range(i32)[1], places))
