"""Exact requantization of a product's sums, a pair of vectors at a time.

ONNX's rule is one float32 multiplication, which needs no trick. The others take four float
instructions, on targets that can round down.

Every integer rounding rule is `floor(x * m / 2**n + nudge + 1/2)`, where the nudge is zero or,
for double rounding, `2**(30 - n)` with the sign of `x`. Split the 31-bit `m` into 24 high and 7
low bits, so that both parts are floats, and let arithmetic round down:

    small = fma(x, low, nudge)
    twice = floor(fma(x, high, small))      with `high`, `low` and `nudge` all doubled
    result = (twice + 1) >> 1

Rounding down never crosses a number that a float can hold. For the outer sum those are the
integers. For `small` they are the points where the outer sum reaches an integer: multiples of
`2**(8 - n)`, fewer than `2**24` of them from zero while `|x| <= 2**23`. So the result is exact
for such `x`, and because every step is monotonic it is also right wherever it has saturated.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.machine_ops import Rescale
from ranvier.graph.types import Array, f32, i16, i32, i64, u16

_EXACT = 1 << 23
_LARGEST = (1 << 31) - 1


def plan_rescale(
    op: ops.Requantize, multiplier: Array, shift: Array, bias: Array, reach: Array
) -> tuple[Rescale, Array] | None:
    """The bias and the three floats of each channel, whose sums are within `reach` of the bias.

    None if the method would not be exact.
    """
    low, high = (bound - op.zero_point for bound in op.range)
    if op.rounding is ops.Rounding.REAL or op.dtype.itemsize > 1 or (multiplier < 0).any():
        return None
    least, most = bias - reach, bias + reach
    if max(-least.min(), most.max()) >= 1 << 31 or shift.min() < 0 or shift.max() > 62:
        return None

    def exact(sums: Array) -> Array:
        return np.asarray(
            op.reference(sums.astype(i32), multiplier, shift).astype(i64) - op.zero_point
        )

    scale = np.ldexp(multiplier.astype(float), -shift)
    overflows = np.maximum(-least, most) * np.maximum(2 * scale, 2.0 ** (31 - shift) - 1) >= 1 << 31
    edge = np.full(len(bias), _EXACT)
    fine = ((most <= _EXACT) | (exact(edge) == high)) & ((least >= -_EXACT) | (exact(-edge) == low))
    nudge = np.where((op.rounding is not ops.Rounding.SINGLE) & (shift > 31), 1 << 30, 0)
    floats = np.ldexp(np.array([multiplier & ~127, multiplier & 127, nudge], float), 1 - shift)
    plan = Rescale(op.dtype, op.zero_point, low, high, signed=low < 0 and bool(nudge.any()))
    # Training leaves some channels with tiny weights and a huge bias, and so with one result.
    dead = ~fine & (exact(least) == exact(most)) & (reach < 1 << 30)
    if overflows.any() or not (fine | dead).all():
        return None
    floats[:, dead] = 0
    floats[2, dead] = 2 * exact(bias)[dead]
    bias = np.where(dead, np.where(floats[2] < 0, -(1 << 30), 1 << 30), bias)
    return plan, np.vstack([bias.astype(i32), floats.astype(f32).view(i32)])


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


def arithmetic_mode(k: Kernel, dot: Dot, plan: Rescale | None) -> AbstractContextManager[None]:
    """The float mode for a layer: `rescale` must round down, and some products shun subnormals."""
    rounds_down = plan is not None and not plan.by_ratio
    if not rounds_down and not dot.flushes:
        return nullcontext()
    return k.target.float_mode(k, round_down=rounds_down)


def rescale(plan: Rescale, sums: Sequence[Vec], parameters: Ptr, pitch: int) -> Vec:
    """One or a pair of vectors of sums, requantized and carried as int16.

    `parameters` points at the first one's bias, and each of its floats is `pitch` further on.
    """
    target, floats, whole = sums[0].k.target, parameters.of(f32), []
    for position, total in enumerate(sums):
        starts = (floats + (row * pitch + position * total.lanes) for row in range(1, plan.rows))
        scaled = _scaled(plan, total, [start.load(total.lanes) for start in starts])
        whole.append(target.round_to_int32(scaled))
    narrow = target.narrow(*whole) if len(sums) == 2 else whole[0].clamp(-32768, 32767).cast(i16)
    if plan.by_ratio:
        return narrow.clamp(plan.low, plan.high) + plan.zero_point
    twice = narrow.clamp(2 * plan.low, 2 * plan.high)
    if plan.low < 0:
        return twice + (2 * plan.zero_point + 1) >> 1
    return (twice.cast(u16).cast(i32) + 1 >> 1).cast(i16) + plan.zero_point


def _scaled(plan: Rescale, sums: Vec, factors: Sequence[Vec]) -> Vec:
    x = sums.cast(f32)
    if plan.by_ratio:
        return x * factors[0]
    high, low, nudge = factors
    if plan.signed:
        nudge = (nudge.bitcast(i32) | sums & -(1 << 31)).bitcast(f32)
    return x.multiply_add(high, x.multiply_add(low, nudge))
