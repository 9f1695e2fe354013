"""What a quicker way to multiply integers adds to every sum of a row, to be taken out again.

Weights that take nine bits once their zero point is gone still span only 256 values, so adding a
`lift` to all of them makes them signed bytes. That adds the lift times the total of the row.
A `CrossedDot` adds products of the row's inputs with each other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ranvier.backends.llvm.body import Body, Place
from ranvier.backends.llvm.codegen.values import Vec, concatenate
from ranvier.backends.llvm.loops import nest, sweep
from ranvier.graph.dims import Shape, typical
from ranvier.graph.types import i32
from ranvier.schedule.expression import Access

_SHORTEST_VECTOR = 16


def surplus(
    body: Body, x: Access, rows: Sequence[Place], depth: Shape, factors: Callable[[Vec], Vec]
) -> Vec:
    """For each of these rows, the sum of its inputs times their `factors`."""
    k, enough = body.k, x.dtype.itemsize << (typical(depth[-1]) - 1).bit_length()
    nbytes = min(max(enough, _SHORTEST_VECTOR), k.target.vector_bytes)
    size = nbytes // x.dtype.itemsize
    totals = [k.variable(k.constant(0, i32, nbytes // 4)) for _ in rows]
    with nest(k, [(0, extent) for extent in depth[:-1]]) as taps:
        for first, count in sweep(k, depth[-1], size):
            for row, total in zip(rows, totals, strict=True):
                inputs = body.at(x, [*row, *taps, first]).load(count).padded(size)
                total.value = k.target.dot(total.value, inputs, factors(inputs))
    return concatenate(_across_lanes([total.value for total in totals])).part(0, len(rows))


def _across_lanes(vectors: list[Vec]) -> list[Vec]:
    """Vectors whose first lanes, in turn, are the totals of the given ones."""
    lanes = vectors[0].lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = [(vectors[i], vectors[i : i + 2][-1]) for i in range(0, len(vectors), 2)]
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors
