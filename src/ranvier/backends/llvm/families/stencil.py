"""Depthwise convolutions and pools: a vector of channels for a few pixels at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ranvier.backends.llvm import arithmetic
from ranvier.backends.llvm.body import Body, Place, Tile
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.kernel import Variable
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Vec, concatenate
from ranvier.backends.llvm.families.rescale import arithmetic_mode, rescale
from ranvier.backends.llvm.families.sums import LongSums
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import cover, nest, unflatten
from ranvier.backends.llvm.machine_ops import Stencil
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape
from ranvier.graph.types import is_float
from ranvier.ops.reduction import identity
from ranvier.schedule.expression import Access, Expression

_UNROLLED_TAPS = 9
_MOST_PIXELS = 8


class Tap(NamedTuple):
    row: int
    column: int
    # A tap that only fills up its group repeats another.
    counts: bool = True


class Taps(NamedTuple):
    """A window as `blocks` repeats of an unrolled block, whose taps are taken in `groups`."""

    blocks: tuple[int, int]
    block: tuple[int, int]
    groups: tuple[tuple[Tap, ...], ...]


def arrange_taps(height: int, width: int, group: int) -> Taps:
    """Group taps down a column where possible: neighbouring pixels then share the operand."""
    columns = max(n for n in range(1, min(width, _UNROLLED_TAPS) + 1) if width % n == 0)
    rows = height if height * width <= _UNROLLED_TAPS else 1
    stacked = rows if (rows, group) == (3, 4) else rows // group * group
    groups = [
        tuple(Tap(min(y, rows - 1), x, counts=y < rows) for y in range(top, top + group))
        for top in range(0, stacked, group)
        for x in range(columns)
    ]
    rest = [(y, x) for y in range(stacked, rows) for x in range(columns)]
    for start in range(0, len(rest), group):
        # Reaching back for the filling gives an operand that the next pixel needs anyway.
        first = max(min(start, len(rest) - group), 0)
        members, last = range(first, first + group), len(rest) - 1
        groups.append(tuple(Tap(*rest[min(i, last)], counts=start <= i <= last) for i in members))
    return Taps((height // rows, width // columns), (rows, columns), tuple(groups))


@dataclass(frozen=True)
class StencilKernel(Family):
    """`shape` is that of `Windows`. The weights are (pieces, blocks, groups, lanes * group)."""

    op: Stencil
    shape: Shape
    pixels: int
    x: Access
    weights: Access | None
    parameters: Access | None
    epilogue: Expression

    @classmethod
    def over(
        cls,
        target: Target,
        op: Stencil,
        shape: Shape,
        operands: Sequence[Access],
        epilogue: Expression,
    ) -> StencilKernel:
        x, weights, parameters = [*operands, None, None][:3]
        assert x is not None
        most = cls._most_pixels(target, op, x)
        width, pixels = shape[2] // op.fold, most
        if isinstance(width, int):
            # Each tile also pays to load its weights and its first columns.
            choices = range(max(min(most, width), 1), 0, -1)
            pixels = min(choices, key=lambda n: math.ceil(width / n) * (n + 1))
        return cls(op, shape, pixels, x, weights, parameters, epilogue)

    @staticmethod
    def _most_pixels(target: Target, op: Stencil, x: Access) -> int:
        is_paired = isinstance(op.combine, Dot) and not is_float(op.combine.sums)
        return target.paired_pixels if is_paired else _MOST_PIXELS

    @property
    def work(self) -> Dim:
        return self.shape[0] * self.shape[1]

    def emit(self, body: Body) -> None:
        k, op = body.k, self.op
        width, channels = self.shape[2], self.shape[5]
        with ExitStack() as scopes:
            if isinstance(op.combine, Dot):
                scopes.enter_context(arithmetic_mode(k, op.combine, op.rescale))
            line = scopes.enter_context(k.loop(body.begin, body.end, runs=True))
            image, row = (
                (0, line) if self.shape[0] == 1 else map(k.let, unflatten(line, self.shape[:2]))
            )
            for column, count in cover(k, 0, width, width, self.pixels * op.fold):
                with k.loop(0, dims.ceil_divide(channels, op.piece), runs=True) as piece:
                    channel = piece * op.piece
                    if channels % op.piece != 0:
                        channel = k.let(dims.minimum(channel, channels - op.piece))
                    self._tile(body, [image, row, column, channel], piece, count)

    def _tile(self, body: Body, corner: list[Dim], piece: Dim, count: int) -> None:
        k, op, (image, row, column, channel) = body.k, self.op, corner
        _, _, _, height, width, _ = self.shape
        assert isinstance(height, int) and isinstance(width, int)
        dot = op.combine if isinstance(op.combine, Dot) else None
        taps, start = arrange_taps(height, width, dot.group if dot else 1), self._start(body, piece)
        folds = [
            [min(first + i, count - 1) for i in range(op.fold)]
            for first in range(0, count, op.fold)
        ]
        sums = [[k.variable(part) for part in start] for _ in folds]
        terms = 0 if op.combine == "max" else height * width
        long_sums = LongSums([total for totals in sums for total in totals], terms)
        _, _, across, down, along, _ = self.x.strides
        with nest(k, [(0, extent) for extent in taps.blocks]) as (block_row, block_column):
            long_sums.make_room(math.prod(taps.block))
            tap = block_row * taps.block[0], block_column * taps.block[1]
            origin = body.at(self.x, [image, row, column, *tap, channel])

            @cache
            def fetch(offsets: Shape) -> Vec:
                if all(offset == offsets[0] + i * op.piece for i, offset in enumerate(offsets)):
                    return (origin + offsets[0]).load(op.piece * op.fold)
                return concatenate([(origin + offset).load(op.piece) for offset in offsets])

            # Going operand by operand keeps only one of them in registers at a time.
            uses: dict[tuple[Shape, ...], list[tuple[list[Variable], int]]] = {}
            for first_row in sorted({group[0].row for group in taps.groups}):
                for totals, pixels in zip(sums, folds, strict=True):
                    for number, group in enumerate(taps.groups):
                        if group[0].row == first_row:
                            members = tuple(
                                tuple(p * across + y * down + x * along for p in pixels)
                                for y, x, _ in group
                            )
                            uses.setdefault(members, []).append((totals, number))
            for members, users in uses.items():
                vectors = [fetch(offsets) for offsets in members]
                operands = k.target.interleave(vectors) if len(start) == 2 else vectors
                for totals, number in users:
                    place = [piece, block_row * taps.blocks[1] + block_column, number]
                    self._accumulate(body, totals, operands, place)
        long_sums.finish()
        results = (self._result(body, [total.value for total in totals], piece) for totals in sums)
        self._finish(body, results, corner, count)

    def _finish(self, body: Body, results: Iterator[Vec], corner: list[Dim], count: int) -> None:
        """Each result has `fold` pixels, of which only the first `count` in all are real."""
        (image, row, column, channel), piece = corner, self.op.piece

        def place(pixel: Dim) -> Place:
            return image, row, column + pixel, channel

        if body.defers(self.epilogue):
            joined = [*results]
            waiting = body.k.stack(joined[0].dtype, len(joined) * joined[0].lanes)
            for number, result in enumerate(joined):
                (waiting + number * result.lanes).store(result)
            body.write_tile(self.epilogue, Tile.stored(waiting, count, piece, place))
            return
        pixels = (part for result in results for part in result.split(piece))
        for pixel, result in zip(range(count), pixels, strict=False):
            body.write(self.epilogue, place(pixel), 3, piece, result)

    def _start(self, body: Body, piece: Dim) -> list[Vec]:
        """What the sums start from. Narrow integers need a pair of vectors for theirs."""
        op, lanes = self.op, self.op.piece * self.op.fold
        if not isinstance(op.combine, Dot):
            return [body.k.constant(identity(op.combine, self.x.dtype), self.x.dtype, lanes)]
        parts = 2 if op.combine.sums != op.combine.inputs else 1
        if not self.parameters:
            return [body.k.constant(0, op.combine.sums, lanes // parts)] * parts
        return [
            body.at(self.parameters, [piece, 0, part * lanes // parts]).load(lanes // parts)
            for part in range(parts)
        ]

    def _accumulate(
        self, body: Body, totals: list[Variable], operands: Sequence[Vec], place: list[Dim]
    ) -> None:
        together = len(totals) if body.k.target.multiplies_halves else 1
        for part, (total, x) in enumerate(zip(totals, operands, strict=True)):
            if self.weights:
                start = body.at(self.weights, [*place, (part - part % together) * x.lanes])
                weights = start.load(together * x.lanes).part(part % together * x.lanes, x.lanes)
                total.value = body.k.target.dot(total.value, x, weights)
            else:
                total.value = arithmetic.combine(str(self.op.combine), total.value, x)

    def _result(self, body: Body, totals: list[Vec], piece: Dim) -> Vec:
        if self.op.rescale and self.parameters:
            parameters = body.at(self.parameters, [piece, 0, 0])
            return rescale(self.op.rescale, totals, parameters, self.op.piece * self.op.fold)
        return body.k.target.unpair(*totals) if len(totals) == 2 else totals[0]
