"""Softmax and normalization, which pass over each row several times while it is in cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ranvier import ops
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen import elementary
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.reduce import fill_lanes, fold_extreme, fold_lanes
from ranvier.backends.llvm.families.sums import LongSums
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import sweep, unflatten
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import DType
from ranvier.schedule.expression import Expression
from ranvier.schedule.views import coalesce

_BLOCK = 64
_CACHED_ELEMENTS = 2048


def _totals(
    body: Body, extent: Dim, dtype: DType, count: int, terms: Callable[[Dim, int], Sequence[Vec]]
) -> list[Vec]:
    """This many sums along a row. `terms` gives theirs for some lanes from a start."""
    k, target = body.k, body.k.target
    lanes = 2 * target.lanes(dtype) if target.has_vectors_of([dtype]) else 1
    totals = [k.variable(k.constant(0, dtype, lanes)) for _ in range(count)]
    long_sums = LongSums(totals, dims.ceil_divide(extent, lanes), _BLOCK)
    with long_sums.blocks(extent, lanes) as (first, length):
        for start, width in sweep(k, length, lanes):
            for total, term in zip(totals, terms(first + start, width), strict=True):
                total.value = total.value + fill_lanes(term, lanes, 0)
    long_sums.finish()
    return [fold_lanes("add", total.value) for total in totals]


def _rows_together(columns: Dim, most: int) -> int:
    return min(max(_CACHED_ELEMENTS // max(dims.typical(columns), 1), 1), most)


def _peak(row: Ptr, columns: Dim) -> Vec:
    """A NaN may be missed here, because it spoils the sum anyway."""
    k, lanes = row.k, row.k.target.lanes(row.dtype)
    if isinstance(columns, int) and columns and k.target.shuffles_freely:
        lanes = 4 * lanes if columns >= 8 * lanes else min(lanes, 1 << (columns - 1).bit_length())
    largest = k.variable(k.constant(-math.inf, row.dtype, lanes))
    for start, count in sweep(k, columns, lanes):
        scores = fill_lanes((row + start).load(count), lanes, -math.inf)
        largest.value = largest.value.maximum(scores)
    return fold_extreme("max", largest.value)


@dataclass(frozen=True)
class Softmax(Family):
    """The input and the output are dense, in slots 1 and 2."""

    rows: Dim
    columns: Dim
    dtype: DType

    @property
    def work(self) -> Dim:
        return self.rows

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(self.dtype)
        with k.loop(body.begin, body.end, runs=True) as row:
            x, out = (body.pointer(slot, self.dtype) + row * self.columns for slot in (1, 2))
            peak = _peak(x, self.columns)

            def power(start: Dim, count: int) -> list[Vec]:
                value = elementary.exp_of_negative((x + start).load(count) - peak)
                (out + start).store(value)
                return [value]

            (total,) = _totals(body, self.columns, self.dtype, 1, power)
            scale = 1 / total
            for start, count in sweep(k, self.columns, lanes):
                (out + start).store((out + start).load(count) * scale)


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    """The largest term's 1 is kept out of the sum, which would round the small ones away.

    A few rows go together, so that their logarithms are one vector's.
    """

    def emit(self, body: Body) -> None:
        k, lanes = body.k, body.k.target.lanes(self.dtype)
        together = _rows_together(self.columns, lanes)
        peaks, sums = k.stack(self.dtype, lanes), k.stack(self.dtype, lanes)
        sums.store(k.constant(1, self.dtype, lanes))
        with k.loop(body.begin, body.end, together, runs=True) as first:
            x, out = (body.pointer(slot, self.dtype) + first * self.columns for slot in (1, 2))
            rows = k.let(dims.minimum(body.end - first, together))
            with k.loop(0, rows, runs=True) as row:
                (peaks + row).store(peak := _peak(x + row * self.columns, self.columns))
                (sums + row).store(self._excess(body, x + row * self.columns, peak))
            excess = sums.load(lanes)
            # The quotient undoes the rounding of this sum.
            whole = excess + 1
            logs = elementary.log(whole) * (excess / (whole - 1))
            sums.store(whole.compare("==", 1).select(excess, logs))
            with k.loop(0, rows, runs=True) as row:
                peak, log = (peaks + row).load(), (sums + row).load()
                for start, count in sweep(k, self.columns, lanes):
                    place = row * self.columns + start
                    (out + place).store((x + place).load(count) - peak - log)

    def _excess(self, body: Body, row: Ptr, peak: Vec) -> Vec:
        """How far the sum of the powers is above 1."""

        def terms(start: Dim, count: int) -> list[Vec]:
            shifted = (row + start).load(count) - peak
            is_peak = shifted.compare("==", 0)
            power = elementary.exp_of_negative(shifted)
            return [is_peak.select(0, power), is_peak.select(1, shifted.like(0))]

        others, ties = _totals(body, self.columns, self.dtype, 2, terms)
        return others + (ties - 1)


@dataclass(frozen=True)
class Normalize(Family):
    """The input is dense, in the given slot."""

    shape: Shape
    dtype: DType
    op: ops.Normalize
    slot: int
    epilogue: Expression

    @classmethod
    def over(
        cls, shape: Shape, dtype: DType, op: ops.Normalize, slot: int, epilogue: Expression
    ) -> Normalize:
        rows = coalesce(shape, epilogue.layouts, range(len(shape) - 1))
        epilogue = epilogue.along([*rows, len(shape) - 1])
        return cls((*rows.values(), shape[-1]), dtype, op, slot, epilogue)

    @property
    def work(self) -> Dim:
        return dims.product(self.shape[:-1])

    def emit(self, body: Body) -> None:
        """Each pass takes several short rows in turn, since within one it waits for the last."""
        k, columns, lanes = body.k, self.shape[-1], body.k.target.lanes(self.dtype)
        together = _rows_together(columns, lanes)
        means, squares = k.stack(self.dtype, together), k.stack(self.dtype, together)
        share = 1 / k.index(columns).cast(self.dtype)
        with k.loop(body.begin, body.end, together, runs=True) as first:
            x = body.pointer(self.slot, self.dtype) + first * columns
            rows = k.let(dims.minimum(body.end - first, together)) if together > 1 else 1
            with k.loop(0, rows, runs=True) as row:
                rough = self._total(body, x + row * columns) * share
                ((means if self.op.centres else squares) + row).store(rough)
            if self.op.centres:
                with k.loop(0, rows, runs=True) as row:
                    mean, variance = self._moments(
                        body, x + row * columns, (means + row).load(), share
                    )
                    (means + row).store(mean)
                    (squares + row).store(variance)
            with k.loop(0, rows, runs=True) as row:
                scale = 1 / ((squares + row).load() + self.op.epsilon).generic("sqrt")
                centre = (means + row).load() if self.op.centres else None
                place = [k.let(i) for i in unflatten(first + row, self.shape[:-1])]
                for start, count in sweep(k, columns, lanes):
                    element = (x + (row * columns + start)).load(count)
                    result = (element if centre is None else element - centre) * scale
                    body.write(self.epilogue, [*place, start], len(place), count, result)

    def _total(self, body: Body, x: Ptr) -> Vec:
        """Of the elements if the row is to be centred, and otherwise of their squares."""

        def terms(start: Dim, lanes: int) -> list[Vec]:
            element = (x + start).load(lanes)
            return [element if self.op.centres else element * element]

        return _totals(body, self.shape[-1], self.dtype, 1, terms)[0]

    def _moments(self, body: Body, x: Ptr, rough: Vec, share: Vec) -> tuple[Vec, Vec]:
        """The mean and the variance. The rough mean's error is all it would leave of a flat row."""

        def terms(start: Dim, lanes: int) -> list[Vec]:
            centred = (x + start).load(lanes) - rough
            return [centred, centred * centred]

        sums = _totals(body, self.shape[-1], self.dtype, 2, terms)
        error, squares = (total * share for total in sums)
        return rough + error, (squares - error * error).maximum(0)
