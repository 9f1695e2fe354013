"""Replaces a float64 multiplier by an integer one that provably gives the same bytes.

Either way the result is a staircase in the sum, with at most 255 steps. Two staircases that agree
on both sides of every step agree everywhere.
"""

from __future__ import annotations

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.machine_ops import ShrinkingRequantize
from ranvier.graph.ir import Node, Value
from ranvier.graph.types import Array, i32, i64, integer_range
from ranvier.rewrites.engine import Rewriter, rewrite

# Only these multipliers are 31 bits and a shift from 32 to 62.
_LEAST, _MOST = 2.0**-32, 0.5
_MOST_CHANNELS = 1 << 14


@rewrite(ops.Requantize)
def multiply_by_an_integer(graph: Rewriter, node: Node[ops.Requantize]) -> Value | None:
    op, x, real = node.op, node.inputs[0], node.inputs[1].constant
    if op.rounding is not ops.Rounding.REAL or op.dtype.itemsize > 1 or x.dtype != i32:
        return None
    if real is None or real.size > _MOST_CHANNELS or x.shape != node.output.shape:
        return None
    if not ((real >= _LEAST) & (real < _MOST)).all():
        return None
    column = real.reshape(-1, 1)
    sums, (fraction, exponent) = _beside_steps(op, column), np.frexp(column)
    integral = ShrinkingRequantize(ops.Rounding.SINGLE, op.dtype, op.zero_point, op.bounds)
    shift = (31 - exponent).astype(i32)
    wanted, chosen = op.reference(sums, column, shift), np.zeros(column.shape, i32)
    for way in (np.floor, np.ceil):
        trial = np.minimum(way(np.ldexp(fraction, 31)), integer_range(i32)[1]).astype(i32)
        agrees = (integral.reference(sums, trial, shift) == wanted).all(1, keepdims=True)
        chosen = np.where(agrees, trial, chosen)
    if not chosen.all():
        return None
    operands = (graph.tensor(x).like(part.reshape(real.shape), i32) for part in (chosen, shift))
    return graph.add(integral, x, *(operand.value for operand in operands))


def _beside_steps(op: ops.Requantize, multipliers: Array) -> Array:
    """For each multiplier, sums that include the last before each step and the first after it."""
    low, high = (bound - op.zero_point for bound in op.range)
    # The quotient is far closer than 1 to the true place of any step that an int32 can reach.
    places = np.rint((np.arange(low, high + 1) + 0.5) / multipliers).astype(i64)
    near = (places[..., None] + np.arange(-1, 2)).reshape(len(places), -1)
    return np.asarray(np.clip(near, *integer_range(i32)), i32)
