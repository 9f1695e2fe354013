"""Replaces the arithmetic of a quantized sum by one that is cheaper and provably the same.

Adding two quantized tensors takes three 64-bit requantizations. But two bytes have only 65,536
combinations, so any other formula can be checked against all of them. Nearly always some
`(a * x + b * y + c) >> shift` in 32 bits passes.
"""

from __future__ import annotations

import itertools

import numpy as np

from ranvier import ops
from ranvier.graph.ir import Node, Value
from ranvier.graph.op import Op
from ranvier.graph.types import Array, i32, i64, integer_range, is_integer
from ranvier.ops.tensor import Tensor
from ranvier.rewrites.engine import Rewriter, rewrite

_MOST_NODES = 12
_NUDGES = sorted(itertools.product(range(-2, 3), repeat=2), key=lambda n: abs(n[0]) + abs(n[1]))


@rewrite(ops.Requantize)
def sum_in_32_bits(graph: Rewriter, node: Node[ops.Requantize]) -> Tensor | None:
    op, (total, multiplier, shift) = node.op, node.inputs
    found = _function_of_two_bytes(graph, node) if op.dtype.itemsize == 1 else None
    if found is None or multiplier.constant is None or shift.constant is None:
        return None
    nodes, leaves = found
    requantizations = sum(isinstance(inner.op, ops.Requantize) for inner in nodes)
    if requantizations < 2 or op.rounding is ops.Rounding.REAL:
        return None
    # Counting from the middle of each range leaves the most bits for the fraction.
    middles = [integer_range(leaf.dtype)[0] + 128 for leaf in leaves]
    steps = np.arange(-128, 128)
    grids = steps[:, None], steps[None, :]
    arrays = {
        leaf: (grid + middle).astype(leaf.dtype)
        for leaf, grid, middle in zip(leaves, grids, middles, strict=True)
    }
    for inner in nodes:
        operands = (
            arrays[v] if v.constant is None else v.constant.reshape(()) for v in inner.inputs
        )
        arrays[inner.output] = inner.op.reference(*operands)
    scale = np.ldexp(float(multiplier.constant.item()), -int(shift.constant.item()))
    real = np.broadcast_to(arrays[total], (256, 256)) * scale
    slopes = (real[-1, 0] - real[0, 0]) / 255, (real[0, -1] - real[0, 0]) / 255
    bits = min(int(np.log2(2**31 / (np.abs(real).max() + 2))), 30)
    wanted = arrays[node.output].astype(i64) - op.zero_point
    fit = _fit(wanted, op, grids, slopes, bits) if bits > 0 else None
    if fit is None:
        return None
    a, b, c = fit
    x, y = (graph.tensor(leaf).cast(i32) for leaf in leaves)
    # The products may wrap round, because the whole sum does not.
    constant = np.array(c - a * middles[0] - b * middles[1]).astype(i32)
    scaled = (x * a + y * b + constant) >> bits
    low, high = (bound - op.zero_point for bound in op.range)
    return (scaled.clamp(low, high) + op.zero_point).cast(op.dtype).reshape(*node.output.shape)


def _function_of_two_bytes(
    graph: Rewriter, root: Node[Op]
) -> tuple[list[Node[Op]], list[Value]] | None:
    """The private elementwise nodes behind the root, in order, if two bytes are all they read."""
    nodes, leaves = [root], []
    for node in nodes:
        for value in node.inputs:
            producer = graph.private(value, ops.Elementwise)
            if value.type.size == 1 and value.constant is not None:
                continue
            if is_integer(value.dtype) and value.dtype.itemsize == 1:
                leaves.append(value)
            elif producer is None or len(nodes) == _MOST_NODES:
                return None
            else:
                nodes.append(producer)
    return (nodes[::-1], leaves) if len(set(leaves)) == len(leaves) == 2 else None


def _fit(
    wanted: Array,
    op: ops.Requantize,
    grids: tuple[Array, Array],
    slopes: tuple[float, float],
    bits: int,
) -> tuple[int, int, int] | None:
    low, high = (bound - op.zero_point for bound in op.range)
    # A saturated result leaves the sum free on that side.
    least = np.where(wanted > low, wanted << bits, -(1 << 40))
    most = np.where(wanted < high, (wanted + 1 << bits) - 1, 1 << 40)
    for nudge in _NUDGES:
        a, b = (round(slope * 2**bits) + by for slope, by in zip(slopes, nudge, strict=True))
        linear = a * grids[0] + b * grids[1]
        c = int((least - linear).max())
        if c <= (most - linear).min() and max(abs(a), abs(b), np.abs(linear + c).max()) < 1 << 31:
            return a, b, c
    return None
