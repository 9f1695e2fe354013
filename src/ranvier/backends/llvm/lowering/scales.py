"""Works out the numbers with which `families.rescale` requantizes exactly, by one of three methods.

**Ratio.** ONNX's rule is itself one float32 multiplication, rounded to even.

Every integer rule is `floor(x * m / 2**n + nudge + 1/2)`, where the nudge is zero or, for double
rounding, `2**(30 - n)` with the sign of `x`. Both other methods let floats round down. That never
crosses a number that a float can hold, so the floor of a fused multiply-add is the true floor.

**Line.** The rule is a staircase with at most 255 steps, and so is `floor(x * slope + intercept)`.
The steps lie at whole `x`, which leaves a line some play: nearly always one whose slope has only
24 bits has every step in the same place. Whole multiples of the slope go from the intercept into
the bias, and a float holds the rest exactly. This also serves a float64 multiplier.

**Split.** Otherwise cut the 31-bit `m` into 24 high and 7 low bits, so that both are floats:

    small = fma(x, low, nudge)
    twice = floor(fma(x, high, small))      with `high`, `low` and `nudge` all doubled
    result = (twice + 1) >> 1

The outer sum reaches an integer only where `small` is a multiple of `2**(8 - n)`, and fewer than
`2**24` of those lie between it and zero while `|x| <= 2**23`. So the result is exact for such `x`,
and because every step is monotonic it is also right wherever it has saturated.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.machine_ops import Rescale
from ranvier.graph.types import Array, f32, i32, i64

_EXACT = 1 << 23
# Up to here, a float64 quotient shows which integers a step lies between.
_FARTHEST_STEP = 1 << 22
# Checking the steps of more channels would be slow to compile.
_MOST_LINES = 4096
# Fresh memory for the steps of more would cost more than the arithmetic.
_CHANNELS_AT_ONCE = 60
_LARGEST = (1 << 31) - 1


class _Channels(NamedTuple):
    """Each channel's multiplier and shift, and sums that are within `reach` of its bias."""

    op: ops.Requantize
    multiplier: Array
    shift: Array
    bias: Array
    reach: Array

    @property
    def scale(self) -> Array:
        if self.op.rounding is ops.Rounding.REAL:
            return self.multiplier
        return np.asarray(np.ldexp(self.multiplier.astype(float), -self.shift))

    @property
    def nudge(self) -> Array:
        rounds_twice = self.op.rounding in (ops.Rounding.DOUBLE, ops.Rounding.TOSA_DOUBLE)
        return np.where(rounds_twice & (self.shift > 31), np.ldexp(1.0, 30 - self.shift), 0)

    def results(self, sums: Array) -> Array:
        """Less the zero point."""
        stored = self.op.reference(sums.astype(i32), self.multiplier, self.shift)
        return np.asarray(stored.astype(i64) - self.op.zero_point)


class _Stairs(NamedTuple):
    """Columns with a row for each channel, whose results rise from one level to another."""

    rounding: ops.Rounding
    lowest: Array
    highest: Array
    scale: Array
    nudge: Array

    def of(self, chosen: slice | Array) -> _Stairs:
        return _Stairs(self.rounding, *(column[chosen] for column in self[1:]))

    def levels(self) -> Array:
        """A row for each channel, or one for all."""
        every = np.arange(self.lowest.min(), self.highest.max() + 1)
        if self.lowest.max() == every[0] and self.highest.min() == every[-1]:
            return every
        return np.asarray(np.minimum(np.maximum(every, self.lowest), self.highest))

    def steps(self, levels: Array) -> Array:
        """The least sums that reach these levels."""
        edges = levels - (0.5 + self.nudge)
        if self.rounding is not ops.Rounding.REAL:
            return np.asarray(np.ceil(np.divide(edges, self.scale, out=edges), out=edges))
        nearest = np.rint(edges / self.scale)
        real = nearest * self.scale
        # Halves go away from zero.
        return np.asarray(nearest + np.where(edges > 0, real < edges, real <= edges))


def plan_rescale(
    op: ops.Requantize, multiplier: Array, shift: Array, bias: Array, reach: Array
) -> tuple[Rescale, Array] | None:
    """A plan, with rows of the bias and its floats. None if no method would be exact."""
    if op.dtype.itemsize > 1 or not (multiplier >= 0).all():
        return None
    is_real = op.rounding is ops.Rounding.REAL
    shift = np.full_like(shift, 31) if is_real else shift
    largest, channels = np.abs(bias) + reach, _Channels(op, multiplier, shift, bias, reach)
    if largest.max() > _LARGEST or shift.min() < 0 or shift.max() > 62:
        return None
    if (largest * np.maximum(2 * channels.scale, 2.0 ** (31 - shift) - 1) > _LARGEST).any():
        return None
    low, high = (bound - op.zero_point for bound in op.range)
    is_signed = low < 0 and bool(channels.nudge.any())
    plan = Rescale(op.dtype, op.zero_point, low, high, "line", is_signed)
    may_be_line = not is_signed and low < high and len(bias) <= _MOST_LINES
    if may_be_line and (rows := _line(plan, channels)) is not None:
        return plan, rows
    rows = None if is_real else _split(plan, channels)
    return None if rows is None else (plan._replace(method="split"), rows)


def _line(plan: Rescale, channels: _Channels) -> Array | None:
    bias, reach = channels.bias, channels.reach
    first, last = channels.results(bias - reach), channels.results(bias + reach)
    # Training leaves some channels with tiny weights and a huge bias, and so with one result.
    live = first != last
    # The steps that the sums can reach, and one more on either side.
    lowest, highest = np.maximum(first, plan.low + 1.0), np.minimum(last + 1.0, plan.high)
    columns = lowest, highest, channels.scale, channels.nudge
    stairs = _Stairs(channels.op.rounding, *(column[live, None] for column in columns))
    if (
        np.abs(stairs.steps(np.hstack([stairs.lowest, stairs.highest]))).max(initial=0)
        >= _FARTHEST_STEP
    ):
        return None
    slope = stairs.scale.astype(f32)
    least, play = _intercepts(stairs, slope)
    if (tight := play <= 0).any():
        toward = np.where(slope < stairs.scale, np.inf, 0).astype(f32)
        slope[tight] = np.nextafter(slope, toward)[tight]
        least[tight], play[tight] = _intercepts(stairs.of(tight), slope[tight])
    if (play <= 0).any():
        return None
    moves, intercept = np.divmod(least, slope[:, 0])
    start, floats = np.zeros(len(bias), i64), np.array([np.zeros(len(bias)), first], f32)
    start[live], floats[:, live] = bias[live] + moves, (slope[:, 0], intercept)
    if (np.abs(start) + reach).max() > _LARGEST or np.abs(moves).max(initial=0) >= _EXACT:
        return None
    return np.vstack([start.astype(i32), floats.view(i32)])


def _intercepts(stairs: _Stairs, slope: Array) -> tuple[Array, Array]:
    """The least that reaches each level at its step, and how much more would reach one too soon."""
    least, most, descent = np.empty(len(slope)), np.empty(len(slope)), -slope.astype(float)
    for first in range(0, len(slope), _CHANNELS_AT_ONCE):
        some = slice(first, first + _CHANNELS_AT_ONCE)
        part = stairs.of(some)
        levels = part.levels()
        needed = part.steps(levels)
        needed *= descent[some]
        needed += levels
        least[some], most[some] = needed.max(1), needed.min(1)
    return least, most + slope[:, 0] - least


def _split(plan: Rescale, channels: _Channels) -> Array | None:
    _, multiplier, shift, bias, reach = channels
    least, most, edge = bias - reach, bias + reach, np.full(len(bias), _EXACT)
    fine = (most <= _EXACT) | (channels.results(edge) == plan.high)
    fine &= (least >= -_EXACT) | (channels.results(-edge) == plan.low)
    dead = ~fine & (channels.results(least) == channels.results(most)) & (reach < 1 << 30)
    if not (fine | dead).all():
        return None
    parts = np.ldexp(np.array([multiplier & ~127, multiplier & 127], float), 1 - shift)
    floats = np.vstack([parts, 2 * channels.nudge])
    floats[:, dead] = 0
    floats[2, dead] = 2 * channels.results(bias)[dead]
    bias = np.where(dead, np.where(floats[2] < 0, -(1 << 30), 1 << 30), bias)
    return np.vstack([bias.astype(i32), floats.astype(f32).view(i32)])


def plan_ratio(plan: Rescale, ratio: Array, bias: Array, reach: Array) -> Array | None:
    """The bias and the ratio of each channel, unless its sums or their multiples overflow."""

    def results(start: Array) -> Array:
        ends = np.array([start - reach, start + reach]).astype(f32)
        return np.asarray(np.clip(np.rint(ends * ratio), plan.low, plan.high))

    room = _LARGEST - reach
    if room.min() < 0 or ((np.abs(bias) + reach) * ratio.astype(float)).max() >= 1 << 30:
        return None
    # A huge bias may be cut to fit, if the channel has only one result either way.
    cut = np.clip(bias, -room, room)
    both = np.vstack([results(bias), results(cut)])
    if ((cut != bias) & (both != both[0]).any(0)).any():
        return None
    return np.vstack([cut.astype(i32), ratio.astype(f32).view(i32)])
