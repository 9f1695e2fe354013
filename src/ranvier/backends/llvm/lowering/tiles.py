"""Chooses the register tile of a matrix product by estimating its cycles."""

from __future__ import annotations

from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.target import Target
from ranvier.graph.dims import Dim, typical

# Past this, rows that need a pointer each no longer fit the address registers.
_MOST_SCATTERED_ROWS = 8
_MOST_ROWS = 14
_MOST_VECTORS = 8
# A number that no tile divides.
_UNKNOWN_ROWS = 1009


def choose_tile(
    target: Target, dot: Dot, rows: Dim, line: Dim, columns: Dim, depth: Dim, *, paired: bool
) -> tuple[int, int]:
    """The rows and vectors of the tile. Rows are evenly spaced in runs of `line`.

    `paired` says that vectors are finished two at a time, so that an odd one costs as much as two.
    """
    total_rows, steps = rows if isinstance(rows, int) else _UNKNOWN_ROWS, typical(depth)
    total_vectors = -(-typical(columns) // target.lanes(dot.sums))

    def is_even(height: int) -> bool:
        return line == rows or line % height == 0

    def tile_cycles(height: int, vectors: int) -> float:
        if (cost := target.tile_cost(dot, height, vectors, steps)) is not None:
            return cost
        finish = 1.5 * vectors + (vectors + vectors % 2 if paired else 0)
        return steps * dot.step_cycles(height, vectors) + height * finish + 8

    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile
        panels, tail = divmod(total_vectors, vectors)
        across = panels * tile_cycles(height, vectors) + (tile_cycles(height, tail) if tail else 0)
        addressing = 0 if is_even(height) else 2 * height
        return -(-total_rows // height) * (across + addressing)

    tiles = [
        (height, vectors)
        for height in range(1, min(total_rows, _MOST_ROWS) + 1)
        for vectors in range(1, min(total_vectors, _MOST_VECTORS) + 1)
        if dot.registers(height, vectors) <= target.registers
        and (height <= _MOST_SCATTERED_ROWS or is_even(height))
    ]
    return min(tiles, key=cycles, default=(1, 1))
