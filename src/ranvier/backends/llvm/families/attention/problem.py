"""What an attention kernel is given, and the arithmetic that its two ways share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen import elementary, narrow_floats
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.loops import sweep
from ranvier.graph.dims import Dim
from ranvier.graph.types import f16, f32, i32
from ranvier.ops.attention import Operands
from ranvier.schedule.expression import Access, Expression

BLOCK = 64
# A peak starts here rather than at minus infinity, so that it can always be subtracted.
_LOWEST = float(np.finfo(f32).min)


class Problem(NamedTuple):
    """The optional operands are broadcast to the scores. `group` heads share each of the keys'."""

    op: ops.Attention
    operands: Operands[Access]
    epilogue: Expression
    batch: Dim
    shared_heads: Dim
    queries: Dim
    keys: Dim
    group: int
    depth: int
    width: int

    @property
    def has_spans(self) -> bool:
        return bool(self.operands.first or self.operands.end)


class Rows:
    """The queries of one item, in the heads that share one head of keys and values."""

    def __init__(self, body: Body, problem: Problem, item: Dim, shared_head: Dim) -> None:
        self.body, self.problem, self.k = body, problem, body.k
        self.item, self._shared_head = item, shared_head
        self.first_head = shared_head * problem.group
        self.lanes = body.k.target.lanes(f32)

    def query(self, head: Dim, row: Dim) -> Ptr:
        return self.body.at(self.problem.operands.query, [self.item, head, row, 0])

    def key(self, position: Dim) -> Ptr:
        return self.body.at(self.problem.operands.key, [self.item, self._shared_head, position, 0])

    def value(self, position: Dim) -> Ptr:
        place = [self.item, self._shared_head, position, 0]
        return self.body.at(self.problem.operands.value, place)

    def extra(self, access: Access, head: Dim, row: Dim, key: Dim, lanes: int = 1) -> Vec:
        """A mask or a bias, for neighbouring keys."""
        return self.body.load(access, [self.item, head, row, key], 3, lanes).splat(lanes)

    def span(self, row: Dim) -> tuple[Vec, Vec]:
        """The row's first key and its end, both within the keys."""
        given, keys = self.problem.operands, self.k.index(self.problem.keys).cast(i32)
        first, end = (
            self.extra(bound, 0, row, 0).clamp(0, keys) if bound else keys.like(default)
            for bound, default in ((given.first, 0), (given.end, keys))
        )
        return first, end

    def start(self, head: Dim) -> tuple[Vec, Vec]:
        """The peak and the total weight before any key."""
        lowest, sink = self.k.constant(_LOWEST, f32), self.problem.operands.sink
        if sink is None:
            return lowest, lowest.like(0)
        score = self.extra(sink, head, 0, 0)
        peak = lowest.maximum(score)
        return peak, weight(score, peak)

    def score(self, product: Vec, extra: Callable[[Access], Vec], is_inside: Vec | None) -> Vec:
        op, given = self.problem.op, self.problem.operands
        score = product if op.scale == 1 else product * op.scale
        if op.cap > 0:
            score = elementary.tanh(score * (1 / op.cap)) * op.cap
        if given.mask:
            score = extra(given.mask).select(score, op.fill)
        biased = score + extra(given.bias) if given.bias else score
        if is_inside is None:
            return biased
        if op.outside is None:
            return is_inside.select(biased, -math.inf)
        return is_inside.select(biased, op.outside if op.replaces else score + op.outside)

    def finish(self, head: Dim, row: Dim, sums: Ptr, total: Vec) -> None:
        """Divide a row's weighted sums by its total weight, and write the result."""
        k, problem = self.k, self.problem
        scale = k.holds(problem.keys >= 1).select(1 / total, 0)
        if problem.op.zeroes == "undefined":
            scale = (total > 0).select(scale, 1)
        for column, lanes in sweep(k, problem.width, self.lanes):
            result = (sums + column).load(lanes) * scale
            if problem.op.zeroes == "empty":
                result = total.compare("==", 0).select(0, result)
            self.body.write(problem.epilogue, [self.item, row, head, column], 3, lanes, result)


def as_floats(x: Vec) -> Vec:
    """Part of a key or a value, which may be the bits of float16."""
    return x if x.dtype == f32 else narrow_floats.widen(x, f16)


def weight(score: Vec, peak: Vec) -> Vec:
    return elementary.exp_of_negative(score - peak)
