"""Requantizes a product's sums while they are in registers. `lowering.scales` has the proofs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ranvier.backends.llvm.codegen.dots import Dot
from ranvier.backends.llvm.codegen.kernel import Kernel
from ranvier.backends.llvm.codegen.values import Ptr, Vec
from ranvier.backends.llvm.machine_ops import Rescale
from ranvier.graph.types import f32, i16, i32, u8


def arithmetic_mode(k: Kernel, dot: Dot, plan: Rescale | None) -> AbstractContextManager[None]:
    """The float mode for a layer: `rescale` must round down, and some products shun subnormals."""
    rounds_down = plan is not None and plan.rounds_down
    if not rounds_down and not dot.flushes:
        return nullcontext()
    return k.target.float_mode(k, round_down=rounds_down)


def rescale(plan: Rescale, sums: Sequence[Vec], parameters: Ptr, pitch: int) -> Vec:
    """One or a pair of vectors of sums, requantized and carried as int16.

    `parameters` points at the first one's bias, and each of its floats is `pitch` further on.
    """
    return _unclamped(plan, sums, _starts(sums, parameters), pitch).clamp(*_bounds(plan))


def rescale_rows(
    plan: Rescale, sums: Sequence[Vec], parameters: Ptr, pitch: int, channels: int
) -> Vec:
    """`rescale` for the same channels of two rows, of which one follows the other."""
    lanes, order = sums[0].lanes, sums[0].k.target.pair_order(sums[0].lanes)
    mixed = _unclamped(plan, sums, [parameters] * 2, pitch)
    return mixed.shuffle([*order[:channels], *order[lanes:][:channels]]).clamp(*_bounds(plan))


def rescale_quad(plan: Rescale, sums: Sequence[Vec], parameters: Ptr, pitch: int) -> Vec:
    """`rescale` for four vectors in the order of `codegen.quads`, in the plan's type."""
    if plan.dtype.itemsize > 1:
        from_zero = plan._replace(dtype=u8, zero_point=-plan.low)
        steps = rescale_quad(from_zero, sums, parameters, pitch)
        return steps.cast(plan.dtype) + (plan.low + plan.zero_point)
    starts = _starts(sums, parameters)
    first, second = (_unclamped(plan, sums[v : v + 2], starts[v : v + 2], pitch) for v in (0, 2))
    return first.k.target.narrow_to_bytes(first, second, plan.dtype).clamp(*_bounds(plan))


def _starts(sums: Sequence[Vec], parameters: Ptr) -> list[Ptr]:
    return [parameters + position * total.lanes for position, total in enumerate(sums)]


def _bounds(plan: Rescale) -> tuple[int, int]:
    return plan.low + plan.zero_point, plan.high + plan.zero_point


def _unclamped(plan: Rescale, sums: Sequence[Vec], starts: Sequence[Ptr], pitch: int) -> Vec:
    """The clamp comes last, where narrowing to bytes often does it for nothing."""
    target, whole = sums[0].k.target, []
    for total, start in zip(sums, starts, strict=True):
        factors = [(start.of(f32) + row * pitch).load(total.lanes) for row in range(1, plan.rows)]
        whole.append(target.round_to_int32(_scaled(plan, total, factors)))
    narrow = target.narrow(*whole) if len(sums) == 2 else whole[0].clamp(-32768, 32767).cast(i16)
    if plan.method == "split":
        return narrow.generic("sadd.sat", narrow.like(2 * plan.zero_point + 1)) >> 1
    return narrow.generic("sadd.sat", narrow.like(plan.zero_point))


def _scaled(plan: Rescale, sums: Vec, factors: Sequence[Vec]) -> Vec:
    x = sums.cast(f32)
    if plan.method == "ratio":
        return x * factors[0]
    if plan.method == "line":
        return x.multiply_add(*factors)
    high, low, nudge = factors
    if plan.signed:
        nudge = (nudge.bitcast(i32) | sums & -(1 << 31)).bitcast(f32)
    return x.multiply_add(high, x.multiply_add(low, nudge))
