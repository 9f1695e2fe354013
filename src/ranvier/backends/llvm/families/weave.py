"""Elementwise loops whose result ends in a very short axis, such as the colours of a picture.

Each place on that axis is computed as a vector along the axis before it, and the vectors are then
interleaved in registers, so that the result is stored whole.
"""

from __future__ import annotations

from dataclasses import dataclass

from ranvier.backends.llvm.body import Body
from ranvier.backends.llvm.codegen.target import Target
from ranvier.backends.llvm.codegen.values import concatenate
from ranvier.backends.llvm.families.loop import Sweep
from ranvier.graph.dims import Shape, typical
from ranvier.schedule.expression import Expression
from ranvier.schedule.views import coalesce

_STRANDS = 2, 3, 4
# Wider shuffles of bytes take many instructions.
_MOST_LANES = 16
# The expression's code is repeated for each strand.
_MOST_EFFORT = 32


@dataclass(frozen=True)
class Weave(Sweep):
    """The expression has one more axis than `shape`, of `strands` places."""

    strands: int
    expression: Expression

    @classmethod
    def over(cls, target: Target, shape: Shape, expression: Expression) -> Weave | None:
        extents = coalesce(shape, expression.layouts, range(len(shape)))
        written, lanes = (
            expression.destination,
            min(target.loop_lanes(expression.widest), _MOST_LANES),
        )
        if not target.shuffles_freely or len(extents) < 2 or expression.effort > _MOST_EFFORT:
            return None
        *outer, along, last = extents
        strands = extents[last]
        if (
            not isinstance(strands, int)
            or strands not in _STRANDS
            or typical(extents[along]) < lanes
        ):
            return None
        if not written or (written.strides[along], written.strides[last]) != (strands, 1):
            return None
        # A short vector from each place is better than fetching its elements one by one.
        loads = expression.accesses[:-1]
        if any(a.lookups and a.is_scattered(along) and not a.is_scattered(last) for a in loads):
            return None
        ordered = tuple(extents[axis] for axis in (*outer, along))
        return cls(ordered, lanes, strands, expression.along([*extents]))

    def emit(self, body: Body) -> None:
        assert self.expression.destination is not None
        for place, lanes in self.places(body):
            strands = [
                body.stored_form(self.expression, [*place, strand], len(place) - 1, lanes)
                for strand in range(self.strands)
            ]
            order = (s * lanes + lane for lane in range(lanes) for s in range(self.strands))
            body.at(self.expression.destination, [*place, 0]).store(
                concatenate(strands).shuffle(order)
            )
