"""Products with packed weights, for any number of rows.

Sums in integers cannot cross a block, so a tile of them would leave its registers every few steps
anyway. The weights stay there instead: a run of them is unpacked once, and every row of a band goes
past it, adding its scaled sums to totals in the first cache. So one loop serves a single row, which
waits for memory, and a prompt, which pays next to nothing for the unpacking. Each row goes through
the same instructions whatever the others are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.backends.llvm.block_ops import BAND, BlockGemm, StageRows
from ranvier.backends.llvm.body import Body, Tile
from ranvier.backends.llvm.codegen.block_dots import WORD_BITS
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.families.reduce import fold_lanes
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import sweep, unflatten
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import DType, f32, i32, u8, u32
from ranvier.ops.blocks import LEAST_PEAK, PEAK_STEPS
from ranvier.schedule.expression import Expression
from ranvier.schedule.views import coalesce

# This many rows go side by side, so that no product waits for the one before.
_ROWS_TOGETHER = 2
# About what memory delivers while it answers one request, when the machine is busy.
_PREFETCH_BYTES = 6144
_LINE_BYTES = 64
_MAGNITUDE = (1 << 31) - 1


@dataclass(frozen=True)
class Staging(Family):
    """The input and the records are dense, in slots 1 and 2."""

    op: StageRows
    dtype: DType
    rows: Dim
    depth: Dim

    @property
    def work(self) -> Dim:
        return self.rows

    def emit(self, body: Body) -> None:
        k, op = body.k, self.op
        with k.loop(body.begin, body.end, runs=True) as row:
            first = k.let(row // BAND * BAND)
            pitch = k.let(dims.minimum(self.rows - first, BAND)) * op.record_bytes
            before = first * (self.depth // op.run_length) + k.let(row - first)
            records = body.pointer(2, u8) + before * op.record_bytes
            with k.loop(0, self.depth // op.block) as block:
                x = body.pointer(1, self.dtype) + (row * self.depth + block * op.block)
                peak = self._peak(x) if self.dtype == f32 != op.dot.inputs else None
                with k.loop(0, op.block // op.run_length) as run:
                    record = records + (block * (op.block // op.run_length) + run) * pitch
                    self._write(record, x + run * op.run_length, peak)

    def _peak(self, block: Ptr) -> Vec:
        """As integers, magnitudes keep their order, and NaN is the largest."""
        k, run = block.k, self.op.run_length
        largest = k.variable(k.constant(LEAST_PEAK, f32, run).bitcast(i32))
        with k.loop(0, self.op.block, run) as start:
            largest.value = largest.value.maximum((block + start).of(i32).load(run) & _MAGNITUDE)
        return fold_lanes("max", largest.value).bitcast(f32)

    def _write(self, record: Ptr, source: Ptr, peak: Vec | None) -> None:
        k, op, x = record.k, self.op, source.load(self.op.run_length)
        if op.dot.inputs == f32:
            record.of(f32).store(x)
            return
        if peak:
            # The difference makes an infinite step NaN.
            x, step = k.target.round_to_int32(x * (PEAK_STEPS / peak)), peak / PEAK_STEPS
            step = step + (peak - peak)
        else:
            x, step = x.cast(i32), k.constant(1, f32)
        record.of(op.dot.inputs).store(x.cast(op.dot.inputs).shuffle(op.dot.order(op.run_length)))
        tail = (record + op.input_bytes).of(i32)
        tail.store(fold_lanes("add", x) * -op.centre)
        (tail + 1).of(f32).store(step)


class _Strip(NamedTuple):
    """One vector of a panel's columns, for one run of depth."""

    steps: list[Vec]
    scales: Vec
    zero_points: Vec | None


@dataclass(frozen=True)
class BlockProduct(Family):
    """The records and the weights are in slots 1 and 2. A unit of work is a panel for a band."""

    op: BlockGemm
    rows: Shape
    blocks: Dim
    epilogue: Expression

    @classmethod
    def over(cls, op: BlockGemm, blocks: Dim, epilogue: Expression) -> BlockProduct:
        *outer, columns = op.shape
        rows = coalesce(op.shape, epilogue.layouts, range(len(outer)))
        merged = BlockGemm(op.rows, op.panels, (*rows.values(), columns))
        return cls(merged, merged.shape[:-1], blocks, epilogue.along([*rows, len(outer)]))

    @property
    def work(self) -> Dim:
        return dims.ceil_divide(dims.product(self.rows), BAND) * self._panels

    @property
    def _panels(self) -> Dim:
        return dims.ceil_divide(self.op.shape[-1], self.op.panels.width)

    def emit(self, body: Body) -> None:
        k, stage, layout = body.k, self.op.rows, self.op.panels
        lanes, runs = k.target.lanes(f32), stage.block // stage.run_length
        totals = k.stack(f32, BAND * layout.width)
        if k.target.prefetches:
            self._prefetch_start(body)
        with k.loop(body.begin, body.end, runs=True) as unit:
            band = k.let(unit // self._panels)
            panel, first = k.let(unit - band * self._panels), band * BAND
            height = k.let(dims.minimum(dims.product(self.rows) - first, BAND), 1, BAND)
            records = body.pointer(1, u8) + first * self.blocks * runs * stage.record_bytes
            with k.loop(0, height, runs=True) as row:
                (totals + row * layout.width).store(k.constant(0, f32, layout.width))
            with k.loop(0, self.blocks) as block, k.loop(0, runs) as run:
                position = (panel * self.blocks + block) * layout.block_bytes
                self._prefetch(body, position, run, runs)
                weights = body.pointer(2, u8) + position
                strips = [self._strip(weights, run, at) for at in range(0, layout.width, lanes)]
                line = records + (block * runs + run) * height * stage.record_bytes
                for top, count in sweep(k, height, _ROWS_TOGETHER):
                    inputs = [line + (top + i) * stage.record_bytes for i in range(count)]
                    self._add(totals + top * layout.width, inputs, strips)
            self._finish(body, totals, first, height, panel)

    def _prefetch_start(self, body: Body) -> None:
        """One row's product takes microseconds, so its first misses must not come one by one.

        The records may be in the cache of the thread that staged them.
        """
        k, stage = body.k, self.op.rows
        row_bytes = self.blocks * (stage.block // stage.run_length) * stage.record_bytes
        panel_bytes = self.blocks * self.op.panels.block_bytes
        for start, nbytes in (
            (body.pointer(1, u8), row_bytes),
            (body.pointer(2, u8) + body.begin % self._panels * panel_bytes, _PREFETCH_BYTES),
        ):
            with k.loop(0, dims.minimum(nbytes, _PREFETCH_BYTES), _LINE_BYTES) as offset:
                k.prefetch(start + offset, soon=True)

    def _prefetch(self, body: Body, position: Dim, run: Dim, runs: int) -> None:
        """The weights are one stream, which memory delivers faster than several short ones."""
        k, block_bytes = body.k, self.op.panels.block_bytes
        if not k.target.prefetches:
            return
        share = -(-block_bytes // runs)
        end = k.let(dims.minimum(body.end, self._panels)) * self.blocks * block_bytes
        ahead = k.let(dims.minimum(position + run * share + _PREFETCH_BYTES, end))
        for offset in range(0, share, _LINE_BYTES):
            k.prefetch(body.pointer(2, u8) + (ahead + offset), soon=True)

    def _strip(self, block: Ptr, run: Dim, column: int) -> _Strip:
        layout, dot, lanes = self.op.panels, self.op.rows.dot, block.k.target.lanes(f32)
        scales = ((block + layout.scales_at).of(layout.scales) + column).load(lanes)
        scales = scales.cast(f32) if scales.is_float else (scales.cast(u32) << 16).bitcast(f32)
        zeros = None
        if layout.zero_points is not None:
            zeros = ((block + layout.zero_points_at).of(layout.zero_points) + column).load(lanes)
            zeros = zeros if zeros.is_float else zeros.cast(i32) - dot.lowering
        count = self.op.rows.run_length * dot.bits // WORD_BITS
        codes = block.of(u32) + (run * count * layout.width + column)
        words = ((codes + i * layout.width).load(lanes) for i in range(count))
        steps = [w for word in words for w in dot.unpack(word, zeros or self.op.rows.centre)]
        return _Strip(steps, scales, zeros)

    def _add(self, totals: Ptr, records: Sequence[Ptr], strips: Sequence[_Strip]) -> None:
        """Add one run's share to the totals of these rows."""
        k, stage, lanes = totals.k, self.op.rows, strips[0].scales.lanes
        dot, count = stage.dot, len(strips[0].steps)
        inputs = [
            k.target.repeat_groups(r.of(dot.inputs), dot.group, lanes, count) for r in records
        ]
        starts = [[self._start(record, strip) for strip in strips] for record in records]
        sums = [[*row] for row in starts]
        for step in range(count):
            multiply = dot.add if step else dot.begin
            for row, x in enumerate(map(next, inputs)):
                for v, strip in enumerate(strips):
                    sums[row][v] = multiply(sums[row][v], x, strip.steps[step])
        for row, record in enumerate(records):
            for v, strip in enumerate(strips):
                place = totals + (row * len(strips) + v) * lanes
                term, factor = dot.finish(starts[row][v], sums[row][v]), strip.scales
                if dot.inputs != f32:
                    term, factor = term * factor, (record + stage.input_bytes + 4).of(f32).load()
                place.store(term.multiply_add(factor, place.load(lanes)))

    def _start(self, record: Ptr, strip: _Strip) -> Vec:
        """What the weights' zero points add to a sum of integers."""
        if self.op.rows.dot.inputs == f32:
            return strip.scales.like(0)
        offset = (record + self.op.rows.input_bytes).of(i32).load().splat(strip.scales.lanes)
        return offset * strip.zero_points if strip.zero_points else offset

    def _finish(self, body: Body, totals: Ptr, first: Dim, height: Dim, panel: Dim) -> None:
        k, width = body.k, self.op.panels.width
        full, rest = self.op.shape[-1] // width, self.op.shape[-1] % width

        def fetch(row: Dim, column: Dim, lanes: int) -> Vec:
            return (totals + (row * width + column)).load(lanes)

        def place(row: Dim) -> list[Dim]:
            return [*unflatten(first + row, self.rows), panel * width]

        if full != 0:
            with k.when(rest == 0 or panel < full):
                body.write_tile(self.epilogue, Tile(height, width, f32, place, fetch))
        if rest != 0:
            with k.when(full == 0 or panel >= full):
                body.write_tile(self.epilogue, Tile(height, rest, f32, place, fetch))
