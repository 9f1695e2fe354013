"""Byte products for weights that take nine bits once their zero point is gone.

Such weights still span only 256 values, so adding a `lift` to all of them makes them signed bytes.
Every sum of a row is then too large by the lift times the total of that row's inputs.
"""

from __future__ import annotations

from collections.abc import Sequence

from ranvier.backends.llvm.body import Body, Place
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.backends.llvm.loops import nest, sweep
from ranvier.graph.dims import Shape, typical
from ranvier.graph.types import i8, i32
from ranvier.schedule.expression import Access

_SHORTEST_VECTOR = 16


def surplus(body: Body, x: Access, rows: Sequence[Place], depth: Shape, lift: Vec) -> Ptr:
    """What the lift adds to the sums of each of these rows."""
    k, enough = body.k, 1 << (typical(depth[-1]) - 1).bit_length()
    size = min(max(enough, _SHORTEST_VECTOR), k.target.vector_bytes)
    weights = lift.cast(i8).splat(size)
    totals = [k.variable(k.constant(0, i32, size // 4)) for _ in rows]
    with nest(k, [(0, extent) for extent in depth[:-1]]) as taps:
        for first, count in sweep(k, depth[-1], size):
            for row, total in zip(rows, totals, strict=True):
                inputs = body.at(x, [*row, *taps, first]).load(count).padded(size)
                total.value = k.target.dot(total.value, inputs, weights)
    sums = _across_lanes([total.value for total in totals])
    stored = k.stack(i32, sum(vector.lanes for vector in sums))
    stored.store(concatenate(sums))
    return stored


def _across_lanes(vectors: list[Vec]) -> list[Vec]:
    """Vectors whose first lanes, in turn, are the totals of the given ones."""
    lanes = vectors[0].lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = [(vectors[i], vectors[i : i + 2][-1]) for i in range(0, len(vectors), 2)]
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors
