"""Elementwise loops with a transposed operand, which is turned round in registers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import Vec, concatenate
from ranvier.backends.llvm.families.loop import Sweep, split_axis
from ranvier.backends.llvm.loops import cover, nest
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape, typical
from ranvier.schedule.expression import Access, AnchorResult, Expression, Load
from ranvier.schedule.views import coalesce

_SIDE = 8
_CACHE_LINE = 64
_STRANDS = 2, 4
# Up to this width, every target interleaves two vectors in one instruction.
_ZIPPED_BYTES = 16
_TYPES = "float64", "int64", "float32", "int32", "int16", "int8", "uint8"

_Range = tuple[Dim, Dim]
# A start, and how many from there.
_Step = tuple[Dim, int]


@dataclass(frozen=True)
class Turn(Sweep):
    """Square tiles over the last two axes: `x` runs along one, the result along the other.

    With several `strands`, the last axis is two in `x`, as it is after a shuffle of pixels.
    """

    x: Access
    expression: Expression
    strands: int = 1

    @classmethod
    def over(cls, target: Target, shape: Shape, expression: Expression) -> Turn | None:
        """None unless an operand and the result run along different, long axes."""
        expression = _as_integers(expression)
        extents, written = (
            coalesce(shape, expression.layouts, range(len(shape))),
            expression.destination,
        )
        across = next((axis for axis in extents if written and written.strides[axis] == 1), None)
        if across is None or not target.shuffles_freely:
            return None
        for position, step in enumerate(expression.steps):
            if not isinstance(step, Load) or step.access.lookups or step.dtype.name not in _TYPES:
                continue
            steps = [*expression.steps]
            steps[position] = AnchorResult(step.dtype)
            x, rest = step.access, expression._replace(steps=tuple(steps))
            columns = _columns(extents, across, rest)
            others = [axis for axis in extents if axis not in columns]
            long = (axis for axis in others if typical(extents[axis]) >= _SIDE)
            down = next((axis for axis in long if x.strides[axis] == 1), None)
            width = dims.product(extents[axis] for axis in columns)
            if down is None or typical(width) < _SIDE or not x.is_scattered(across):
                continue
            axes = [*(axis for axis in others if axis != down), down]
            ordered = *(extents[axis] for axis in axes), width
            side = _side(target, expression, ordered)
            strands = typical(extents[across]) if len(columns) > 1 else 1
            return cls(
                ordered, side, x.along([*axes, *columns]), rest.along([*axes, across]), strands
            )
        return None

    @property
    def granule(self) -> int:
        return self.lanes if split_axis(self.shape) >= len(self.shape) - 2 else 1

    def emit(self, body: Body) -> None:
        *outer, rows, columns = self.ranges(body)
        with nest(body.k, outer) as place:
            for (row, height), (column, width) in self._tiles(body.k, rows, columns):
                tile = self._tile(body, [*place, row, column], height, width)
                for i, line in enumerate(tile):
                    body.write(
                        self.expression, [*place, row + i, column], len(place) + 1, width, line
                    )

    def _tiles(self, k: Kernel, rows: _Range, columns: _Range) -> Iterator[tuple[_Step, _Step]]:
        """The longer axis goes by whole cache lines, which a second pass would fetch again."""
        height, width = self.shape[-2:]
        is_tall = dims.range_of(height)[1] > dims.range_of(width)[1]
        (long, length), (short, breadth) = [(rows, height), (columns, width)][
            :: 1 if is_tall else -1
        ]
        dtype = self.x.dtype if is_tall else self.expression.dtype
        strip = max(_CACHE_LINE // dtype.itemsize, self.lanes)
        with k.loop(*long, strip, runs=True) as first:
            end = k.let(dims.minimum(first + strip, long[1]))
            for across in cover(k, *short, breadth, self.lanes):
                for along in cover(k, first, end, length, self.lanes):
                    yield (along, across) if is_tall else (across, along)

    def _tile(self, body: Body, corner: list[Dim], height: int, width: int) -> list[Vec]:
        """The rows of `x` from the corner on."""
        *place, row, column = corner
        columns = [[column + i] for i in range(width)]
        if self.strands > 1:
            # A tile that is wider than one column starts at a first strand.
            first, skipped = column // self.strands, column % self.strands if width == 1 else 0
            columns = [
                [first + i // self.strands, skipped + i % self.strands] for i in range(width)
            ]
        starts = [body.at(self.x, [*place, row, *each]) for each in columns]
        if height == width:
            return turned([start.load(height) for start in starts])
        return [concatenate([(start + i).load() for start in starts]) for i in range(height)]


def _as_integers(expression: Expression) -> Expression:
    """A plain copy of a type that cannot be turned, as one of integers of its size."""
    match expression:
        case (Load(x),), Access() as written if (
            x.dtype.name not in _TYPES and x.dtype.itemsize <= 8
        ):
            whole = np.dtype(f"i{x.dtype.itemsize}")
            return Expression((Load(x._replace(dtype=whole)),), written._replace(dtype=whole))
    return expression


def _columns(extents: dict[int, Dim], across: int, rest: Expression) -> list[int]:
    """The result's last axis, and if that is short, the one that all else takes as part of it."""
    outer = [axis for axis in extents if axis < across][-1:]
    is_short = extents[across] in _STRANDS
    joins = outer and all(s[outer[0]] == s[across] * extents[across] for s in rest.layouts)
    return [*outer, across] if is_short and joins else [across]


def _side(target: Target, expression: Expression, shape: Shape) -> int:
    """A larger tile, where it fits the registers, takes whole cache lines of 32-bit elements."""
    side = 2 * _SIDE
    fits = target.registers >= 2 * side and target.loop_lanes(expression.widest) >= side
    is_plain = not expression.is_heavy and min(map(typical, shape[-2:])) >= side
    return side if is_plain and (fits or expression.widest == 1) else _SIDE


def turned(lines: list[Vec]) -> list[Vec]:
    """Transpose: swap the off-diagonal blocks of ever smaller squares, and zip the smallest."""
    side = len(lines)
    block, segment = side // 2, min(_ZIPPED_BYTES // lines[0].dtype.itemsize, side)
    while block >= segment:
        for i in (i for i in range(side) if not i & block):
            upper, lower = lines[i], lines[i + block]
            from_lefts = (side + n - block if n & block else n for n in range(side))
            from_rights = (side + n if n & block else n + block for n in range(side))
            lines[i] = upper.shuffle(from_lefts, lower)
            lines[i + block] = upper.shuffle(from_rights, lower)
        block //= 2
    return [line for top in range(0, side, segment) for line in _zipped(lines[top : top + segment])]


def _zipped(lines: list[Vec]) -> list[Vec]:
    """Transpose each square along these rows, by as many perfect shuffles as its side has bits."""
    side, half, lanes = len(lines), len(lines) // 2, lines[0].lanes
    order = [n - n % side + n % side // 2 + n % 2 * lanes for n in range(lanes)]
    for _ in range(half.bit_length()):
        lines = [
            upper.shuffle((start + lane for lane in order), lower)
            for upper, lower in zip(lines[:half], lines[half:], strict=True)
            for start in (0, half)
        ]
    return lines
