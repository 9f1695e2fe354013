"""Chooses the register tile of a matrix product by estimating its cycles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.target import Target
from ranvier.graph import dims
from ranvier.graph.dims import Dim

# Past this, rows that need a pointer each no longer fit the address registers.
_MOST_SCATTERED_ROWS = 8
_MOST_ROWS = 14
_MOST_VECTORS = 8
# The last panel of an open number of columns is computed whole, so it is narrow, and fits the
# powers of two that sizes tend to be.
_OPEN_VECTORS = 1, 2, 4
# A depth at which a tile's start and finish no longer count.
_ENDLESS_STEPS = 1 << 16


class Size(NamedTuple):
    """A product's extents. Its rows are evenly spaced in runs of `line`."""

    rows: Dim
    line: Dim
    columns: Dim
    steps: Dim
    most_rows: int | None = None


def choose_tile(target: Target, dot: Dot, size: Size, *, paired: bool) -> tuple[int, int]:
    """The rows and vectors of the tile. Along an open extent, it is the best for a long run.

    `paired` says that vectors are finished two at a time, so that an odd one costs as much as two.
    """
    rows, line = size.rows, size.line
    total_vectors = dims.ceil_divide(size.columns, target.lanes(dot.sums))
    steps = size.steps if isinstance(size.steps, int) else _ENDLESS_STEPS

    def is_even(height: int) -> bool:
        return line == rows or line % height == 0

    def tile_cycles(height: int, vectors: int) -> float:
        if (cost := target.tile_cost(dot, height, vectors, steps)) is not None:
            return cost
        finish = 1.5 * vectors + (vectors + vectors % 2 if paired else 0)
        return steps * dot.step_cycles(height, vectors) + height * finish + 8

    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile
        tiles_down = math.ceil(rows / height) if isinstance(rows, int) else 1 / height
        if not isinstance(total_vectors, int):
            return tiles_down * tile_cycles(height, vectors) / vectors
        panels, tail = divmod(total_vectors, vectors)
        across = panels * tile_cycles(height, vectors) + (tile_cycles(height, tail) if tail else 0)
        addressing = 0 if is_even(height) else 2 * height
        return tiles_down * (across + addressing)

    tallest = min(dims.range_of(rows)[1], size.most_rows or _MOST_ROWS)
    widths: Sequence[int] = _OPEN_VECTORS
    if isinstance(total_vectors, int):
        widths = range(1, min(total_vectors, _MOST_VECTORS) + 1)
    tiles = [
        (height, vectors)
        for height in range(1, tallest + 1)
        for vectors in widths
        if dot.registers(height, vectors) <= target.registers
        and (height <= _MOST_SCATTERED_ROWS or is_even(height))
    ]
    return min(tiles, key=cycles, default=(1, 1))
