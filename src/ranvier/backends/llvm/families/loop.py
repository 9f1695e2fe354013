"""Elementwise loops and copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ranvier.backends.llvm.body import Body, is_shuffled
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.family import Family
from ranvier.backends.llvm.loops import cover, nest
from ranvier.graph import dims
from ranvier.graph.dims import Dim, Shape, typical
from ranvier.graph.types import DType
from ranvier.schedule.expression import Access, Apply, Expression, Load, Step
from ranvier.schedule.views import coalesce

_LONG_ROW = 4096
_SHORT_EXPRESSION = 12


def best_vector(
    target: Target, extents: dict[int, Dim], expressions: Sequence[Expression]
) -> tuple[int, int]:
    """The axis to vectorise and the lanes to use, for the fewest instructions per element."""
    most = target.loop_lanes(max(expression.widest for expression in expressions))
    if not all(target.has_vectors_of(expression.dtypes) for expression in expressions):
        return max(extents), 1

    def lanes(axis: int) -> int:
        extent = typical(extents[axis])
        if extent < most:
            # Vectors of odd sizes load in pieces, so two that overlap do better.
            return 1 << max(extent, 1).bit_length() - 1
        scattered = [a for e in expressions for a in e.accesses if a.is_scattered(axis)]
        if scattered:
            written = [e.destination for e in expressions]
            are_shuffled = all(is_shuffled(a, axis) and a not in written for a in scattered)
            return min(most, 16 if are_shuffled else 8)
        steps = [step for expression in expressions for step in expression.steps]
        if any(map(_looks_up_singly, steps)):
            return most
        if any(expression.is_heavy for expression in expressions):
            wide = target.side_by_side * most
            return wide if extents[axis] % wide == 0 or extent >= 4 * wide else most
        least = 8 * most if len(steps) < _SHORT_EXPRESSION else _LONG_ROW
        return 2 * most if isinstance(extents[axis], int) and extent >= least else most

    def cost(axis: int) -> float:
        steps = -(-typical(extents[axis]) // lanes(axis))
        each = sum(expression.cost(axis, lanes(axis)) for expression in expressions)
        return (steps * each + 2) / max(typical(extents[axis]), 1)

    axis = min(reversed(extents), key=cost)
    return axis, lanes(axis)


def _looks_up_singly(step: Step) -> bool:
    """Only tables of bytes are in registers. More lanes of any other would spill their indices."""
    return isinstance(step, Apply) and step.table is not None and step.dtype.itemsize > 1


def split_axis(shape: Shape) -> int:
    """The outermost axis that is long enough to share between threads."""
    *outer, inner = shape
    long = [axis for axis, extent in enumerate(outer) if isinstance(extent, int) and extent >= 8]
    # An unknown extent far out is likely to be a batch of one.
    unknown = [axis for axis, extent in enumerate(outer) if not isinstance(extent, int)]
    if unknown and isinstance(inner, int) and inner < _LONG_ROW:
        long.append(unknown[-1])
    return long[0] if long else len(outer)


@dataclass(frozen=True)
class Sweep(Family):
    """Visits each place of a shape, `lanes` at a time along the last axis."""

    shape: Shape
    lanes: int

    @property
    def work(self) -> Dim:
        return self.shape[split_axis(self.shape)]

    @property
    def granule(self) -> int:
        return self.lanes if split_axis(self.shape) == len(self.shape) - 1 else 1

    def ranges(self, body: Body) -> list[tuple[Dim, Dim]]:
        ranges: list[tuple[Dim, Dim]] = [(0, extent) for extent in self.shape]
        ranges[split_axis(self.shape)] = body.begin, body.end
        return ranges

    def places(self, body: Body) -> Iterator[tuple[list[Dim], int]]:
        ranges = self.ranges(body)
        with nest(body.k, ranges[:-1]) as outer:
            for start, lanes in self.along_row(body, *ranges[-1]):
                yield [*outer, start], lanes

    def along_row(self, body: Body, begin: Dim, end: Dim) -> Iterable[tuple[Dim, int]]:
        return cover(body.k, begin, end, self.shape[-1], self.lanes)


@dataclass(frozen=True)
class Loop(Sweep):
    expression: Expression

    @classmethod
    def over(cls, target: Target, shape: Shape, expression: Expression) -> Loop:
        """The shape has at least one axis."""
        extents = coalesce(shape, expression.layouts, range(len(shape))) or {0: 1}
        inner, lanes = best_vector(target, extents, [expression])
        axes = [*(axis for axis in extents if axis != inner), inner]
        return cls(tuple(extents[axis] for axis in axes), lanes, expression.along(axes))

    def along_row(self, body: Body, begin: Dim, end: Dim) -> Iterable[tuple[Dim, int]]:
        """Two steps that overlap are written out, because a loop round them costs more."""
        is_short = begin == 0 and isinstance(end, int) and self.lanes < end < 2 * self.lanes
        if is_short and self.expression.effort < _SHORT_EXPRESSION:
            return (0, self.lanes), (end - self.lanes, self.lanes)
        return super().along_row(body, begin, end)

    def emit(self, body: Body) -> None:
        for place, lanes in self.places(body):
            body.write(self.expression, place, len(place) - 1, lanes)


COUNT, RUN, PITCH = (dims.symbol(name) for name in ("count", "run", "pitch"))


@dataclass(frozen=True)
class Runs(Family):
    """Copies, or fills with a scalar, `count` runs of `run` elements that lie `pitch` apart.

    The sizes are arguments, so one kernel serves every plain copy and every border in a model.
    """

    dtype: DType
    fills: bool
    sizes: Shape = (COUNT, RUN, PITCH)

    def emit(self, body: Body) -> None:
        k = body.k
        source = Access(1, self.dtype, (0, 0) if self.fills else (PITCH, 1))
        expression = Expression((Load(source),), Access(2, self.dtype, (PITCH, 1)))
        if not self.fills and (block := k.target.copied_block // self.dtype.itemsize):
            with k.when(k.holds(dims.equals(COUNT, 1)) & k.holds(dims.at_least(RUN, block))):
                self._copy_blocks(body, expression, block)
                k.leave(0)
        widths = {k.target.lanes(self.dtype), max(8 // self.dtype.itemsize, 1), 1}
        for width in sorted(widths, reverse=True):
            with k.when(dims.at_least(RUN, width)):
                with k.loop(0, COUNT) as row, k.loop(0, RUN, width, runs=True) as start:
                    body.write(expression, [row, dims.minimum(start, RUN - width)], 1, width)
                k.leave(0)

    def _copy_blocks(self, body: Body, expression: Expression, block: int) -> None:
        k, lanes = body.k, body.k.target.lanes(self.dtype)
        with k.loop(0, RUN // block * block, block) as start:
            ends = (body.pointer(slot, self.dtype) + start for slot in (2, 1))
            size = k.index(k.target.copied_block)
            k.effect("llvm.memcpy.inline.p0.p0.i64", *ends, size, k.holds(False))
        with k.loop(RUN // block * block, RUN, lanes) as start:
            body.write(expression, [0, dims.minimum(start, RUN - lanes)], 1, lanes)
