"""The three steps of a float product in 16-bit integers, each for one tile of rows.

`RoundRows` scales each row to one norm and rounds it. `NormedTile` multiplies those rows by a
panel of weights. The error of a sum is then the same for all, so a sum that is large is also
accurate. A few small ones are chance. Many side by side mean that something else in the row has
drowned them, and `FloatTile` does those again. A row's verdicts depend on that row alone.

These kernels know no size and no epilogue, so all layers share them.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.backends.llvm.families.reduce import fold_lanes
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.normed_weights import (
    INPUT_NORM,
    MOST_DEPTH,
    STEPS_TOGETHER,
    pitch_of,
    steps_of,
)
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import boolean, f32, i16, i32, u8

MOST_ROWS = 8
# Before a tile's rounded rows stand what 1 means in each, and how many faint sums it takes to
# have a vector of its sums done again.
HEADER_BYTES = 2 * MOST_ROWS * 4
# A tile this low waits for its weights, which arrive faster from several places at once.
MOST_STREAMING_ROWS = 2
STEPS_PER_TURN = 2
_DEPTH = dims.symbol("depth", 1, MOST_DEPTH)
# Outside this range, squares have overflowed or lost their bits.
_LEAST_SQUARES, _MOST_SQUARES = 1e-30, 1e38
# A feature this many times smaller than its row's norm is rounded more coarsely than by bfloat16.
_DROWNED = 400
# Adding this leaves the nearest integer in a float's low bits.
_ROUNDER = 1.5 * 2**23


class Slot(IntEnum):
    # The balanced rows, and the header that their rounded form follows.
    FLOATS = 1
    ROUNDED = 2
    # These four point into a `Layout`.
    HEADER = 3
    INTEGERS = 4
    REMAINDERS = 5
    SCALES = 6
    # (rows, width), and (vectors, rows) of numbers that are negative where the sums will do.
    RESULTS = 7
    VERDICTS = 8
    # What to prefetch, and the bytes from one prefetch to the next.
    AHEAD = 9
    PACE = 10


class _Rounded:
    def __init__(self, body: Body, depth: Dim, rows: int) -> None:
        start, self.pitch = body.pointer(Slot.ROUNDED, u8), body.k.let(pitch_of(depth), low=1)
        self.scales = start.of(f32)
        self.limits = self.scales.of(i32) + MOST_ROWS
        self.rows = [(start + HEADER_BYTES).of(i16) + row * self.pitch for row in range(rows)]


@dataclass(frozen=True)
class RoundRows(Family):
    rows: int
    depth: Dim = _DEPTH

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(f32)
        rounded = _Rounded(body, self.depth, self.rows)
        floats = [body.pointer(Slot.FLOATS, f32) + row * rounded.pitch for row in range(self.rows)]
        partial_sums = [k.variable(k.constant(0, f32, lanes)) for _ in floats]
        with k.loop(0, self.depth, lanes, runs=True) as start:
            for row, total in zip(floats, partial_sums, strict=True):
                x = (row + start).load(lanes)
                total.value = x.multiply_add(x, total.value)
        totals = [fold_lanes("add", total.value) for total in partial_sums]
        for position, parts in enumerate(partial_sums):
            (rounded.limits + position).store(self._limit(parts.value, totals[position]))
        squares = concatenate(totals + totals[-1:] * (MOST_ROWS - self.rows))
        is_usual = (squares >= _LEAST_SQUARES) & (squares <= _MOST_SQUARES)
        scales = is_usual.select(squares, 1).generic("sqrt") * (1 / INPUT_NORM)
        rounded.scales.store(scales)
        gains = 1 / scales
        each = [gains.part(row).splat(2 * lanes) for row in range(self.rows)]
        with k.loop(0, self.depth, 2 * lanes, runs=True) as start:
            for row, integers, gain in zip(floats, rounded.rows, each, strict=True):
                nearest = (row + start).load(2 * lanes).multiply_add(gain, _ROUNDER)
                (integers + start).store(nearest.bitcast(i16).shuffle(range(0, 4 * lanes, 2)))
        has_finite_weights = body.pointer(Slot.HEADER, i32).load() > 0
        with k.when(k.target.any(~is_usual) | ~has_finite_weights):
            kept = k.stack(i32, MOST_ROWS)
            kept.store(is_usual.cast(i32))
            with k.loop(0, self.rows) as number:
                with k.when((kept + number).load() < 1):
                    is_zero = self._is_zero(floats[0] + number * rounded.pitch, lanes)
                    (rounded.limits + number).store(is_zero.cast(i32) * (lanes + 1))
                with k.when(~has_finite_weights):
                    (rounded.limits + number).store(0)

    def _limit(self, parts: Vec, total: Vec) -> Vec:
        """One faint sum is enough in a row where a few features dwarf the rest.

        Each lane has summed the squares of its own features, so most lanes are then nearly empty.
        """
        k, lanes = parts.k, parts.lanes
        floor = total * (k.index(self.depth).cast(f32) * (1 / (lanes * _DROWNED**2)))
        is_spiky = ((parts < floor) & (parts > 0)).count() >= lanes // 2
        return is_spiky.select(k.constant(1, i32), lanes // 4 + 2)

    def _is_zero(self, row: Ptr, lanes: int) -> Vec:
        k = row.k
        bits = k.variable(k.constant(0, i32, lanes))
        with k.loop(0, self.depth, lanes, runs=True) as start:
            bits.value = bits.value | (row + start).load(lanes).bitcast(i32)
        return ~k.target.any((bits.value << 1).compare("!=", 0))


@dataclass(frozen=True)
class NormedTile(Family):
    """Returns whether some of the sums must be done again."""

    dot: Dot
    rows: int
    vectors: int
    prefetches: bool
    depth: Dim = _DEPTH

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(i32)
        width, steps = self.vectors * lanes, steps_of(self.depth)
        rounded, panel = _Rounded(body, self.depth, self.rows), body.pointer(Slot.INTEGERS, i16)
        sums = self.dot.accumulators([k.constant(0, i32, lanes)] * self.vectors, self.rows)

        def weights(step: Dim, vector: int) -> Vec:
            return (panel + 2 * (step * width + vector * lanes)).load(2 * lanes)

        def multiply(step: Dim) -> None:
            inputs = self.dot.read([row + 2 * step for row in rounded.rows], lanes, 1)
            sums.step(inputs, partial(weights, step))

        if self.rows <= MOST_STREAMING_ROWS:
            length = k.let(steps // STEPS_TOGETHER)
            with k.loop(0, length, runs=True) as step:
                for stream in range(STEPS_TOGETHER):
                    multiply(stream * length + step)
        else:
            ahead, pace = k.variable((k.words + Slot.AHEAD).load()), (k.words + Slot.PACE).load()
            with k.loop(0, steps, STEPS_PER_TURN, runs=True) as first:
                for step in range(STEPS_PER_TURN):
                    for _ in range(prefetches_per_step(width) if self.prefetches else 0):
                        k.prefetch(k.pointer(ahead.value))
                        ahead.value = ahead.value + pace
                    multiply(first + step)
            (k.words + Slot.AHEAD).store(ahead.value)

        results, verdicts = body.pointer(Slot.RESULTS, f32), body.pointer(Slot.VERDICTS, i32)
        all_verdicts = k.constant(-1, i32)
        for v in range(self.vectors):
            scales = body.pointer(Slot.SCALES, f32) + v * lanes
            scale, faint = scales.load(lanes), (scales + width).of(i32).load(lanes)
            for row in range(self.rows):
                total = sums.total(row, v)
                size = total.generic("abs", k.constant(0, boolean))
                verdict = (size < faint).count() - (rounded.limits + row).load()
                (verdicts + (v * MOST_ROWS + row)).store(verdict)
                all_verdicts = all_verdicts & verdict
                result = total.cast(f32) * scale * (rounded.scales + row).load()
                (results + (row * width + v * lanes)).store(result)
        k.leave((all_verdicts >= 0).cast(k.word))


def prefetches_per_step(width: int) -> int:
    """Enough for two tiles to fetch a panel between them."""
    return -(-width // 32)


@dataclass(frozen=True)
class FloatTile(Family):
    """Does the vectors of sums that failed their verdicts again, in floats. The verdicts of rows
    that the tile lacked may be anything, as nothing reads their results."""

    rows: int
    vectors: int
    depth: Dim = _DEPTH

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(f32)
        width, pitch = self.vectors * lanes, pitch_of(self.depth)
        floats, results = body.pointer(Slot.FLOATS, f32), body.pointer(Slot.RESULTS, f32)
        with k.loop(0, self.vectors) as v:
            fails = (body.pointer(Slot.VERDICTS, i32) + v * MOST_ROWS).load(self.rows) >= 0
            with k.when(k.target.any(fails)):
                scale = (body.pointer(Slot.SCALES, f32) + v * lanes).load(lanes)
                totals = [k.variable(scale.like(0)) for _ in range(self.rows)]
                with k.loop(0, steps_of(self.depth), runs=True) as step:
                    integers, remainders = (
                        (body.pointer(slot, i32) + (step * width + v * lanes)).load(lanes)
                        for slot in (Slot.INTEGERS, Slot.REMAINDERS)
                    )
                    first = (integers << 16 >> 16).cast(f32) + (remainders << 16).bitcast(f32)
                    second = (integers >> 16).cast(f32) + (remainders & -1 << 16).bitcast(f32)
                    for member, weights in enumerate((first * scale, second * scale)):
                        for row, total in enumerate(totals):
                            x = (floats + (row * pitch + 2 * step + member)).load()
                            total.value = weights.multiply_add(x, total.value)
                for row, total in enumerate(totals):
                    place = results + (row * width + v * lanes)
                    place.store(fails.part(row).select(total.value, place.load(lanes)))
