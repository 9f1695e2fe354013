"""Replaces the arithmetic of a quantized sum by one that is cheaper and provably the same.

Adding two quantized tensors takes three 64-bit requantizations in TFLite, and a dozen float steps
with a division in ONNX. But two bytes have only 65,536 combinations, so any other formula can be
checked against all of them. Some `WeightedSum` nearly always passes, but for perhaps a pair that
rounding errors tip over a step, and which is then treated by itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ranvier import ops
from ranvier.backends.llvm.weighted_sum import WEIGHT_BITS, WeightedSum
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, DType, f64, i64, integer_range, is_float, is_integer
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite

_MOST_NODES = 16
# How far the weights are tried from the real slopes, in their last place.
_NUDGES = np.array(sorted(range(-6, 7), key=abs))
# Only the pairs that come nearest to a step can tell such weights apart.
_NEAREST = 128
_MOST_EXCEPTIONS = 3


@rewrite(ops.Requantize, ops.Cast)
def sum_in_32_bits(graph: Rewriter, node: Node[Op]) -> Tensor | None:
    is_costly = isinstance(node.op, ops.Requantize) or is_float(node.inputs[0].dtype)
    found = _function_of_two_bytes(node) if is_costly and _is_byte(node.output.dtype) else None
    if found is None:
        return None
    nodes, leaves = found
    x, y = (np.arange(256) + integer_range(leaf.dtype)[0] for leaf in leaves)
    with np.errstate(all="ignore"):
        corners = _evaluated(nodes, leaves, x[[0, -1], None], y[[0, -1]], _without_rounding)
        (origin, along_y), (along_x, far) = corners
        if not abs(origin + far - along_x - along_y) < 1e-6:
            return None
        wanted = _evaluated(nodes, leaves, x[:, None], y, _exactly)
    slopes = (along_x - origin) / 255, (along_y - origin) / 255
    shift = min(
        math.floor(31 - math.log2(np.abs(corners).max() + 2)),
        math.floor(WEIGHT_BITS - math.log2(max(map(abs, slopes)) + 2**-8)),
    )
    op = _fit(wanted, x, y, slopes, shift) if shift > 0 else None
    if op is None:
        return None
    exceptions = np.argwhere(op.reference(x[:, None], y) != wanted)
    if len(exceptions) > _MOST_EXCEPTIONS:
        return None
    first, second = map(graph.tensor, leaves)
    total = first.apply(op, second)
    for i, j in exceptions:
        is_this_pair = first.compare("==", int(x[i])) & second.compare("==", int(y[j]))
        total = total.like(int(wanted[i, j])).where(is_this_pair, total)
    return total.reshape(*node.output.shape)


def _is_byte(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize == 1


def _function_of_two_bytes(root: Node[Op]) -> tuple[list[Node[Op]], list[Value]] | None:
    """The elementwise nodes behind the root, in order, if two bytes are all that they read."""
    nodes, leaves = [root], []
    for node in nodes:
        for value in node.inputs:
            producer = value.produced_by(ops.Elementwise)
            if value.type.size == 1 and value.is_constant:
                continue
            if _is_byte(value.dtype):
                leaves.append(value)
            elif producer is None or len(nodes) == _MOST_NODES:
                return None
            else:
                nodes.append(producer)
    return (nodes[::-1], leaves) if len(set(leaves)) == len(leaves) == 2 else None


def _evaluated(
    nodes: Sequence[Node[Op]],
    leaves: Sequence[Value],
    x: Array,
    y: Array,
    compute: Callable[..., Array],
) -> Array:
    arrays = {leaf: array.astype(leaf.dtype) for leaf, array in zip(leaves, (x, y), strict=True)}
    for node in nodes:
        operands = (
            arrays[v] if v in arrays else np.asarray(v.constant).reshape(()) for v in node.inputs
        )
        arrays[node.output] = compute(node.op, *operands)
    return np.broadcast_to(arrays[nodes[-1].output], (len(x), len(y)))


def _exactly(op: Op, *operands: Array) -> Array:
    return np.asarray(op.reference(*operands))


def _without_rounding(op: Op, *operands: Array) -> Array:
    """The operator on real numbers, and without saturation. NaN if it is no part of a sum."""
    x, *others = (operand.astype(f64) for operand in operands)
    match op:
        case ops.Cast() | ops.Clamp() | ops.Unary("round_even" | "round_away"):
            return x
        case ops.Binary("add" | "sub" | "mul" | "div"):
            return op.reference(x, *others)
        case ops.Binary("shift_left"):
            return np.asarray(x * 2 ** others[0])
        case ops.Requantize():
            shift = 0 if op.rounding is ops.Rounding.REAL else others[1]
            return np.asarray(x * others[0] * 2.0**-shift + op.zero_point)
    return np.asarray(x * np.nan)


def _fit(
    results: Array, x: Array, y: Array, slopes: tuple[float, float], shift: int
) -> WeightedSum | None:
    """The sum that comes nearest to `results`, which has a row for each of `x`."""
    wanted, bounds = results.astype(i64), (int(results.min()), int(results.max()))
    a, b = (round(slope * 2**shift) for slope in slopes)
    linear = a * x[:, None] + b * y
    # The offsets that each pair allows. A saturated result leaves the sum free on that side.
    least = np.where(wanted > bounds[0], wanted << shift, -(1 << 40)) - linear
    most = np.where(wanted < bounds[1], (wanted + 1 << shift) - 1, 1 << 40) - linear

    def highest(limits: Array, sign: int) -> Array:
        """For each two nudges, the few highest of the limits, in falling order."""
        # That many rows reach this, which leaves few limits to sort.
        places = np.flatnonzero(limits >= np.sort(limits.max(1))[-_NEAREST])
        nearest = places[np.argsort(limits.flat[places], kind="stable")[-_NEAREST:]]
        i, j = np.unravel_index(nearest, limits.shape)
        nudged = limits[i, j] + sign * (_NUDGES[:, None, None] * x[i] + _NUDGES[:, None] * y[j])
        return np.asarray(np.sort(nudged)[..., : -_MOST_EXCEPTIONS - 2 : -1])

    floors, ceilings = highest(least, -1), -highest(-most, 1)
    # Each choice has two nudges, and how many limits it ignores on either side.
    choices = np.argwhere(floors[..., :, None] <= ceilings[..., None, :])
    if not len(choices):
        return None
    i, j, ignored, _ = choices[choices[:, 2:].sum(1).argmin()]
    a, b, offset = a + int(_NUDGES[i]), b + int(_NUDGES[j]), int(floors[i, j, ignored])
    corners = a * x[[0, -1], None] + b * y[[0, -1]] + offset
    fits = np.abs(corners).max() < 1 << 31 and max(abs(a), abs(b)) < 1 << WEIGHT_BITS
    return WeightedSum(results.dtype, (a, b), offset, shift, bounds) if fits else None
