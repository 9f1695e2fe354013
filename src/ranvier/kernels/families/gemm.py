"""Convolutions and matrix products: a tile of sums in registers, over packed weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from ranvier.codegen import narrow_floats
from ranvier.codegen.kernel import Variable
from ranvier.codegen.target import Target
from ranvier.codegen.values import Ptr, Vec
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Expr, Shape, typical
from ranvier.graph.types import DType, is_float
from ranvier.kernels.expression import Access, Expression
from ranvier.kernels.families.rescale import rescale
from ranvier.kernels.family import Call, Family, cover, nest, unflatten
from ranvier.kernels.machine_ops import Gemm
from ranvier.kernels.views import coalesce

# Panels are taken a block at a time, so that their weights stay cached across rows.
_L1_BLOCK_BYTES = 16 << 10
_L2_BLOCK_BYTES = 160 << 10
# Float sums need this many independent chains to hide the latency of a multiply-add.
_CHAINS = 8
_UNROLLED_PRODUCTS = 36

Place = list[Dim]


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
        # Each thread should read the whole of the smaller operand and a part of the larger.
        by_panels = height < typical(op.columns) >= 4 * op.vectors * lanes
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

    def emit(self, call: Call) -> None:
        k, op = call.k, self.op
        ranges: dict[str, tuple[Dim, Dim]] = {
            name: (0, extent) for name, extent in self.extents.items()
        }
        ranges[self.split] = call.begin, call.end
        full, block = op.columns // self.width, self._block()
        with ExitStack() as scopes:
            if op.rescale or is_float(op.dot.sums):
                scopes.enter_context(k.target.float_mode(k, round_down=op.rescale is not None))
            batch = unflatten(
                scopes.enter_context(k.loop(*ranges["batches"], runs=True)), self.batches
            )
            first = scopes.enter_context(k.loop(*ranges["panels"], block, runs=True))
            last = dims.minimum(first + block, ranges["panels"][1])
            for rows in self._row_tiles(call, *ranges["rows"]):
                places = [[*batch, *row] for row in rows]
                if full != 0:
                    with k.loop(
                        first, dims.minimum(last, full), runs=op.columns == full * self.width
                    ) as panel:
                        self._tile(call, places, panel, self.width)
                if op.columns != full * self.width:
                    with k.when(last > full):
                        self._tile(call, places, full, op.columns - full * self.width)

    def _block(self) -> int:
        depth = typical(dims.product(self.depth))
        input_bytes = typical(self.extents["rows"]) * depth * self.x.dtype.itemsize
        panel_bytes = max(depth, 1) * self.width * self.weights.dtype.itemsize
        budget = _L1_BLOCK_BYTES if input_bytes <= _L2_BLOCK_BYTES else _L2_BLOCK_BYTES
        return max(budget // panel_bytes, 1)

    def _row_tiles(self, call: Call, begin: Dim, end: Dim) -> Iterator[list[Place]]:
        k = call.k
        for start, height in cover(k, begin, end, self.extents["rows"], self.op.rows, self.ragged):
            if self.rows and self.rows[-1] % height == 0:
                *line, column = (k.let(i) for i in unflatten(start, self.rows))
                yield [[*line, column + row] for row in range(height)]
            else:
                places = [unflatten(start + row, self.rows) for row in range(height)]
                # Divide here, and not again for each panel.
                for place in places:
                    for coordinate in place[:-1]:
                        k.index(coordinate)
                yield places

    def _tile(self, call: Call, places: list[Place], panel: Dim, columns: Dim) -> None:
        k, op = call.k, self.op
        vectors = op.vectors if isinstance(columns, Expr) else -(-columns // self.lanes)
        start = [k.constant(0, op.dot.sums, self.lanes)] * vectors
        if self.parameters:
            bias = call.at(self.parameters, [panel, 0, 0])
            start = [(bias + v * self.lanes).load(self.lanes) for v in range(vectors)]
        chains = max(_CHAINS // (len(places) * vectors), 1) if is_float(op.dot.sums) else 1
        sums = [
            [
                [k.variable(first if chain == 0 else first.like(0)) for first in start]
                for _ in places
            ]
            for chain in range(chains)
        ]
        with nest(k, [(0, extent) for extent in self.depth[:-1]]) as taps:
            run: Dim = 0
            for tap, extent in zip(taps, self.depth, strict=False):
                run = run * extent + tap
            inputs = [call.at(self.x, [*place, *taps, 0]) for place in places]
            weights = call.at(self.weights, [*places[0][: len(self.batches)], panel, run, 0])
            for step, chain in self._steps(call, len(places) * vectors, chains):
                self._step(
                    sums[chain],
                    [x + step * op.dot.group for x in inputs],
                    weights + step * self.weights.strides[-1],
                )
        for row, place in enumerate(places):
            totals = [sums[0][row][v].value for v in range(vectors)]
            for others in sums[1:]:
                totals = [
                    total + other.value for total, other in zip(totals, others[row], strict=True)
                ]
            self._finish(call, totals, place, panel, columns)

    def _steps(self, call: Call, products: int, chains: int) -> Iterator[tuple[Dim, int]]:
        """Each step along a run, with the chain of sums that it adds to."""
        k, steps = call.k, dims.ceil_divide(self.depth[-1], self.op.dot.group)
        unroll = max(chains, min(_UNROLLED_PRODUCTS // products, 4), 1)
        if isinstance(steps, int):
            unroll = (
                steps
                if steps <= 2 * unroll - 1
                else next(
                    (n for n in range(unroll, max(chains, 2) - 1, -1) if steps % n == 0), unroll
                )
            )
        whole = steps // max(unroll, 1) * unroll
        if whole != 0:
            with k.loop(0, whole, unroll) as first:
                yield from ((first + step, step % chains) for step in range(unroll))
        if whole != steps:
            with k.loop(whole, steps) as step:
                yield step, 0

    def _step(self, sums: list[list[Variable]], inputs: list[Ptr], weights: Ptr) -> None:
        group, target = self.op.dot.group, weights.k.target
        size = self.lanes * group

        def column(v: int) -> Vec:
            return _widened(
                (weights + v * size).load(size), self.weights.dtype, self.op.dot.weights
            )

        def row(r: int) -> Vec:
            if group == 1:
                return inputs[r].load().splat(self.lanes)
            return target.repeat_group(inputs[r], group, self.lanes)

        # Whichever side is shorter waits in registers while the other streams past.
        if len(sums[0]) <= len(sums):
            held = [column(v) for v in range(len(sums[0]))]
            for r, totals in enumerate(sums):
                x = row(r)
                for total, w in zip(totals, held, strict=True):
                    total.value = target.dot(total.value, x, w)
        else:
            held = [row(r) for r in range(len(sums))]
            for v in range(len(sums[0])):
                w = column(v)
                for totals, x in zip(sums, held, strict=True):
                    totals[v].value = target.dot(totals[v].value, x, w)

    def _finish(
        self, call: Call, totals: list[Vec], place: Place, panel: Dim, columns: Dim
    ) -> None:
        k, first = call.k, panel * self.width
        if isinstance(columns, Expr):
            spilled = k.stack(self.op.dot.sums, self.width)
            for v, total in enumerate(totals):
                (spilled + v * self.lanes).store(total)
            with k.loop(0, columns) as column:
                call.write(
                    self.epilogue,
                    [*place, first + column],
                    len(place),
                    1,
                    (spilled + column).load(),
                )
            return
        for v in range(0, len(totals), 2 if self.op.rescale else 1):
            result, done = totals[v], v * self.lanes
            if self.op.rescale and self.parameters:
                parameters = call.at(self.parameters, [panel, 0, done])
                result = rescale(self.op.rescale, totals[v : v + 2], parameters, self.width)
            lanes = min(result.lanes, columns - done)
            call.write(
                self.epilogue, [*place, first + done], len(place), lanes, result.part(0, lanes)
            )


def _widened(weights: Vec, stored: DType, wanted: DType) -> Vec:
    return (
        narrow_floats.widen(weights, stored)
        if narrow_floats.is_narrow(stored)
        else weights.cast(wanted)
    )
