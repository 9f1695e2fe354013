"""Reductions, with an expression fused on either side."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Vec
from ranvier.backends.llvm.families.loop import Sweep, best_vector
from ranvier.backends.llvm.families.ranking import ranks
from ranvier.backends.llvm.families.sums import LongSums
from ranvier.backends.llvm.loops import nest, sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import boolean, i8, i16, i32, integer_range, u8
from ranvier.ops.reduction import Combiner, identity
from ranvier.schedule.expression import Apply, Expression, Load
from ranvier.schedule.views import coalesce

_BLOCK = 64
_BYTES_PER_BLOCK = 128
_MOST_CHAINS = 4
# A vector of any multiple of this many lanes loads in few pieces.
_WHOLE_LOAD = 8


def fold_lanes(combine: str, x: Vec) -> Vec:
    """All the lanes combined into one. Their number is a power of two."""
    while x.lanes > 1:
        x = arithmetic.combine(combine, *x.split(x.lanes // 2))
    return x


def fold_extreme(combine: str, x: Vec) -> Vec:
    """The largest or the least of lanes that are not NaN, which takes fewer instructions."""
    while x.lanes > 1:
        x = _extreme(combine, *x.split(x.lanes // 2))
    return x


def _extreme(combine: str, a: Vec, b: Vec) -> Vec:
    return a.maximum(b) if combine == "max" else a.minimum(b)


def fill_lanes(x: Vec, lanes: int, fill: float) -> Vec:
    return x.shuffle((min(i, x.lanes) for i in range(lanes)), x.like(fill))


@dataclass(frozen=True)
class Reduction(Sweep):
    """The prologue's axes are those of `shape`, then those of `reduced`.

    Vectors lie along the last axis of `shape`, or of `reduced` if `across` is more than 1.
    """

    combine: Combiner
    finds_position: bool
    reduced: Shape
    across: int
    prologue: Expression
    epilogue: Expression

    @classmethod
    def over(
        cls,
        target: Target,
        op: ops.Reduce | ops.ArgReduce,
        shape: Shape,
        prologue: Expression,
        epilogue: Expression,
    ) -> Reduction:
        """The shape has a leading axis of 1 that the operator does not count."""
        axes = sorted(a + 1 for a in (op.axes if isinstance(op, ops.Reduce) else [op.axis]))
        others = [axis for axis in range(len(shape)) if axis not in axes]
        kept = coalesce(shape, prologue.layouts + epilogue.layouts, others) or {0: 1}
        reduced = coalesce(shape, prologue.layouts, axes) or {0: 1}
        inner, lanes = best_vector(target, kept | reduced, [prologue])
        if inner in reduced and inner != 0 and lanes >= 4:
            reduced[inner], across, lanes = reduced.pop(inner), lanes, 1
        else:
            inner, lanes = best_vector(target, kept, [prologue])
            kept[inner], across = kept.pop(inner), 1
        if across > 1:
            across = _widened(target, prologue, inner, reduced[inner] // 2, across)
        else:
            lanes = _widened(target, prologue, inner, kept[inner], lanes, overlaps=True)
        return cls(
            tuple(kept.values()),
            lanes,
            op.combine,
            isinstance(op, ops.ArgReduce),
            tuple(reduced.values()),
            across,
            prologue.along([*kept, *reduced]),
            epilogue.along([*kept]),
        )

    def emit(self, body: Body) -> None:
        for place, lanes in self.places(body):
            total = self._reduce(body, place, lanes).part(0, lanes)
            body.write(self.epilogue, place, len(place) - 1, lanes, total)

    def _terms(self, body: Body, place: Sequence[Dim], lanes: int) -> Iterator[tuple[Dim, Vec]]:
        """The loops over the reduced axes: each vector, and where it is along the last."""
        k, start = body.k, identity(self.combine, self.prologue.dtype)
        with nest(k, [(0, extent) for extent in self.reduced[:-1]], runs=False) as outer:
            for first, count in self._steps(k):
                at = [*place, *outer, first]
                if self.across > 1:
                    x = body.compute(self.prologue, [at], len(at) - 1, count)
                    yield first, fill_lanes(x, self.across, start)
                else:
                    x = body.compute(self.prologue, [at], len(place) - 1, lanes)
                    yield first, fill_lanes(x, _carried(lanes), start)

    def _steps(self, k: Kernel) -> Iterator[tuple[Dim, int]]:
        """Along the last reduced axis. Of an open one, single vectors take most of the rest."""
        extent, single = self.reduced[-1], k.target.loop_lanes(self.prologue.widest)
        if isinstance(extent, int) or self.across <= single:
            yield from sweep(k, extent, self.across)
            return
        whole = k.let(extent // self.across * self.across)
        with k.loop(0, whole, self.across) as first:
            yield first, self.across
        for first, count in sweep(k, k.let(extent - whole), single):
            yield whole + first, count

    def _reduce(self, body: Body, place: Sequence[Dim], lanes: int) -> Vec:
        k, dtype = body.k, self.prologue.dtype
        start = k.constant(identity(self.combine, dtype), dtype, max(_carried(lanes), self.across))
        terms = self._terms(body, place, lanes)
        if self.finds_position:
            return self._position(start, terms)
        if self.combine in ("max", "min") and start.is_float:
            return self._float_extreme(start, terms)
        if dtype == boolean:
            return self._logical(start, terms)
        additions = dims.product(self.reduced[:-1]) * _vectors(self.reduced[-1], self.across)
        if self.combine == "add" and _widens_bytes(self.prologue) and k.target.shuffles_freely:
            return self._sum_of_bytes(start, terms, additions)
        total = k.variable(start)
        long_sum = LongSums([total], additions if self.combine == "add" else 0, _BLOCK)
        for _, x in terms:
            long_sum.make_room(1)
            total.value = arithmetic.combine(self.combine, total.value, x)
        long_sum.finish()
        result = total.value
        return result if self.across == 1 else fold_lanes(self.combine, result)

    def _sum_of_bytes(self, start: Vec, terms: Iterator[tuple[Dim, Vec]], additions: Dim) -> Vec:
        """Terms are added in 16 bits, which takes half the registers.

        That sum may wrap: what it gains over one block of terms fits, and goes to the total.
        """
        k, is_one_block = start.k, (additions <= _BYTES_PER_BLOCK) is True
        total, count = k.variable(start), k.variable(k.index(0))
        running, settled = k.variable(start.cast(i16)), k.variable(start.cast(i16))
        for _, x in terms:
            running.value, count.value = running.value + x.cast(i16), count.value + 1
            if is_one_block:
                continue
            with k.when((count.value & _BYTES_PER_BLOCK - 1).compare("==", 0)):
                total.value = total.value + (running.value - settled.value).cast(i32)
                settled.value = running.value
        result = total.value + (running.value - settled.value).cast(i32)
        return result if self.across == 1 else fold_lanes("add", result)

    def _logical(self, start: Vec, terms: Iterator[tuple[Dim, Vec]]) -> Vec:
        """The total is in bytes, because LLVM would take booleans round a loop one by one."""
        total = start.k.variable(start.cast(u8))
        for _, x in terms:
            total.value = _extreme(self.combine, total.value, x.cast(u8))
        result = total.value if self.across == 1 else fold_extreme(self.combine, total.value)
        return result.cast(boolean)

    def _float_extreme(self, start: Vec, terms: Iterator[tuple[Dim, Vec]]) -> Vec:
        """NaNs are noted apart, so that each step waits for only one instruction."""
        k = start.k
        best, spoilt = k.variable(start), k.variable(start)
        for _, x in terms:
            best.value = _extreme(self.combine, best.value, x)
            spoilt.value = x.is_nan().select(x, spoilt.value)
        has_nan = spoilt.value.is_nan()
        if self.across == 1:
            return has_nan.select(spoilt.value, best.value)
        return k.target.any(has_nan).select(math.nan, fold_extreme(self.combine, best.value))

    def _position(self, start: Vec, terms: Iterator[tuple[Dim, Vec]]) -> Vec:
        k, seeks_least = start.k, self.combine == "min"
        best = k.variable(ranks(start))
        position = k.variable(k.constant(0, i32, start.lanes))
        for first, x in terms:
            rank = ranks(x, nan_is_least=seeks_least)
            wins = rank < best.value if seeks_least else rank > best.value
            position.value = wins.select(k.index(first).cast(i32), position.value)
            best.value = _extreme(self.combine, best.value, rank)
        if self.across == 1:
            return position.value
        places = position.value + k.vector(np.arange(self.across, dtype=i32))
        is_best = best.value.compare("==", fold_extreme(self.combine, best.value))
        return fold_extreme("min", is_best.select(places, integer_range(i32)[1]))


def _widened(
    target: Target, prologue: Expression, axis: int, extent: Dim, lanes: int, overlaps: bool = False
) -> int:
    """More lanes, where they fit: a total in one register would wait for itself at every step."""
    is_plain = not prologue.is_heavy and not any(a.is_scattered(axis) for a in prologue.accesses)
    if not is_plain or lanes == 1 or not target.shuffles_freely:
        return lanes
    wide = _MOST_CHAINS * target.loop_lanes(prologue.widest)
    if not isinstance(extent, int):
        return lanes if overlaps else wide
    if overlaps and lanes < extent < wide and extent % _WHOLE_LOAD == 0:
        return extent
    while wide > lanes and (extent < wide or (overlaps and extent % wide and extent < 4 * wide)):
        wide //= 2
    return max(wide, lanes)


def _widens_bytes(prologue: Expression) -> bool:
    match prologue.steps:
        case Load(access), Apply(ops.Cast(dtype)):
            return access.dtype in (i8, u8) and dtype == i32
    return False


def _carried(lanes: int) -> int:
    """LLVM would take a vector of any other size round a loop as scalars."""
    return 1 << (lanes - 1).bit_length()


def _vectors(extent: Dim, lanes: int) -> Dim:
    """The most steps that `sweep` takes."""
    return dims.ceil_divide(extent, lanes) if isinstance(extent, int) else extent
