"""Float products of scaled operands: which rows a thread scales and multiplies, and when.

Rows are scaled a block at a time into the thread's own scratch memory, just before they are
multiplied. A convolution's row is one window, so it too has a scale of its own, and nothing
outside the window can reach its results. `normed_tile` has the arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.backends.llvm.body import Body, Place, Tile
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.few_rows import FewRows
from ranvier.backends.llvm.families.gemm import GemmKernel, Range
from ranvier.backends.llvm.families.normed_tile import (
    HEADER_BYTES,
    MOST_ROWS,
    NormedTile,
    PlainTile,
    ScaleRows,
    Slot,
)
from ranvier.backends.llvm.families.rescale import arithmetic_mode
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import nest, sweep, unflatten
from ranvier.backends.llvm.machine_ops import NormedGemm
from ranvier.backends.llvm.normed_weights import STEPS_PER_STREAM, pitch_of
from ranvier.graph import dims
from ranvier.graph.dims import Dim
from ranvier.graph.lazy import cached_property
from ranvier.graph.types import f32, i32, u8
from ranvier.ops.movement import concrete
from ranvier.schedule.views import dense_strides, dot

# The last rows go in the lowest tile that holds them.
_LOWER_TILES = 1, 2, 4
_LINE_BYTES = 64
_PANEL_BLOCK_BYTES = 32 << 10
_MANY_TILES = _MANY_THREADS = 4
_LEAD_WORDS = 1024


@dataclass(frozen=True)
class NormedKernel(GemmKernel):
    """Each thread has `scratch` bytes of its own in `scratch_slot`."""

    op: NormedGemm
    scratch_slot: int = 0

    @property
    def scratch(self) -> int:
        return self._float_bytes + self._block_tiles * self._tile_bytes

    @cached_property
    def callees(self) -> tuple[Family, ...]:
        method, rows = self.op.layout.method, self.op.rows
        return ScaleRows(method, rows), PlainTile(method, rows, self.op.vectors), *self._tiles

    def emit(self, body: Body) -> None:
        k, (batches, rows, panels) = body.k, self._ranges(body)
        height, calls = self.op.rows, _Calls(body, self)
        tiles = dims.ceil_divide(rows[1] - rows[0], height)
        blocks = dims.maximum(dims.ceil_divide(tiles, self._block_tiles), 1)
        block = k.let(dims.ceil_divide(tiles, blocks) * height, low=1)
        with arithmetic_mode(k, self.op.dot, None), k.loop(*batches, runs=True) as matrix:
            calls.point(Slot.HEADER, calls.weights + self.op.layout.header(matrix))
            with k.loop(*rows, block, runs=True) as first:
                some = first, k.let(dims.minimum(first + block, rows[1]))
                with k.loop(0, some[1] - first, height, runs=True) as done:
                    self._balance(body, calls, matrix, (first + done, some[1]))
                    calls.point(Slot.SCALED, self._scaled(calls, done))
                    calls.run(self.callees[0])
                self._multiply_block(body, calls, matrix, some, panels)

    def _few_rows_for(self, target: Target) -> tuple[FewRows, ...]:
        return ()

    @property
    def _pitch(self) -> int:
        (pitch,) = concrete((pitch_of(self.op.layout.depth),))
        return pitch

    @property
    def _float_bytes(self) -> int:
        return self.op.rows * self._pitch * 4

    @property
    def _tile_bytes(self) -> int:
        return HEADER_BYTES + self.op.rows * self._pitch * self.op.layout.method.dot.inputs.itemsize

    @property
    def _are_weights_resident(self) -> bool:
        layout = self.op.layout
        return layout.matrices * layout.panels * layout.panel_words * 4 <= self.op.cache_bytes // 4

    @property
    def _block_tiles(self) -> int:
        """Weights that do not stay in cache are read once for each block of rows."""
        if self._are_weights_resident:
            return 1
        most = dims.range_of(dims.ceil_divide(self.extents["rows"], self.op.rows))[1]
        return max(min(self.op.cache_bytes // 2 // self._tile_bytes, most), 1)

    @cached_property
    def _tiles(self) -> list[NormedTile]:
        """From the lowest up. If two are of full height, the first is for blocks of few tiles."""
        op, rows = self.op, self.extents["rows"]
        lower = [height for height in _LOWER_TILES if height < op.rows]
        if isinstance(rows, int) and not self.ragged:
            lower = [height for height in lower if 0 < rows % op.rows <= height][:1]
        heights = [(height, 1) for height in lower]
        heights += [(op.rows, 1)] if self._may_have_few_tiles else []
        shapes = [
            (height, self._prefetches(height, n))
            for height, n in (*heights, (op.rows, _MANY_TILES))
        ]
        return [NormedTile(op.layout.method, n, op.vectors, lines) for n, lines in shapes]

    @property
    def _may_have_few_tiles(self) -> bool:
        has_plenty = self.extents["rows"] >= _MANY_THREADS * _MANY_TILES * self.op.rows
        return not self._are_weights_resident and (
            has_plenty is not True or self._block_tiles < 2 * _MANY_TILES
        )

    def _prefetches(self, height: int, tiles: int) -> int:
        """Enough for so many tiles to fetch every line between them. More would slow them.

        The processor does that for a single row, but not among the loads of several.
        """
        if self._are_weights_resident or height == 1:
            return 0
        return -(-self._turn_bytes // (_LINE_BYTES * tiles))

    @property
    def _turn_bytes(self) -> int:
        """What a turn reads from each stream."""
        return 4 * self.width * STEPS_PER_STREAM

    def _scaled(self, calls: _Calls, row: Dim) -> Ptr:
        return calls.scratch + (self._float_bytes + row // self.op.rows * self._tile_bytes)

    def _place(self, matrix: Dim, row: Dim) -> Place:
        return [*unflatten(matrix, self.batches), *unflatten(row, self.rows)]

    def _balance(self, body: Body, calls: _Calls, matrix: Dim, rows: Range) -> None:
        """Copy a tile of rows, times their balances. Rows that it lacks repeat the last."""
        k, (first, end), (*runs, run) = body.k, rows, self.depth
        balances = (calls.weights + self.op.layout.balances(matrix)).of(f32)
        numbers = (k.let(dims.minimum(first + row, end - 1)) for row in range(self.op.rows))
        starts = [
            body.at(self.x, [*self._place(matrix, n), *[0] * len(self.depth)]) for n in numbers
        ]
        copies = [calls.scratch.of(f32) + row * self._pitch for row in range(self.op.rows)]
        whole = self.op.layout.depth // self.lanes * self.lanes
        for copy in copies if self._pitch > self.op.layout.depth else ():
            (copy + whole).store(k.constant(0, f32, self._pitch - whole))
        with nest(k, [(0, extent) for extent in runs]) as taps:
            read = dot(taps, self.x.strides[-len(self.depth) : -1])
            written = dot(taps, dense_strides(tuple(runs))) * run
            for done, lanes in _vectors_along(k, run, self.lanes):
                balance = (balances + (written + done)).load(lanes)
                for start, copy in zip(starts, copies, strict=True):
                    (copy + (written + done)).store((start + (read + done)).load(lanes) * balance)

    def _multiply_block(
        self, body: Body, calls: _Calls, matrix: Dim, rows: Range, panels: Range
    ) -> None:
        k, layout, height = body.k, self.op.layout, self.op.rows
        block = max(_PANEL_BLOCK_BYTES // (4 * layout.panel_words), 1)
        block = layout.panels if self._are_weights_resident else block
        tiles = (rows[1] - rows[0]) // height
        has_few = k.holds(tiles < _MANY_TILES if self._may_have_few_tiles else False)
        calls.set(Slot.PACE, has_few.select(_LINE_BYTES, k.index(self._prefetch_pace(tiles))))
        with k.loop(*panels, block, runs=True) as first:
            last = k.let(dims.minimum(first + block, panels[1]))
            ahead = self._prefetch_start(k, matrix, (first, last), panels, has_few)
            calls.point(Slot.AHEAD, calls.weights + ahead)
            with k.loop(0, rows[1] - rows[0], height, runs=True) as done:
                start = k.let(rows[0] + done)
                count = k.let(dims.minimum(rows[1] - start, height), 1, height)
                calls.point(Slot.SCALED, self._scaled(calls, done))
                with k.loop(first, last, runs=True) as panel:
                    calls.point(Slot.WEIGHTS, calls.weights + layout.panel(matrix, panel))
                    calls.point(Slot.SCALES, calls.weights + layout.scales(matrix, panel))
                    with k.when(calls.run_lowest(self._tiles, count, has_few) > 0):
                        self._balance(body, calls, matrix, (start, rows[1]))
                        remainders = calls.weights + layout.remainders(matrix, panel)
                        calls.point(Slot.REMAINDERS, remainders)
                        calls.run(self.callees[1])
                    for number, columns in self._panels(k, panel, panel + 1):
                        self._finish(body, calls, matrix, (start, count), (number, columns))

    def _finish(self, body: Body, calls: _Calls, matrix: Dim, rows: Range, panel: Range) -> None:
        """The epilogue, for (first, count) rows and the (number, columns) of a panel."""
        (first, count), (number, columns) = rows, panel

        def fetch(row: Dim, column: Dim, lanes: int) -> Vec:
            sums = (calls.results + (row * self.width + column)).load(lanes)
            if not self.parameters:
                return sums
            return sums + body.at(self.parameters, [number, 0, column]).load(lanes)

        with body.k.loop(0, count, runs=True) as row:
            place = [*self._place(matrix, first + row), number * self.width]
            line = Tile(1, columns, f32, lambda _: place, lambda _, *part: fetch(row, *part))
            body.write_tile(self.epilogue, line)

    def _prefetch_start(
        self, k: Kernel, matrix: Dim, block: Range, panels: Range, has_few: Vec
    ) -> Dim:
        """Many tiles fetch the next panels as they do these. A few stay just ahead of the first."""
        layout, (first, last) = self.op.layout, block
        # After the last panels come the next matrix's first, or this one's again.
        again = layout.panel(dims.minimum(matrix + 1, layout.matrices - 1), panels[0])
        following = k.holds(last < panels[1]).select(
            k.index(layout.panel(matrix, last)), k.index(again)
        )
        return k.symbol(
            has_few.select(k.index(layout.panel(matrix, first) + _LEAD_WORDS), following)
        )

    def _prefetch_pace(self, tiles: Dim) -> Dim:
        lines = max(self._prefetches(self.op.rows, _MANY_TILES), 1) * dims.maximum(tiles, 1)
        return dims.minimum(dims.ceil_divide(self._turn_bytes, lines), _LINE_BYTES)


def _vectors_along(k: Kernel, run: Dim, lanes: int) -> Iterator[tuple[Dim, int]]:
    """As `sweep`, but the last vector overlaps the one before, as a part of one is slow to move."""
    for start, count in sweep(k, run, lanes):
        yield (run - lanes, lanes) if count < lanes <= run else (start, count)


class _Calls:
    """The arguments that the kernels of `normed_tile` share."""

    def __init__(self, body: Body, kernel: NormedKernel) -> None:
        self._k = k = body.k
        self.weights = body.pointer(kernel.weights.slot, i32)
        self.scratch = body.pointer(kernel.scratch_slot, u8) + body.share * kernel.scratch
        self.results = k.stack(f32, kernel.op.rows * kernel.width)
        self._words = k.stack(k.word, 2 + max(Slot)) + 1
        (self._words + -1).store(kernel.op.layout.depth)
        self.set(Slot.GAP, k.index(kernel.op.layout.gap))
        self.point(Slot.FLOATS, self.scratch)
        self.point(Slot.RESULTS, self.results)
        self.point(Slot.VERDICTS, k.stack(i32, kernel.op.vectors * MOST_ROWS))

    def set(self, slot: Slot, word: Vec) -> None:
        (self._words + slot).store(word)

    def point(self, slot: Slot, address: Ptr) -> None:
        (self._words + slot).store_pointer(address)

    def run(self, kernel: Family) -> None:
        self._k.call(self._k.function(kernel.name), self._words, 0, 1, 0)

    def run_lowest(self, tiles: list[NormedTile], rows: Dim, has_few: Vec) -> Vec:
        k, (*lower, tallest) = self._k, tiles
        function = k.function(tallest.name).as_word()
        for tile in reversed(lower):
            suits = has_few if tile.rows == tallest.rows else k.holds(rows <= tile.rows)
            function = suits.select(k.function(tile.name).as_word(), function)
        return k.call(k.pointer(function), self._words, 0, 1, 0)
