"""Requantizes in floats, for targets that take a dozen instructions to do it in integers.

Either way the result is a staircase in `x`, with at most 255 steps. Two staircases that agree on
both sides of every step agree everywhere.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.values import Vec
from ranvier.backends.llvm.machine_ops import ShrinkingRequantize
from ranvier.graph.types import Array, f32, i32, integer_range
from ranvier.schedule.expression import Apply, Expression, Immediate, Step

# How far the slope and the offset are tried from the real ones, each in its own unit.
_NUDGES = 0, 1, -1, 2, -2
_OFFSET_UNIT = 2.0**-18


@dataclass(frozen=True)
class Sloped(ops.Elementwise):
    """`x * slope`, moved from zero by `offset` and truncated. Floats must round to nearest."""

    slope: float
    offset: float
    zero_point: int
    bounds: tuple[int, int]

    def reference(self, x: Array) -> Array:
        real = x.astype(f32) * f32.type(self.slope)
        moved = real + np.copysign(f32.type(self.offset), real)
        return np.asarray(np.clip(moved.astype(i32) + self.zero_point, *self.bounds))


def sloped(op: Sloped, x: Vec) -> Vec:
    real = x.cast(f32) * op.slope
    moved = real + real.like(op.offset).generic("copysign", real)
    return (moved.cast(i32) + op.zero_point).clamp(*op.bounds)


def with_slopes(expression: Expression) -> Expression:
    """The same expression, with `Sloped` wherever that is exact."""

    def replaced(step: Step) -> Step:
        if not isinstance(step, Apply) or not isinstance(step.op, ShrinkingRequantize):
            return step
        x, multiplier, shift = step.operands
        match expression.steps[multiplier], expression.steps[shift]:
            case Immediate(first), Immediate(second) if step.dtype.itemsize == 1:
                if op := _fit(step.op, np.frombuffer(first, i32), np.frombuffer(second, i32)):
                    return Apply(op, (x,), step.dtype)
        return step

    return expression._replace(steps=tuple(map(replaced, expression.steps)))


def _fit(op: ops.Requantize, multiplier: Array, shift: Array) -> Sloped | None:
    scale = multiplier.item() * 2.0 ** -shift.item()
    if scale == 0:
        return None
    # The first of two roundings moves every step towards zero.
    offset = 0.5 if op.rounding is ops.Rounding.SINGLE else 0.5 + 2.0 ** (30 - shift.item())
    edges = np.arange(op.range[0], op.range[1]) - op.zero_point + 0.5
    places = np.rint((edges - np.sign(edges) * (offset - 0.5)) / scale)
    sums = np.clip(places[:, None] + np.arange(-1, 2), *integer_range(i32)).astype(i32)
    wanted = op.reference(sums, multiplier, shift)
    if (wanted[:, 0] == wanted[:, -1]).any():
        return None
    for tilt, lift in itertools.product(_NUDGES, _NUDGES):
        slope = float(f32.type(scale)) + tilt * float(np.spacing(f32.type(scale)))
        trial = Sloped(slope, offset + lift * _OFFSET_UNIT, op.zero_point, op.range)
        if np.array_equal(trial.reference(sums), wanted):
            return trial
    return None
