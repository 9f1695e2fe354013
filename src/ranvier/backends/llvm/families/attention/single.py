"""Attention for one query at a time, as in decoding, which waits for its keys and values.

The heads of a group share each load. Keys are turned round in registers, so that a lane holds one
key's score and adds its terms in the order that a tile does. That hides behind the wait.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.backends.llvm.families.attention.problem import BLOCK, Rows, as_floats, weight
from ranvier.backends.llvm.loops import cover, sweep
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.limits import MAX_TENSOR_BYTES
from ranvier.graph.types import f32, i32, i64

# Processors shuffle cheaply within this many lanes.
_QUAD = 4
_LINE_BYTES = 64
_MOST_HEADS = 8


class Single:
    def __init__(self, rows: Rows, query: Dim) -> None:
        k, problem = rows.k, rows.problem
        self.rows, self.k, self.problem, self.query = rows, k, problem, query
        most = min(_MOST_HEADS, k.target.registers // 4)
        self.heads = max(n for n in range(1, most + 1) if problem.group % n == 0)
        # Each sum waits for its last step, so few heads take two vectors of keys side by side.
        self.stride = rows.lanes * (2 if self.heads <= 2 else 1)
        # A block's last step may reach back into the one before.
        self._pitch = BLOCK + self.stride
        self._scores = k.stack(f32, self.heads * self._pitch) + self.stride
        self._sums = k.stack(f32, self.heads * problem.width)
        self._peaks, self._totals, self._shrinks = (k.stack(f32, self.heads) for _ in range(3))
        self._first, self._end = rows.span(query)
        self.low: Dim = 0
        self.high: Dim = problem.keys
        if problem.has_spans and problem.op.outside is None:
            self.low, self.high = k.symbol(self._first.minimum(self._end)), k.symbol(self._end)

    def run(self) -> None:
        k, rows, width = self.k, self.rows, self.problem.width
        with k.loop(self.low, dims.minimum(self.low + BLOCK, self.high)) as key:
            self._prefetch(rows.key(key), self.problem.depth)
        with k.loop(0, self.problem.group, self.heads) as done:
            head = rows.first_head + done
            with k.loop(0, self.heads) as i:
                peak, total = rows.start(head + i)
                (self._peaks + i).store(peak)
                (self._totals + i).store(total)
            for column, lanes in sweep(k, self.heads * width, rows.lanes):
                (self._sums + column).store(k.constant(0, f32, lanes))
            is_empty = k.holds(self.low >= self.high)
            with k.when(~is_empty), k.loop(self.low // BLOCK * BLOCK, self.high, BLOCK) as block:
                start = k.let(dims.maximum(block, self.low))
                stop = k.let(dims.minimum(block + BLOCK, self.high))
                for key, lanes in cover(k, start, stop, self.problem.keys, self.stride, True):
                    self._score(head, block, key, lanes)
                with k.loop(0, self.heads) as i:
                    self._weigh(i, start - block, stop - block)
                self._add_values(block, start, stop)
            with k.loop(0, self.heads) as i:
                sums, total = self._sums + i * width, (self._totals + i).load()
                if self.problem.op.zeroes == "undefined":
                    with k.when(total.is_nan()):
                        self._with_no_weights(sums)
                rows.finish(head + i, self.query, sums, total)

    def _score(self, head: Dim, block: Dim, key: Dim, count: int) -> None:
        k, rows, depth = self.k, self.rows, self.problem.depth
        lanes = min(count, rows.lanes)
        queries = [rows.query(head + i, self.query) for i in range(self.heads)]
        starts = range(0, count, lanes)
        sums = {v: [k.variable(k.constant(0, f32, lanes)) for _ in queries] for v in starts}
        for column, columns in sweep(k, depth, _QUAD):
            if count > 1 and columns == _QUAD:
                # Each step asks for its share of these keys' values.
                share = -(-count // (depth // _QUAD))
                for i in range(share):
                    ahead = dims.minimum(column // _QUAD * share + i, count - 1)
                    self._prefetch(rows.value(key + ahead), self.problem.width)
            for v in starts:
                lines = [rows.key(key + v + i) + column for i in range(lanes)]
                for step, keys in enumerate(_columns(lines, columns)):
                    for total, query in zip(sums[v], queries, strict=True):
                        total.value = keys.multiply_add((query + column + step).load(), total.value)
        for v in starts:
            is_inside = None
            if self.problem.has_spans and self.problem.op.outside is not None:
                places = self._places(key + v, lanes)
                is_inside = (places >= self._first) & (places < self._end)
            for i, total in enumerate(sums[v]):
                extra = partial(rows.extra, head=head + i, row=self.query, key=key + v, lanes=lanes)
                score = rows.score(total.value, extra, is_inside)
                (self._scores + (i * self._pitch + key + v - block)).store(score)

    def _weigh(self, i: Dim, start: Dim, stop: Dim) -> None:
        """Turn one head's scores into weights. Only those from `start` to `stop` were written."""
        k, lanes, scores = self.k, self.rows.lanes, self._scores + i * self._pitch
        old, first = (self._peaks + i).load(), start // lanes * lanes
        low, high = k.index(start).cast(i32), k.index(stop).cast(i32)

        def load(key: Dim) -> Vec:
            places = self._places(key, lanes)
            return ((places >= low) & (places < high)).select((scores + key).load(lanes), -math.inf)

        largest = k.variable(old.splat(lanes))
        with k.loop(first, stop, lanes, runs=True) as key:
            largest.value = largest.value.maximum(load(key))
        peak = largest.value
        while peak.lanes > 1:
            peak = Vec.maximum(*peak.split(peak.lanes // 2))
        with k.loop(first, stop, lanes, runs=True) as key:
            (scores + key).store(weight(load(key), peak))
        (self._shrinks + i).store(weight(old, peak))
        (self._peaks + i).store(peak)

    def _add_values(self, block: Dim, start: Dim, stop: Dim) -> None:
        k, rows, width, heads = self.k, self.rows, self.problem.width, range(self.heads)
        most = max((k.target.registers - 2 - self.heads) // (self.heads + 1), 1)
        passes = -(-width // (most * rows.lanes))
        across = -(-width // (passes * rows.lanes)) * rows.lanes
        for column in range(0, width, across):
            end = min(column + across, width)
            parts = [(c, min(rows.lanes, end - c)) for c in range(column, end, rows.lanes)]
            sums = [[k.variable(k.constant(0, f32, n)) for _, n in parts] for _ in heads]
            totals = [k.variable(k.constant(0, f32)) for _ in heads if not column]
            with k.loop(start, stop, runs=True) as key:
                if not column:
                    self._prefetch(self._a_block_after(key), self.problem.depth)
                values = [as_floats((rows.value(key) + c).load(n)) for c, n in parts]
                for i in heads:
                    share = (self._scores + (i * self._pitch + key - block)).load()
                    for total, value in zip(sums[i], values, strict=True):
                        total.value = value.multiply_add(share, total.value)
                    if totals:
                        totals[i].value = totals[i].value + share
            for i in heads:
                shrink = (self._shrinks + i).load()
                for total, (c, _) in zip(sums[i], parts, strict=True):
                    _accumulate(self._sums + (i * width + c), shrink, total.value)
                if totals:
                    _accumulate(self._totals + i, shrink, totals[i].value)

    def _a_block_after(self, key: Dim) -> Ptr:
        """The key that far on, which past the last one is among the next head's first."""
        k, ahead = self.k, self.rows.key(key + BLOCK)
        _, head_pitch, key_pitch, _ = self.problem.operands.key.strides
        wrap = head_pitch - (self.high - self.low) * key_pitch
        return ahead + k.symbol(
            k.holds(key + BLOCK < self.high).select(0, k.index(wrap)), -MAX_TENSOR_BYTES
        )

    def _with_no_weights(self, sums: Ptr) -> None:
        """Zero times each value, which is NaN for one that is not finite."""
        k = self.k
        with k.loop(0, self.problem.width) as column:
            total = k.variable(k.constant(0, f32))
            with k.loop(self.low, self.high) as key:
                total.value = total.value + as_floats((self.rows.value(key) + column).load()) * 0
            (sums + column).store(total.value)

    def _places(self, first: Dim, lanes: int) -> Vec:
        return self.k.vector(np.arange(lanes, dtype=i32)) + self.k.index(first).cast(i32)

    def _prefetch(self, start: Ptr, count: int) -> None:
        if self.k.target.prefetches:
            for offset in range(0, count, _LINE_BYTES // start.dtype.itemsize):
                self.k.prefetch(start + offset, soon=True)


def _accumulate(place: Ptr, shrink: Vec, more: Vec) -> None:
    place.store(place.load(more.lanes).multiply_add(shrink, more))


def _joined(starts: Sequence[Ptr]) -> Vec:
    """A quad from each. One of float16 is a word, which is cheaper to move as such."""
    if starts[0].dtype == f32:
        return concatenate([start.load(_QUAD) for start in starts])
    return concatenate([start.load_unaligned(i64) for start in starts]).bitcast(starts[0].dtype)


def _columns(lines: Sequence[Ptr], count: int) -> list[Vec]:
    """The first few elements of these lines, as a vector for each with a lane for each line."""
    lanes = len(lines)
    if count < _QUAD or lanes < _QUAD:
        return [as_floats(concatenate([(x + i).load() for x in lines])) for i in range(count)]

    def paired(a: Vec, b: Vec, pattern: Sequence[int]) -> Vec:
        """The same shuffle of two quads, in each quad."""
        picks = [i % _QUAD + i // _QUAD * lanes for i in pattern]
        return a.shuffle((quad + i for quad in range(0, lanes, _QUAD) for i in picks), b)

    a, b, c, d = (as_floats(_joined(lines[i::_QUAD])) for i in range(_QUAD))
    halves = [(paired(a, b, half), paired(c, d, half)) for half in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [paired(*half, order) for half in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))]
