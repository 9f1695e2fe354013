"""One tile of a matrix product: sums in registers over packed weights, and then their epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple

from ranvier.backends.llvm.body import Body, Place, Tile
from ranvier.backends.llvm.codegen import narrow_floats
from ranvier.backends.llvm.codegen.dots import Accumulators, CrossedDot
from ranvier.backends.llvm.codegen.kernel import Kernel, Variable
from ranvier.backends.llvm.codegen.values import Ptr, Vec, concatenate
from ranvier.backends.llvm.families.few_rows import load_weights
from ranvier.backends.llvm.families.rescale import rescale, rescale_rows
from ranvier.backends.llvm.families.sums import LongSums
from ranvier.backends.llvm.families.surplus import surplus
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import nest, sweep, unflatten
from ranvier.backends.llvm.machine_ops import FILLER, Gemm
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape
from ranvier.graph.types import i8, i16, is_float
from ranvier.schedule.expression import Access, Expression
from ranvier.schedule.views import dense_strides, dot

# This many independent sums hide the latency of a fused multiply-add.
_CHAINS = 8
_UNROLLED_PRODUCTS = 36
_STREAMED_BYTES = 512 << 10
_STREAMS = 4
_LEAST_STREAMED_STEPS = 64
_LINE_BYTES = 64


class Rows(NamedTuple):
    """The rows of one tile."""

    height: int
    place: Callable[[Dim], Place]
    # What every sum of each row has too much: see `families.surplus`.
    surplus: Ptr | None

    def corrected(self, row: Dim, sums: list[Vec]) -> list[Vec]:
        if self.surplus is None:
            return sums
        surplus = (self.surplus + row).load().splat(sums[0].lanes)
        return [total - surplus for total in sums]


class Steps(NamedTuple):
    first: Dim
    length: int


class Ahead(NamedTuple):
    """Where in the weights prefetching has got to, and how far it moves with each step."""

    position: Variable
    pace: Dim


@dataclass(frozen=True)
class TiledProduct(Family):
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

    @property
    def width(self) -> int:
        return self.op.vectors * self.lanes

    @property
    def has_open_rows(self) -> bool:
        """Whether this is a matrix product whose rows are counted only as it runs."""
        return len(self.depth) == 1 and dims.static_shape(self.rows) is None

    def _prefetch(self, body: Body, ahead: Ahead, steps: int) -> None:
        position, count = ahead.position, steps * ahead.pace
        dtype = self.weights.dtype
        weights = body.pointer(self.weights.slot, dtype) + body.k.symbol(position.value)
        reach = count if isinstance(count, int) else 1
        for offset in range(0, reach, _LINE_BYTES // dtype.itemsize):
            body.k.prefetch(weights + offset)
        position.value = position.value + body.k.index(count)

    @property
    def _has_surplus(self) -> bool:
        return self.op.is_lifted or isinstance(self.op.dot, CrossedDot)

    def _rows(self, body: Body, batch: Place, start: Dim, height: int, room: Ptr | None) -> Rows:
        """`room` is for their surplus, which `_find_surplus` works out."""
        if self.rows and self.rows[-1] % height == 0:
            *line, column = (body.k.let(i) for i in unflatten(start, self.rows))
            return Rows(height, lambda row: [*batch, *line, column + row], room)
        return Rows(height, lambda row: [*batch, *unflatten(start + row, self.rows)], room)

    def _find_surplus(self, body: Body, tile: Rows) -> None:
        if tile.surplus is None:
            return
        times = partial(surplus, body, self.x, [*map(tile.place, range(tile.height))], self.depth)
        if self.op.is_lifted and self.parameters:
            last_row = self.op.rescale.rows if self.op.rescale else 1
            lift = body.at(self.parameters, [0, last_row, 0]).load().cast(i8)
            tile.surplus.store(times(lambda inputs: lift.splat(inputs.lanes)))
        else:
            tile.surplus.store(times(CrossedDot.partners))

    def _tile(self, body: Body, tile: Rows, panel: Dim, columns: Dim, ahead: Ahead | None) -> None:
        op = self.op
        vectors = op.vectors if isinstance(columns, Expr) else -(-columns // self.lanes)
        totals = self._sums(body, tile, panel, vectors, ahead)
        if op.has_fillers:
            totals = self._without_fillers(body, totals, tile, panel)
        if isinstance(columns, Expr) or body.defers(self.epilogue):
            waiting = body.k.stack(op.dot.sums, tile.height * self.width)
            for row, sums in enumerate(totals):
                for v, total in enumerate(sums):
                    (waiting + (row * self.width + v * self.lanes)).store(total)
            self._finish_in_loop(body, waiting, tile, panel, columns)
        else:
            self._finish_in_registers(body, totals, tile, panel, columns)

    def _start(self, body: Body, panel: Dim, vectors: int) -> list[Vec]:
        """Integers start from the bias. A large one would cost each float term its low bits."""
        if not self.parameters or is_float(self.op.dot.sums):
            return [body.k.constant(0, self.op.dot.sums, self.lanes)] * vectors
        bias = body.at(self.parameters, [panel, 0, 0])
        return [(bias + v * self.lanes).load(self.lanes) for v in range(vectors)]

    def _sums(
        self, body: Body, tile: Rows, panel: Dim, vectors: int, ahead: Ahead | None
    ) -> list[list[Vec]]:
        k, dot, places = body.k, self.op.dot, [*map(tile.place, range(tile.height))]
        start, products = self._start(body, panel, vectors), tile.height * vectors
        # With open rows, the order of a sum must not depend on the tile.
        may_interleave = dot.is_slow_to_sum and not self.has_open_rows
        count = max(_CHAINS // products, 1) if may_interleave else 1
        zeros = [start[0].like(0)] * vectors
        chains = [dot.accumulators(zeros if i else start, tile.height) for i in range(count)]
        long_sums = self._long_sums([total for chain in chains for total in chain.registers])
        runs, blocks = self._runs(body, places, panel), long_sums.blocks(self._steps)
        with runs as (inputs, weights), blocks as (block, length):
            for turn in self._turns(k, length, tile.height, products, len(chains)):
                if ahead and len(turn) == 1:
                    self._prefetch(body, ahead, turn[0].length)
                parts = [Steps(block + first, count) for first, count in turn]
                self._multiply(chains, inputs, weights, parts)
        long_sums.finish()
        return [
            [reduce(add, (chain.total(row, v) for chain in chains)) for v in range(vectors)]
            for row in range(tile.height)
        ]

    def _long_sums(self, registers: Sequence[Variable]) -> LongSums:
        return LongSums(registers, dims.product(self.depth[:-1]) * self._steps)

    @contextmanager
    def _runs(
        self, body: Body, places: Sequence[Place], panel: Dim
    ) -> Iterator[tuple[list[Ptr], Ptr]]:
        """The loops over the runs of the depth: where each row's begins, and the weights'."""
        with nest(body.k, [(0, extent) for extent in self.depth[:-1]]) as taps:
            run, batch = dot(taps, dense_strides(self.depth[:-1])), places[0][: len(self.batches)]
            inputs = [body.at(self.x, [*place, *taps, 0]) for place in places]
            # LLVM may add up unrelated addresses anew in each step, and then spills the sums.
            if isinstance(inputs[-1].offset - inputs[0].offset, Expr):
                inputs = [start.worked_out() for start in inputs]
            yield inputs, body.at(self.weights, [*batch, panel, run, 0])

    def _multiply(
        self, chains: list[Accumulators], inputs: list[Ptr], weights: Ptr, parts: list[Steps]
    ) -> None:
        dot, turns = self.op.dot, itertools.cycle(chains)
        for first, count in parts:
            rows = dot.read([x + first * dot.group for x in inputs], self.lanes, count)
            for step in range(count):
                next(turns).step(rows, partial(self._weights, weights, first + step))

    def _without_fillers(
        self, body: Body, totals: list[list[Vec]], tile: Rows, panel: Dim
    ) -> list[list[Vec]]:
        """A filler times a NaN or an infinity is NaN, so sums that are NaN are done again."""
        k, vectors = body.k, len(totals[0])
        results = [[k.variable(total) for total in sums] for sums in totals]
        with k.when(k.target.any(_sum_by_halves([*itertools.chain(*totals)]).is_nan())):
            exact = k.stack(self.op.dot.sums, tile.height * self.width)
            for row, sums in enumerate(totals):
                for v, total in enumerate(sums):
                    (exact + (row * self.width + v * self.lanes)).store(total)
            with k.loop(0, tile.height) as number:
                again = self._sums_of_real_weights(body, tile.place(number), panel, vectors)
                for v, total in enumerate(again):
                    place = exact + (number * self.width + v * self.lanes)
                    first = place.load(self.lanes)
                    place.store(first.is_nan().select(total, first))
            for row, registers in enumerate(results):
                for v, register in enumerate(registers):
                    register.value = (exact + (row * self.width + v * self.lanes)).load(self.lanes)
        return [[register.value for register in registers] for registers in results]

    def _sums_of_real_weights(self, body: Body, row: Place, panel: Dim, vectors: int) -> list[Vec]:
        k, bits = body.k, narrow_floats.bits_type(self.op.dot.weights)
        totals = [k.variable(zero) for zero in self._start(body, panel, vectors)]
        long_sums = self._long_sums(totals)
        with self._runs(body, [row], panel) as ((x,), weights), k.loop(0, self._steps) as step:
            long_sums.make_room(1)
            for v, total in enumerate(totals):
                weight = self._weights(weights, step, v)
                is_filler = weight.bitcast(bits).compare("==", weight.like(FILLER).bitcast(bits))
                factor = is_filler.select(0, (x + step).load())
                total.value = factor.multiply_add(weight, total.value)
        long_sums.finish()
        return [total.value for total in totals]

    @property
    def _steps(self) -> Dim:
        return dims.ceil_divide(self.depth[-1], self.op.dot.group)

    @property
    def _weight_bytes(self) -> Dim:
        return dims.product(self.depth) * self.op.columns * self.weights.dtype.itemsize

    def _turns(
        self, k: Kernel, steps: Dim, height: int, products: int, chains: int
    ) -> Iterator[list[Steps]]:
        """The innermost loop. Each turn takes one or more runs of steps."""
        is_only_tile = height in (1, dims.product(self.rows)) and not self.has_open_rows
        is_heavy = (self._weight_bytes >= _STREAMED_BYTES) is True
        is_deep = (self._steps >= _LEAST_STREAMED_STEPS) is True
        if not (is_only_tile and is_heavy and is_deep and k.target.prefetches):
            for run in sweep(k, steps, self._unrolling(k, products, chains)):
                yield [Steps(*run)]
            return
        # Memory delivers half as much again from several places at once as from one.
        streams = _STREAMS if height == 1 else _STREAMS // 2
        length = steps // streams
        with k.loop(0, length) as step:
            yield [Steps(stream * length + step, 1) for stream in range(streams)]
        if steps % streams != 0:
            with k.loop(streams * length, steps) as step:
                yield [Steps(step, 1)]

    def _unrolling(self, k: Kernel, products: int, chains: int) -> int:
        """The steps in one turn of the innermost loop, if possible with none left over."""
        if (loaded := self.op.dot.steps_per_load(k)) > 1:
            # One turn and a rest would make no loop, and LLVM would then hold too much at once.
            is_short = self._steps in range(loaded + 1, 2 * loaded)
            return max(chains, loaded // 2 if is_short else loaded)
        # Given several steps, LLVM spills sums of a full tile.
        is_full = self.op.dot.temporaries and products + 4 >= k.target.registers
        if is_full or isinstance(self.op.dot, CrossedDot):
            return 1
        most = max(chains, min(_UNROLLED_PRODUCTS // products, 4), 1)
        even = (n for n in range(most, max(chains, 2) - 1, -1) if self._steps % n == 0)
        return next(even, most)

    def _weights(self, run: Ptr, step: Dim, vector: int) -> Vec:
        start = run + step * self.weights.strides[-1]
        return load_weights(self.op.dot, self.weights.dtype, start, self.lanes, vector)

    def _finish_in_registers(
        self, body: Body, totals: list[list[Vec]], tile: Rows, panel: Dim, columns: int
    ) -> None:
        together = body.k.target.finished_together if self.lanes > 1 else 1
        # Two pairs of results narrow to one vector of bytes.
        together = (4 if self.epilogue.dtype.itemsize == 1 else 2) if self.op.rescale else together
        totals = [tile.corrected(row, sums) for row, sums in enumerate(totals)]
        if (
            self.op.rescale
            and len(totals[0]) % 2
            and body.k.target.has_vectors_of(self.epilogue.dtypes)
        ):
            self._finish_odd_vector(body, totals, tile, panel, columns)
        for row, sums in enumerate(totals):
            for v in range(0, len(sums), together):
                done = v * self.lanes
                result = self._result(body, sums[v : v + together], panel, done)
                lanes = min(result.lanes, columns - done)
                place = [*tile.place(row), panel * self.width + done]
                body.write(self.epilogue, place, len(place) - 1, lanes, result.part(0, lanes))

    def _finish_odd_vector(
        self, body: Body, totals: list[list[Vec]], tile: Rows, panel: Dim, columns: int
    ) -> None:
        """Take the last vectors of each two rows out of `totals`, and rescale them as a pair."""
        assert self.op.rescale and self.parameters
        done = (len(totals[0]) - 1) * self.lanes
        parameters = body.at(self.parameters, [panel, 0, done])
        for first in range(0, tile.height - 1, 2):
            rows = first, first + 1
            sums = [totals[row].pop() for row in rows]
            result = rescale_rows(self.op.rescale, sums, parameters, self.width, columns - done)
            places = [[*tile.place(row), panel * self.width + done] for row in rows]
            body.write_rows(self.epilogue, places, result)

    def _finish_in_loop(
        self, body: Body, waiting: Ptr, tile: Rows, panel: Dim, columns: Dim
    ) -> None:
        first, rescales = panel * self.width, self.op.rescale is not None

        def fetch(row: Dim, column: Dim, lanes: int) -> Vec:
            start = waiting + (row * self.width + column)
            if not rescales:
                return self._result(body, tile.corrected(row, [start.load(lanes)]), panel, column)
            sums = [(start + done).load(self.lanes) for done in range(0, lanes, self.lanes)]
            return self._result(body, tile.corrected(row, sums), panel, column).part(0, lanes)

        dtype = i16 if rescales else self.op.dot.sums
        results = Tile(tile.height, columns, dtype, lambda row: [*tile.place(row), first], fetch)
        body.write_tile(self.epilogue, results)

    def _result(self, body: Body, sums: list[Vec], panel: Dim, column: Dim) -> Vec:
        """Neighbouring vectors of sums as one vector of results."""
        if not self.parameters:
            return concatenate(sums)
        parameters = body.at(self.parameters, [panel, 0, column])
        if not self.op.rescale:
            joined = concatenate(sums)
            return joined + parameters.load(joined.lanes) if joined.is_float else joined
        return concatenate(
            [
                rescale(self.op.rescale, sums[v : v + 2], parameters + v * self.lanes, self.width)
                for v in range(0, len(sums), 2)
            ]
        )


def _sum_by_halves(terms: Sequence[Vec]) -> Vec:
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    return _sum_by_halves(terms[:middle]) + _sum_by_halves(terms[middle:])
