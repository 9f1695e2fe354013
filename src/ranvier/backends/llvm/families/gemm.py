"""Convolutions and matrix products: which tiles a thread takes, and in what order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ranvier.backends.llvm.body import Body, Place
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.families.few_rows import FewRows, FewRowsCall, few_rows_kernels
from ranvier.backends.llvm.families.rescale import arithmetic_mode
from ranvier.backends.llvm.families.tile import Ahead, TiledProduct
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import cover, unflatten
from ranvier.backends.llvm.machine_ops import Gemm
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape, typical
from ranvier.graph.types import i32
from ranvier.schedule.expression import Access, Expression
from ranvier.schedule.views import coalesce, dot

# Panels are taken a block at a time, so that their weights stay cached across rows.
_L1_BLOCK_BYTES = 16 << 10
# The part of the second-level cache that a block takes, beside the next and the rows.
_L2_BLOCKS = 6
# Each strip of rows reads all the weights, so it is not too short, even if it overflows the cache.
_LEAST_STRIP_TILES = 16
_MOST_STRIP_ROWS = 2048
_LIGHT_BYTES = 32 << 10
_MOST_PREFETCHING_TILES = 48
# Threads that split the rows keep their part of the image from one layer to the next, which is
# worth each reading all the weights unless there are this many columns to a row.
_COLUMNS_PER_ROW = 24
_LEAST_SHARED_PANELS = 4
# Few rows are padded to one of these heights, or to the tile's.
_FEW_ROWS = 1, 2, 4

Range = tuple[Dim, Dim]


@dataclass(frozen=True)
class GemmKernel(TiledProduct):
    # What threads share out. With "either", the sizes choose between panels and tiles of rows.
    split: Literal["batches", "rows", "panels", "either"]
    # Whether a range of rows may end in the middle of a tile.
    ragged: bool = False
    few_rows: tuple[FewRows, ...] = ()

    @classmethod
    def over(
        cls,
        target: Target,
        op: Gemm,
        shape: Shape,
        operands: Sequence[Access],
        epilogue: Expression,
    ) -> GemmKernel:
        """`shape` is the input's, and the operands' leading axes are broadcast to it."""
        x, weights, *parameters = operands
        leading = len(shape) - op.depth_axes
        layouts = [x.strides, weights.strides, *epilogue.layouts]
        batches = coalesce(shape, layouts, [a for a in range(leading) if weights.strides[a] != 0])
        rows = coalesce(shape, layouts, [a for a in range(leading) if weights.strides[a] == 0])
        axes = [*batches, *rows]
        kernel = cls(
            op,
            target.lanes(op.dot.sums),
            tuple(batches.values()),
            tuple(rows.values()),
            shape[leading:],
            x.along([*axes, *range(leading, len(shape))]),
            weights.along([*batches, *range(leading, leading + 3)]),
            parameters[0] if parameters else None,
            epilogue.along([*axes, leading]),
            "batches" if batches else "either",
        )
        if kernel.has_open_rows:
            kernel = replace(kernel, few_rows=kernel._few_rows_for(target))
        if not batches and isinstance(by_panels := kernel._shares_panels, int):
            kernel = replace(kernel, split="panels" if by_panels else "rows")
        return kernel

    @property
    def extents(self) -> dict[str, Dim]:
        panels = dims.ceil_divide(self.op.columns, self.width)
        return {
            "batches": dims.product(self.batches),
            "rows": dims.product(self.rows),
            "panels": panels,
        }

    @property
    def work(self) -> Dim:
        if self.split != "either":
            return self.extents[self.split]
        by_panels, tiles = self._shares_panels, dims.ceil_divide(self.extents["rows"], self.op.rows)
        return dims.maximum(by_panels * self.extents["panels"], (1 - by_panels) * tiles)

    @property
    def granule(self) -> int:
        return self.op.rows if self.split == "rows" else 1

    @property
    def callees(self) -> tuple[Family, ...]:
        return self.few_rows

    def emit(self, body: Body) -> None:
        k, (batches, rows, panels) = body.k, self._ranges(body)
        mode = arithmetic_mode(k, self.op.dot, self.op.rescale)
        with mode, k.loop(*batches, runs=True) as number:
            batch, count = unflatten(number, self.batches), self.extents["rows"]
            if not self.few_rows:
                self._in_tiles(body, batch, rows, panels)
                return
            with k.when(count <= self.op.rows):
                self._in_one_pass(body, batch, panels)
            with k.when(count > self.op.rows):
                self._in_tiles(body, batch, rows, panels)

    def _few_rows_for(self, target: Target) -> tuple[FewRows, ...]:
        """Light weights are in cache however they are read, and not worth more to compile."""
        op, is_light = self.op, (self._weight_bytes < _LIGHT_BYTES) is True
        lower = _FEW_ROWS[:1] if is_light else _FEW_ROWS
        heights = [*(height for height in lower if height < op.rows), op.rows]
        stored = self.weights.dtype
        return few_rows_kernels(op.dot, stored, self.lanes, heights, op.vectors, target.registers)

    @property
    def _shares_panels(self) -> Dim:
        """1 if threads do better to share out panels than rows, and otherwise 0."""
        rows, columns = self.extents["rows"], self.op.columns
        weights_dominate = _is_positive(columns - _COLUMNS_PER_ROW * rows)
        has_panels_to_share = _is_positive(columns + 1 - _LEAST_SHARED_PANELS * self.width)
        is_one_pass = _is_positive(self.op.rows + 1 - rows) if self.few_rows else 0
        return dims.maximum(dims.minimum(weights_dominate, has_panels_to_share), is_one_pass)

    def _ranges(self, body: Body) -> list[Range]:
        """This thread's batches, rows and panels."""
        k = body.k
        ranges: dict[str, Range] = {name: (0, extent) for name, extent in self.extents.items()}
        if self.split != "either":
            return [*(ranges | {self.split: (body.begin, body.end)}).values()]
        by_panels = k.holds(self._shares_panels >= 1)

        def either(yes: Range, no: Range) -> Range:
            pairs = zip(map(k.index, yes), map(k.index, no), strict=True)
            begin, end = (k.symbol(by_panels.select(*pair)) for pair in pairs)
            return begin, end

        last_row = dims.minimum(body.end * self.op.rows, self.extents["rows"])
        rows = either(ranges["rows"], (body.begin * self.op.rows, last_row))
        return [ranges["batches"], rows, either((body.begin, body.end), ranges["panels"])]

    def _in_tiles(self, body: Body, batch: Place, rows: Range, panels: Range) -> None:
        """Each block of panels reads all of its rows, so these are taken a strip at a time."""
        k, height, most = body.k, self.op.rows, self._strip_rows
        if most is None or (self.extents["rows"] <= most) is True:
            self._strip(body, batch, rows, panels, self.extents["rows"])
            return
        count = k.let(rows[1] - rows[0], low=1)
        tiles = dims.ceil_divide(count, k.let(dims.ceil_divide(count, most) * height, low=1))
        step = k.let(tiles * height, height, most)
        with k.loop(*rows, step, runs=True) as first:
            strip = first, k.let(dims.minimum(first + step, rows[1]), low=1)
            self._strip(body, batch, strip, panels, most)

    def _strip(self, body: Body, batch: Place, rows: Range, panels: Range, most: Dim) -> None:
        """There are at `most` this many rows."""
        k, height, block = body.k, self.op.rows, body.k.let(self._block(most), low=1)
        pace = self._pace(body, rows[1] - rows[0], most)
        # The first block leaves each row's surplus for the others. A last tile may reach back.
        keeps = self._strip_rows is not None and isinstance(most, int)
        room = k.stack(i32, height + (typical(most) if keeps else 0)) if self._has_surplus else None
        with k.loop(*panels, block, runs=True) as first:
            last, ahead = dims.minimum(first + block, panels[1]), None
            if pace != 0:
                ahead = Ahead(k.variable(k.index(self._following(batch, last))), pace)
            # Fewer rows than a tile may have been seen to already.
            extent = dims.maximum(self.extents["rows"], height if self.few_rows else 0)
            for start, count in cover(k, *rows, extent, height, self.ragged):
                place = room + (height + start - rows[0]) if room and keeps else room
                tile = self._rows(body, batch, start, count, place)
                with k.when(first <= panels[0] if room and keeps else True):
                    self._find_surplus(body, tile)
                for panel, columns in self._panels(k, first, last):
                    self._tile(body, tile, panel, columns, ahead)

    def _in_one_pass(self, body: Body, batch: Place, panels: Range) -> None:
        """Rows and panels that the called kernel has and the product lacks repeat the last."""
        k, rows = body.k, self.extents["rows"]
        call = FewRowsCall(k, self.few_rows, rows, self._steps, self.weights.strides[-1])
        with k.loop(0, call.height) as number:
            row = unflatten(dims.minimum(number, rows - 1), self.rows)
            call.set_row(number, body.at(self.x, [*batch, *row, 0]))
        with k.loop(*panels, call.panels, runs=True) as first:
            last = k.let(dims.minimum(first + call.panels, panels[1]))
            with k.loop(0, call.panels, runs=True) as number:
                panel = k.let(dims.minimum(first + number, last - 1))
                call.set_panel(number, body.at(self.weights, [*batch, panel, 0, 0]))
                for v, start in enumerate(self._start(body, panel, self.op.vectors)):
                    (call.sums + (number * self.width + v * self.lanes)).store(start)
            call.run()
            with k.loop(0, rows, runs=True) as number:
                room = k.stack(i32, 1) if self._has_surplus else None
                tile = self._rows(body, batch, number, 1, room)
                self._find_surplus(body, tile)
                for panel, columns in self._panels(k, first, last):
                    waiting = call.sums + (number * call.pitch + (panel - first) * self.width)
                    self._finish_in_loop(body, waiting, tile, panel, columns)

    def _panels(self, k: Kernel, first: Dim, last: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Each panel with its columns. The body is generated once more for a narrow last one."""
        full = self.op.columns // self.width
        tail = self.op.columns - full * self.width
        if full != 0:
            with k.loop(first, dims.minimum(last, full), runs=tail == 0) as panel:
                yield panel, self.width
        if tail != 0:
            with k.when(last > full):
                yield full, tail

    @property
    def _most_resident_bytes(self) -> int:
        """Of the input, if it is to stay in cache while the weights go past."""
        return 2 * (self.op.cache_bytes // _L2_BLOCKS)

    @property
    def _strip_rows(self) -> int | None:
        """The most rows in a strip, in whole tiles. None if one block has all the panels."""
        row_bytes = dims.product(self.depth) * self.x.dtype.itemsize
        is_one_block = self._block(self.extents["rows"]) >= self.extents["panels"]
        if is_one_block is True or not isinstance(row_bytes, int):
            return None
        rows = min(self._most_resident_bytes // max(row_bytes, 1), _MOST_STRIP_ROWS)
        return max(rows // self.op.rows, _LEAST_STRIP_TILES) * self.op.rows

    def _block(self, rows: Dim) -> Dim:
        depth = dims.product(self.depth)
        panel_bytes = dims.maximum(depth, 1) * self.width * self.weights.dtype.itemsize
        input_bytes = rows * depth * self.x.dtype.itemsize
        large = self.op.cache_bytes // _L2_BLOCKS
        input_stays = _is_positive(self._most_resident_bytes + 1 - input_bytes)
        room = large - input_stays * (large - _L1_BLOCK_BYTES)
        return dims.maximum(room // panel_bytes, 1)

    def _following(self, batch: Place, panel: Dim) -> Dim:
        """Where a panel's weights begin. One past the last is the next matrix's first."""
        panel_size = dims.product(self.depth[:-1]) * self._steps * self.weights.strides[-1]
        return dot(self.weights.strides[: len(batch)], batch) + panel * panel_size

    def _pace(self, body: Body, rows: Dim, most_rows: Dim) -> Dim:
        """The weights to prefetch per step, so that the next block arrives as this one is done.

        Zero where rows are so many, or weights so few, that waiting for them costs nothing.
        """
        fewest, most = dims.range_of(dims.ceil_divide(most_rows, self.op.rows))
        step = self.width * self.op.dot.group
        if not body.k.target.prefetches or self.weights.strides[-1] != step:
            return 0
        all_bytes = dims.product(self.batches) * self._weight_bytes
        if self.batches and (all_bytes > self.op.cache_bytes // 2) is not True:
            return 0
        # A single tile reads the weights once, and faster without.
        is_few = (all_bytes < _LIGHT_BYTES) is True
        if is_few or most == 1 or fewest > _MOST_PREFETCHING_TILES:
            return 0
        tiles = dims.maximum(dims.ceil_divide(rows, self.op.rows), 1)
        return body.k.let(dims.ceil_divide(step, tiles))


def _is_positive(dim: Dim) -> Dim:
    """1 or 0, as a size that the step works out."""
    return dims.minimum(dims.maximum(dim, 0), 1)
