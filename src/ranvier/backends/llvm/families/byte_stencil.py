"""Depthwise convolutions of bytes, three rows high: one instruction sums a column of the window.

Each column is interleaved once, and stays in registers while the window passes over it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from ranvier.backends.llvm.body import Body, Place, Tile
from ranvier.backends.llvm.codegen import quads
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Vec, concatenate
from ranvier.backends.llvm.families.rescale import rescale_quad
from ranvier.backends.llvm.families.stencil import StencilKernel
from ranvier.backends.llvm.machine_ops import Stencil
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import i32
from ranvier.ops.movement import concrete
from ranvier.schedule.expression import Access

_PARTS = range(4)
# A longer tile shares more columns, unless windows skip some.
_MOST_PIXELS, _MOST_STRIDED_PIXELS = 7, 4


def stencil_family(op: Stencil) -> type[StencilKernel]:
    is_of_bytes = isinstance(op.combine, Dot) and op.combine.group == len(_PARTS)
    return ByteStencil if is_of_bytes else StencilKernel


@dataclass(frozen=True)
class ByteStencil(StencilKernel):
    @staticmethod
    def _most_pixels(target: Target, op: Stencil, x: Access) -> int:
        _, _, across, _, along, _ = x.strides
        return _MOST_PIXELS if across == along else _MOST_STRIDED_PIXELS

    def _tile(self, body: Body, corner: list[Dim], piece: Dim, count: int) -> None:
        (image, row, column, channel), size = corner, self.op.piece

        def place(pixel: Dim) -> Place:
            return image, row, column + pixel, channel

        results = self._pixels(body, corner, piece, count)
        if not body.defers(self.epilogue):
            for pixel, result in results:
                body.write(self.epilogue, place(pixel), 3, size, result)
            return
        waiting = body.k.stack(self.op.rescale.dtype if self.op.rescale else i32, count * size)
        for pixel, result in results:
            (waiting + pixel * size).store(result)
        body.write_tile(self.epilogue, Tile.stored(waiting, count, size, place))

    def _pixels(
        self, body: Body, corner: list[Dim], piece: Dim, count: int
    ) -> Iterator[tuple[int, Vec]]:
        """Each pixel's number and results, emitted only as they are asked for."""
        assert self.weights
        (image, row, column, channel), op = corner, self.op
        (width,), lanes = concrete(self.shape[4:5]), op.piece * op.fold
        origin = body.at(self.x, [image, row, column, 0, 0, channel])
        _, _, across, down, along, _ = self.x.strides
        starts = [body.at(self.weights, [piece, 0, x, 0]) for x in range(width)]

        @cache
        def weights(x: int) -> list[Vec]:
            return [(starts[x] + part * lanes).load(lanes) for part in _PARTS]

        @cache
        def operands(offsets: Shape) -> list[Vec]:
            rows = [
                concatenate([(origin + (offset + y * down)).load(op.piece) for offset in offsets])
                for y in range(3)
            ]
            return quads.interleave([*rows, rows[-1]])

        # The pixels of one vector lie far apart, so that the next vector has their neighbours.
        vectors = -(-count // op.fold)
        for first in range(vectors):
            pixels = range(first, first + op.fold * vectors, vectors)
            totals = self._start(body, piece)
            for x in range(width):
                inputs = operands(tuple(min(p, count - 1) * across + x * along for p in pixels))
                totals = [*map(body.k.target.dot, totals, inputs, weights(x))]
            if not op.rescale:
                # An epilogue that requantizes needs the registers that would keep them.
                weights.cache_clear()
            parts = self._result(body, totals, piece).split(op.piece)
            yield from ((p, part) for p, part in zip(pixels, parts, strict=True) if p < count)

    def _start(self, body: Body, piece: Dim) -> list[Vec]:
        lanes = self.op.piece * self.op.fold // len(_PARTS)
        if not self.parameters:
            return [body.k.constant(0, i32, lanes) for _ in _PARTS]
        return [body.at(self.parameters, [piece, 0, part * lanes]).load(lanes) for part in _PARTS]

    def _result(self, body: Body, totals: Sequence[Vec], piece: Dim) -> Vec:
        if not self.op.rescale or not self.parameters:
            return quads.in_order(totals)
        parameters = body.at(self.parameters, [piece, 0, 0])
        return rescale_quad(self.op.rescale, totals, parameters, self.op.piece * self.op.fold)
