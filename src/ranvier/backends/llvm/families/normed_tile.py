"""The three steps of a float product whose operands are scaled to one norm, each for one tile.

`ScaleRows` scales each row and rounds it to 16-bit integers, of which an instruction multiplies
twice as many, and `NormedTile` multiplies those rows by a panel of weights.

The products can be crossed, as Winograd found in 1968: `(a + x) * (b + w)` is `a * w + b * x`, plus
`a * b` and `w * x`, which are the same for a whole row and a whole column. So adders that would be
idle do part of the multipliers' work, and in integers that is exact.

The error of a sum is the same for all, so a sum that is large is also accurate. A few small ones
are chance. Many side by side mean that something else in the row has drowned them, and `PlainTile`
does those again. A row's verdicts depend on that row alone.

These kernels know no size and no epilogue, so all layers share them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, zip_longest

import numpy as np

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Variable
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.normed_weights import (
    CROSSED_STEPS,
    INPUT_NORM,
    MOST_DEPTH,
    STEPS_PER_STREAM,
    STEPS_PER_TURN,
    STREAMS,
    Method,
    pitch_of,
    step_offset,
    steps_of,
)
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.types import boolean, f32, i16, i32, u8

MOST_ROWS = 8
HEADER_BYTES = 128
_DEPTH = dims.symbol("depth", 1, MOST_DEPTH)
# Outside this range, squares have overflowed or lost their bits.
_LEAST_SQUARES, _MOST_SQUARES = 1e-30, 1e37
# A feature this many times smaller than its row's norm is rounded more coarsely than by bfloat16.
_DROWNED = 400
# Adding this leaves the nearest integer in a float's low bits.
_ROUNDER = 1.5 * 2**23
_X86_VECTOR_REGISTER = "v"
_PLAIN_STEPS = sorted({*range(STEPS_PER_TURN)} - {*chain(*CROSSED_STEPS)})
# Plain steps go between crossed ones, which keeps both kinds of unit busy.
_CROSSED_TURN = [*filter(None, chain(*zip_longest(CROSSED_STEPS, zip(_PLAIN_STEPS, strict=True))))]


class Slot(IntEnum):
    # The balanced rows, and the header that their scaled form follows.
    FLOATS = 1
    SCALED = 2
    # These four point into a `Layout`.
    HEADER = 3
    WEIGHTS = 4
    REMAINDERS = 5
    SCALES = 6
    # (rows, width), and (vectors, rows) of numbers that are negative where the sums will do.
    RESULTS = 7
    VERDICTS = 8
    # The words from one stream of weights to the next.
    GAP = 9
    # What to prefetch in the first stream, and the bytes from one prefetch to the next.
    AHEAD = 10
    PACE = 11


class _Scaled:
    """A tile's rows, and for each what 1 stands for, its crossed start, and its limit: how many
    faint sums it takes to have a vector of its sums done again."""

    def __init__(self, body: Body, method: Method, depth: Dim, rows: int) -> None:
        start, self.pitch = body.pointer(Slot.SCALED, u8), body.k.let(pitch_of(depth), low=1)
        self.scales = start.of(f32)
        self.limits = self.scales.of(i32) + MOST_ROWS
        self.starts = self.scales.of(method.dot.sums) + 2 * MOST_ROWS
        first = (start + HEADER_BYTES).of(method.dot.inputs)
        self.rows = [first + row * self.pitch for row in range(rows)]


@dataclass(frozen=True)
class ScaleRows(Family):
    method: Method
    rows: int
    depth: Dim = _DEPTH

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(f32)
        scaled = _Scaled(body, self.method, self.depth, self.rows)
        floats = [body.pointer(Slot.FLOATS, f32) + row * scaled.pitch for row in range(self.rows)]
        totals = [k.variable(k.constant(0, f32, lanes)) for _ in floats]
        with k.loop(0, self.depth, lanes, runs=True) as start:
            for row, total in zip(floats, totals, strict=True):
                x = (row + start).load(lanes)
                total.value = x.multiply_add(x, total.value)
        parts = [total.value for total in totals]
        squares = _fold_each(Vec.__add__, parts)
        is_usual = (squares >= _LEAST_SQUARES) & (squares <= _MOST_SQUARES)
        scales = is_usual.select(self._scales(squares, parts), 1)
        scaled.scales.store(is_usual.select(scales, 0))
        scaled.limits.store(is_usual.select(self._limits(squares, parts), 0))
        self._scale(floats, scaled, 1 / scales)
        has_finite_weights = body.pointer(Slot.HEADER, i32).load() > 0
        with k.when(k.target.any(~is_usual)), k.loop(0, self.rows) as number:
            limit = scaled.limits + number
            with k.when(limit.load() < 1):
                is_zero = self._is_zero(floats[0] + number * scaled.pitch, lanes)
                limit.store(is_zero.cast(i32) * (lanes + 1))
        with k.when(~has_finite_weights):
            scaled.limits.store(k.constant(0, i32, MOST_ROWS))

    def _scales(self, squares: Vec, parts: list[Vec]) -> Vec:
        if self.method.crosses:
            # An element must leave half of the range to a weight. None is over its lane's norm.
            squares = squares.maximum(_fold_each(Vec.maximum, parts) * 4)
        return squares.generic("sqrt") * (1 / INPUT_NORM)

    def _limits(self, squares: Vec, parts: list[Vec]) -> Vec:
        """One faint sum is enough in a row where a few features dwarf the rest.

        Each lane has summed the squares of its own features, so most lanes are then nearly empty.
        """
        k, lanes = squares.k, parts[0].lanes
        floors = squares * (k.index(self.depth).cast(f32) * (1 / (lanes * _DROWNED**2)))
        are_weak = [((x < floors.part(row)) & (x > 0)).cast(i32) for row, x in enumerate(parts)]
        is_spiky = _fold_each(Vec.__add__, are_weak) >= lanes // 2
        return is_spiky.select(k.constant(1, i32), lanes // 4 + 2)

    def _scale(self, floats: list[Ptr], scaled: _Scaled, gains: Vec) -> None:
        k, dot = gains.k, self.method.dot
        lanes, words = k.target.lanes(dot.inputs), k.target.lanes(dot.sums)
        each = [gains.part(row).splat(lanes) for row in range(self.rows)]
        crossed = [k.variable(k.constant(0, dot.sums, words)) for _ in floats]
        with k.loop(0, self.depth, lanes, runs=True) as start:
            for row, result, gain, total in zip(floats, scaled.rows, each, crossed, strict=True):
                x = (row + start).load(lanes).multiply_add(gain, _ROUNDER)
                x = x.bitcast(i16).shuffle(range(0, 2 * lanes, 2))
                (result + start).store(x)
                if self.method.crosses:
                    total.value = k.target.dot(total.value, x, _partners(x))
        if self.method.crosses:
            scaled.starts.store(-_fold_each(Vec.__add__, [total.value for total in crossed]))

    def _is_zero(self, row: Ptr, lanes: int) -> Vec:
        k = row.k
        bits = k.variable(k.constant(0, i32, lanes))
        with k.loop(0, self.depth, lanes, runs=True) as start:
            bits.value = bits.value | (row + start).load(lanes).bitcast(i32)
        return ~k.target.any((bits.value << 1).compare("!=", 0))


def _fold_each(combine: Callable[[Vec, Vec], Vec], vectors: Sequence[Vec]) -> Vec:
    """`MOST_ROWS` lanes, in each of which all the lanes of one vector are combined."""

    def halved(first: Vec, second: Vec | None = None) -> Vec:
        lanes = first.lanes * (1 if second is None else 2)
        return combine(*(first.shuffle(range(parity, lanes, 2), second) for parity in (0, 1)))

    level = [*vectors, *[vectors[-1]] * (MOST_ROWS - len(vectors))]
    while len(level) > 1:
        level = [*map(halved, level[::2], level[1::2])]
    (folded,) = level
    while folded.lanes > MOST_ROWS:
        folded = halved(folded)
    return folded


def _partners(x: Vec) -> Vec:
    """The second step of each crossed pair in the place of the first, and zeros elsewhere."""
    words, partner = x.bitcast(i32), dict(CROSSED_STEPS)
    turns, steps = np.divmod(np.arange(words.lanes), STEPS_PER_TURN)
    picked = (
        int(turn) * STEPS_PER_TURN + partner[step] if step in partner else words.lanes
        for turn, step in zip(turns, steps, strict=True)
    )
    return words.shuffle(picked, words.like(0)).bitcast(x.dtype)


@dataclass(frozen=True)
class NormedTile(Family):
    """Returns whether some of the sums must be done again."""

    method: Method
    rows: int
    vectors: int
    # How many lines of each stream it prefetches in a turn.
    prefetches: int
    depth: Dim = _DEPTH

    def emit(self, body: Body) -> None:
        k, dot, lanes = body.k, self.method.dot, body.k.target.lanes(i32)
        width, steps = self.vectors * lanes, steps_of(self.depth, dot)
        scaled = _Scaled(body, self.method, self.depth, self.rows)
        panel, scales = body.pointer(Slot.WEIGHTS, dot.sums), body.pointer(Slot.SCALES, f32)
        gap = k.symbol((k.words + Slot.GAP).load())

        def start(row: int, vector: int) -> Vec:
            if not self.method.crosses:
                return k.constant(0, dot.sums, lanes)
            of_column = (scales + (2 * width + vector * lanes)).of(dot.sums).load(lanes)
            return of_column + (scaled.starts + row).load()

        sums = [[k.variable(start(r, v)) for v in range(self.vectors)] for r in range(self.rows)]
        ahead, pace = k.variable((k.words + Slot.AHEAD).load()), (k.words + Slot.PACE).load()

        def prefetch(stream: Dim) -> None:
            for line in range(self.prefetches):
                k.prefetch(k.pointer(ahead.value + pace * line).of(i32) + stream * gap)

        def multiply(turn: Dim, together: Sequence[Dim]) -> None:
            columns = [(turn * STEPS_PER_TURN + step) * dot.group for step in together]
            weights = [panel + step_offset(turn, step, width, gap) for step in together]
            self._multiply(sums, [[row + i for i in columns] for row in scaled.rows], weights)

        with k.loop(0, steps // STEPS_PER_TURN, runs=True) as turn:
            if self.method.crosses:
                for number, together in enumerate(_CROSSED_TURN):
                    if number < STREAMS:
                        prefetch(number)
                    multiply(turn, together)
            else:
                # Unrolled further, it would spill where there are 16 registers.
                with k.loop(0, STREAMS) as stream:
                    prefetch(stream)
                    for step in range(STEPS_PER_STREAM):
                        multiply(turn, [stream * STEPS_PER_STREAM + step])
            ahead.value = ahead.value + pace * self.prefetches
        (k.words + Slot.AHEAD).store(ahead.value)
        k.leave(self._finish(body, sums, scaled).cast(k.word))

    def _multiply(
        self, sums: list[list[Variable]], rows: list[list[Ptr]], steps: list[Ptr]
    ) -> None:
        """One plain step, or two that are crossed."""
        target, dot = steps[0].k.target, self.method.dot
        lanes = target.lanes(dot.sums)
        weights = [
            [(step + v * lanes).load(lanes).bitcast(dot.weights) for step in steps]
            for v in range(self.vectors)
        ]
        for row, totals in zip(rows, sums, strict=True):
            x = [target.repeat_group(place, dot.group, lanes) for place in row]
            for total, w in zip(totals, weights, strict=True):
                factors = (x[0], w[0]) if len(steps) == 1 else (x[0] + w[1], x[1] + w[0])
                total.value = _pinned(target.dot(total.value, *factors))

    def _finish(self, body: Body, sums: list[list[Variable]], scaled: _Scaled) -> Vec:
        k, lanes = body.k, body.k.target.lanes(i32)
        results, verdicts = body.pointer(Slot.RESULTS, f32), body.pointer(Slot.VERDICTS, i32)
        all_verdicts, width = k.constant(-1, i32), self.vectors * lanes
        for v in range(self.vectors):
            scales = body.pointer(Slot.SCALES, f32) + v * lanes
            scale, faint = scales.load(lanes), (scales + width).of(self.method.dot.sums).load(lanes)
            for row, totals in enumerate(sums):
                total = totals[v].value
                size = total.generic("abs", k.constant(0, boolean))
                verdict = (size < faint).count() - (scaled.limits + row).load()
                (verdicts + (v * MOST_ROWS + row)).store(verdict)
                all_verdicts = all_verdicts & verdict
                result = total.cast(f32) * scale * (scaled.scales + row).load()
                (results + (row * width + v * lanes)).store(result)
        return all_verdicts >= 0


def _pinned(x: Vec) -> Vec:
    """LLVM would otherwise put a long turn's loads before its products, and spill them."""
    return Vec(x.k, x.k.llvm.pin(x.llvm, _X86_VECTOR_REGISTER), x.dtype, x.lanes)


@dataclass(frozen=True)
class PlainTile(Family):
    """Does the vectors of sums that failed their verdicts again, as plain floats. The verdicts of
    rows that the tile lacked may be anything, as nothing reads their results."""

    method: Method
    rows: int
    vectors: int
    depth: Dim = _DEPTH

    def emit(self, body: Body) -> None:
        k, dot, lanes = body.k, self.method.dot, body.k.target.lanes(f32)
        width, pitch = self.vectors * lanes, pitch_of(self.depth)
        gap = k.symbol((k.words + Slot.GAP).load())
        floats, results = body.pointer(Slot.FLOATS, f32), body.pointer(Slot.RESULTS, f32)
        with k.loop(0, self.vectors) as v:
            fails = (body.pointer(Slot.VERDICTS, i32) + v * MOST_ROWS).load(self.rows) >= 0
            with k.when(k.target.any(fails)):
                scale = (body.pointer(Slot.SCALES, f32) + v * lanes).load(lanes)
                totals = [k.variable(scale.like(0)) for _ in range(self.rows)]
                with k.loop(0, steps_of(self.depth, dot), runs=True) as step:
                    offset = step_offset(step // STEPS_PER_TURN, step % STEPS_PER_TURN, width, gap)
                    for member, unit in enumerate(self._weights(body, offset + v * lanes)):
                        weights = unit * scale
                        for row, total in enumerate(totals):
                            x = (floats + (row * pitch + dot.group * step + member)).load()
                            total.value = weights.multiply_add(x, total.value)
                for row, total in enumerate(totals):
                    place = results + (row * width + v * lanes)
                    place.store(fails.part(row).select(total.value, place.load(lanes)))

    def _weights(self, body: Body, offset: Dim) -> list[Vec]:
        lanes = body.k.target.lanes(f32)
        words = (body.pointer(Slot.WEIGHTS, i32) + offset).load(lanes)
        remainders = (body.pointer(Slot.REMAINDERS, i32) + offset).load(lanes)
        return [
            (words << 16 >> 16).cast(f32) + (remainders << 16).bitcast(f32),
            (words >> 16).cast(f32) + (remainders & -1 << 16).bitcast(f32),
        ]
