"""Convolutions and matrix products: a tile of sums in registers, over packed weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Literal, NamedTuple

from ranvier.backends.llvm.body import Body, Place, Tile
from ranvier.backends.llvm.codegen import narrow_floats
from ranvier.backends.llvm.codegen.kernel import Kernel, Variable
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.backends.llvm.families.rescale import arithmetic_mode, rescale
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import cover, nest, sweep, unflatten
from ranvier.backends.llvm.machine_ops import Gemm
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape, typical
from ranvier.graph.types import i16
from ranvier.schedule.expression import Access, Expression
from ranvier.schedule.views import coalesce, dense_strides, dot

# Panels are taken a block at a time, so that their weights stay cached across rows.
_L1_BLOCK_BYTES = 16 << 10
_L2_BLOCK_BYTES = 96 << 10
# This many independent sums hide the latency of a fused multiply-add.
_CHAINS = 8
_UNROLLED_PRODUCTS = 36
_MOST_PREFETCHING_TILES = 48
_STREAMED_BYTES = 512 << 10
_STREAMS = 4
_LEAST_STREAMED_STEPS = 64
_LINE_BYTES = 64


class Rows(NamedTuple):
    """The rows of one tile."""

    height: int
    place: Callable[[Dim], Place]


class Ahead(NamedTuple):
    """Where in the weights prefetching has got to, and how far it moves with each step."""

    position: Variable
    pace: Dim


@dataclass(frozen=True)
class GemmKernel(Family):
    """The axes are batches (where the weights differ), rows, then depth or columns."""

    op: Gemm
    lanes: int
    batches: Shape
    rows: Shape
    depth: Shape
    x: Access
    weights: Access
    parameters: Access | None
    epilogue: Expression
    split: Literal["batches", "rows", "panels"]
    # Whether a range of rows may end in the middle of a tile.
    ragged: bool = False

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
        axes, height = [*batches, *rows], typical(dims.product(rows.values()))
        lanes = target.lanes(op.dot.sums)
        # Threads that split the rows keep their part of the image from one layer to the next, which
        # is worth each reading all the weights unless those are far larger.
        margin = 24 if dims.static_shape(rows.values()) is not None else 6
        by_panels = margin * height < typical(op.columns) >= 4 * op.vectors * lanes
        return cls(
            op,
            lanes,
            tuple(batches.values()),
            tuple(rows.values()),
            shape[leading:],
            x.along([*axes, *range(leading, len(shape))]),
            weights.along([*batches, *range(leading, leading + 3)]),
            parameters[0] if parameters else None,
            epilogue.along([*axes, leading]),
            "batches" if batches else "panels" if by_panels else "rows",
        )

    @property
    def width(self) -> int:
        return self.op.vectors * self.lanes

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
        return self.extents[self.split]

    @property
    def granule(self) -> int:
        return self.op.rows if self.split == "rows" else 1

    def emit(self, body: Body) -> None:
        k, op = body.k, self.op
        ranges: dict[str, tuple[Dim, Dim]] = {name: (0, n) for name, n in self.extents.items()}
        batches, rows, panels = (ranges | {self.split: (body.begin, body.end)}).values()
        full, block = op.columns // self.width, self._block()
        tail, pace = op.columns - full * self.width, self._pace(body, rows[1] - rows[0])
        with ExitStack() as scopes:
            scopes.enter_context(arithmetic_mode(k, op.dot, op.rescale))
            batch = unflatten(scopes.enter_context(k.loop(*batches, runs=True)), self.batches)
            first = scopes.enter_context(k.loop(*panels, block, runs=True))
            last = dims.minimum(first + block, panels[1])
            ahead = None
            if pace != 0:
                ahead = Ahead(k.variable(k.index(last * self.weights.strides[-3])), pace)
            for start, height in cover(k, *rows, self.extents["rows"], op.rows, self.ragged):
                tile = self._rows(body, batch, start, height)
                if full != 0:
                    with k.loop(first, dims.minimum(last, full), runs=tail == 0) as panel:
                        self._tile(body, tile, panel, self.width, ahead)
                if tail != 0:
                    with k.when(last > full):
                        self._tile(body, tile, full, tail, ahead)

    def _block(self) -> int:
        depth, rows = typical(dims.product(self.depth)), self.extents["rows"]
        panel_bytes = max(depth, 1) * self.width * self.weights.dtype.itemsize
        input_bytes = rows * depth * self.x.dtype.itemsize
        input_stays = isinstance(input_bytes, int) and input_bytes <= 2 * _L2_BLOCK_BYTES
        return max((_L1_BLOCK_BYTES if input_stays else _L2_BLOCK_BYTES) // panel_bytes, 1)

    def _pace(self, body: Body, rows: Dim) -> Dim:
        """The weights to prefetch per step, so that the next block arrives as this one is done.

        Zero where rows are so many, or weights so few, that waiting for them costs nothing.
        """
        fewest, most = dims.range_of(dims.ceil_divide(self.extents["rows"], self.op.rows))
        step = self.width * self.op.dot.group
        if not body.k.target.prefetches or self.weights.strides[-1] != step or self.batches:
            return 0
        # A single tile reads the weights once, and faster without.
        is_few = self._weight_bytes < 2 * _L1_BLOCK_BYTES
        if is_few or most == 1 or fewest > _MOST_PREFETCHING_TILES:
            return 0
        tiles = dims.maximum(dims.ceil_divide(rows, self.op.rows), 1)
        return body.k.let(dims.ceil_divide(step, tiles))

    def _prefetch(self, body: Body, ahead: Ahead, steps: int) -> None:
        position, count = ahead.position, steps * ahead.pace
        dtype = self.weights.dtype
        weights = body.pointer(self.weights.slot, dtype) + body.k.symbol(position.value)
        reach = count if isinstance(count, int) else 1
        for offset in range(0, reach, _LINE_BYTES // dtype.itemsize):
            body.k.prefetch(weights + offset)
        position.value = position.value + body.k.index(count)

    def _rows(self, body: Body, batch: Place, start: Dim, height: int) -> Rows:
        if self.rows and self.rows[-1] % height == 0:
            *line, column = (body.k.let(i) for i in unflatten(start, self.rows))
            return Rows(height, lambda row: [*batch, *line, column + row])
        return Rows(height, lambda row: [*batch, *unflatten(start + row, self.rows)])

    def _tile(self, body: Body, tile: Rows, panel: Dim, columns: Dim, ahead: Ahead | None) -> None:
        k, op, places = body.k, self.op, [*map(tile.place, range(tile.height))]
        vectors = op.vectors if isinstance(columns, Expr) else -(-columns // self.lanes)
        start = [k.constant(0, op.dot.sums, self.lanes)] * vectors
        if self.parameters:
            bias = body.at(self.parameters, [panel, 0, 0])
            start = [(bias + v * self.lanes).load(self.lanes) for v in range(vectors)]
        products, group = len(places) * vectors, op.dot.group
        chains = max(_CHAINS // products, 1) if op.dot.is_slow_to_sum else 1
        zeros = [start[0].like(0)] * vectors
        sums = [op.dot.accumulators(zeros if i else start, tile.height) for i in range(chains)]
        with nest(k, [(0, extent) for extent in self.depth[:-1]]) as taps:
            run = dot(taps, dense_strides(self.depth[:-1]))
            inputs = [body.at(self.x, [*place, *taps, 0]) for place in places]
            weights = body.at(self.weights, [*places[0][: len(self.batches)], panel, run, 0])
            for turn in self._turns(k, tile.height, products, chains):
                if ahead and len(turn) == 1:
                    self._prefetch(body, ahead, turn[0][1])
                turns = itertools.cycle(sums)
                for first, count in turn:
                    rows = op.dot.read([x + first * group for x in inputs], self.lanes, count)
                    for step in (first + i for i in range(count)):
                        start_of_step = weights + step * self.weights.strides[-1]
                        next(turns).step(rows, partial(self._weights, start_of_step))
        totals = [
            [reduce(add, (chain.total(row, v) for chain in sums)) for v in range(vectors)]
            for row in range(tile.height)
        ]
        if isinstance(columns, Expr) or body.defers(self.epilogue):
            self._finish_in_loop(body, totals, tile, panel, columns)
        else:
            self._finish_in_registers(body, totals, tile, panel, columns)

    @property
    def _steps(self) -> Dim:
        return dims.ceil_divide(self.depth[-1], self.op.dot.group)

    @property
    def _weight_bytes(self) -> int:
        return typical(dims.product(self.depth) * self.op.columns) * self.weights.dtype.itemsize

    def _turns(
        self, k: Kernel, height: int, products: int, chains: int
    ) -> Iterator[list[tuple[Dim, int]]]:
        """The innermost loop. Each turn takes runs of steps, as (first, count)."""
        steps = self._steps
        is_only_tile = height == 1 or height == self.extents["rows"]
        is_streamed = is_only_tile and self._weight_bytes >= _STREAMED_BYTES and k.target.prefetches
        if not is_streamed or not isinstance(steps, int) or steps < _LEAST_STREAMED_STEPS:
            for run in sweep(k, steps, self._unrolling(k.target, products, chains)):
                yield [run]
            return
        # Memory delivers half as much again from several places at once as from one.
        streams = _STREAMS if height == 1 else _STREAMS // 2
        length, rest = divmod(steps, streams)
        with k.loop(0, length) as step:
            yield [(stream * length + step, 1) for stream in range(streams)]
        if rest:
            yield [(steps - rest, rest)]

    def _unrolling(self, target: Target, products: int, chains: int) -> int:
        """The steps in one turn of the innermost loop, if possible with none left over."""
        if (loaded := target.steps_per_load) > 1:
            # One turn and a rest would make no loop, and LLVM would then hold too much at once.
            is_short = self._steps in range(loaded + 1, 2 * loaded)
            return max(chains, loaded // 2 if is_short else loaded)
        # Given several steps, LLVM spills one sum of a full tile, and many inside a loop of taps.
        is_full = self.op.dot.temporaries and products + 4 >= target.registers
        if is_full and dims.product(self.depth[:-1]) != 1:
            return 1
        most = max(chains, min(_UNROLLED_PRODUCTS // products, 4), 1)
        even = (n for n in range(most, max(chains, 2) - 1, -1) if self._steps % n == 0)
        return next(even, most)

    def _weights(self, start: Ptr, v: int) -> Vec:
        size = self.lanes * self.op.dot.group
        stored = (start + v * size).load(size)
        if narrow_floats.is_narrow(self.weights.dtype):
            return narrow_floats.widen(stored, self.weights.dtype)
        return stored.cast(self.op.dot.weights)

    def _finish_in_registers(
        self, body: Body, totals: list[list[Vec]], tile: Rows, panel: Dim, columns: int
    ) -> None:
        together = body.k.target.finished_together if self.lanes > 1 else 1
        together = 2 if self.op.rescale else together
        for row, sums in enumerate(totals):
            for v in range(0, len(sums), together):
                done = v * self.lanes
                result = self._result(body, sums[v : v + together], panel, done)
                lanes = min(result.lanes, columns - done)
                place = [*tile.place(row), panel * self.width + done]
                body.write(self.epilogue, place, len(place) - 1, lanes, result.part(0, lanes))

    def _finish_in_loop(
        self, body: Body, totals: list[list[Vec]], tile: Rows, panel: Dim, columns: Dim
    ) -> None:
        k, first, rescales = body.k, panel * self.width, self.op.rescale is not None
        waiting = k.stack(self.op.dot.sums, tile.height * self.width)
        for row, sums in enumerate(totals):
            for v, total in enumerate(sums):
                (waiting + (row * self.width + v * self.lanes)).store(total)

        def fetch(row: Dim, column: Dim, lanes: int) -> Vec:
            start = waiting + (row * self.width + column)
            if not rescales:
                return start.load(lanes)
            sums = [(start + done).load(self.lanes) for done in range(0, lanes, self.lanes)]
            return self._result(body, sums, panel, column).part(0, lanes)

        dtype = i16 if rescales else self.op.dot.sums
        results = Tile(tile.height, columns, dtype, lambda row: [*tile.place(row), first], fetch)
        body.write_tile(self.epilogue, results)

    def _result(self, body: Body, sums: list[Vec], panel: Dim, column: Dim) -> Vec:
        """Neighbouring vectors of sums as one vector of results."""
        if not self.op.rescale or not self.parameters:
            return concatenate(sums)
        parameters = body.at(self.parameters, [panel, 0, column])
        return concatenate(
            [
                rescale(self.op.rescale, sums[v : v + 2], parameters + v * self.lanes, self.width)
                for v in range(0, len(sums), 2)
            ]
        )
